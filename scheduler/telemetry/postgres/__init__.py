"""Keeps runs in PostgreSQL."""
