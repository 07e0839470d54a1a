"""Vendors that serve a wire format with their own rules, fields and errors."""
