"""Serves requests: the worker thread, and what stands around it."""
