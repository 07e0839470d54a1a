"""Decides which of a fallback's routes takes a call, and what follows a failure."""
