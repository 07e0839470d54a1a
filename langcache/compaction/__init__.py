"""Shortens what a model sees of a history. It decides and asks; the hooks do the sending."""
