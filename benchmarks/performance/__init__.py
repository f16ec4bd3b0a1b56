"""Benchmarks of speed: throughput, the overhead of a step, the prefix cache and speculation.

Each module is a program of its own. Several can run llama-server on the same requests.
"""
