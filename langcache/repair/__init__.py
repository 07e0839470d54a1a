"""Puts a history into the form that its destination takes, so that the call is answered."""
