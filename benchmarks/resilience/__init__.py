"""Benchmarks of a server under stress: overload, a noisy tenant, crashes, and long soak tests.

Each module is a program of its own, which aims only at a server that it has started on loopback.
"""
