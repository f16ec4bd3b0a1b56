"""The dispatcher's record of the replicas, and of which models are loaded on each.

A `ModelInstance` (`model_instance.py`) is one model on one replica, and `replica_table.py` owns
them all. Commands to them wait in `dispatcher_outbox.py` until the dispatcher's next decision.

When the models do not fit in memory together, they are swapped. `model_swap_costs.py` estimates
what a swap would cost and gain, `model_swap_policy.py` decides for one replica, and
`model_swap_coordination.py` applies that to all the replicas, so that no two of them load the same
model needlessly.
"""
