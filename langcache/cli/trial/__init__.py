"""Compares the answers that a model gives with and without `append_only`."""
