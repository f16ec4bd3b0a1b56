"""Runs another server, an upstream, as a replica."""
