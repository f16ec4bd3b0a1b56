"""Turns workloads and recordings into figures, by simulation or by summary."""
