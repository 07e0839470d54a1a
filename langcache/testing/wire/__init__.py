"""Wire formats: how a request is read and checked, and how an answer is written."""
