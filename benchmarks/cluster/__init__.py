"""Benchmarks of replicas on Ray. Run `python -m benchmarks.cluster scaling|faults|dispatcher`.

`__main__` enters a network namespace with no route out. It then runs `replica_scaling`,
`replica_failures` or `dispatcher_capacity`.
"""
