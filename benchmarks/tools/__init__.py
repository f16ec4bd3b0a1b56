"""Benchmarks of the operator's tools: the console, the history commands and the trace readers.

Each module is a program of its own, and none needs a real model.
"""
