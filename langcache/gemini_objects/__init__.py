"""Gemini's cache objects, which hold a prefix for a fee: the policy, the requests and their use."""
