"""The dispatcher's record of the replicas, and of which models are loaded on each.

A `ModelInstance` (`model_instance.py`) is one model on one replica, and `replica_table.py` owns
them all. Commands to them wait in `outbox.py` until the dispatcher's next decision.

When the models do not fit in memory together, they are swapped. `swap_costs.py` estimates what a
swap would cost and gain, `swap_policy.py` decides for one replica, and `swap_review.py` applies
that to all the replicas, so that no two of them load the same model needlessly.
"""
