"""Puts a server together, and lets an operator reach it."""
