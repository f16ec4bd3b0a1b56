"""Benchmarks of the scheduler's decisions: policies, batch size, model swaps and the simulator.

Each module is a program of its own, and labels its figures as REAL or SIMULATED.
"""
