"""The commands that run the scheduler on a virtual clock: `compare`, `sweep` and `plan`.

All three take the flags of `simulation_options`. The simulations are in `workloads.simulate`.
"""
