"""Decides when a request is sent to an upstream, which can neither pause nor reorder it."""
