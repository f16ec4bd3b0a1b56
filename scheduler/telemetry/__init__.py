"""Folds of the event stream, and the places that it is written to."""
