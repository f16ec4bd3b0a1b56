"""Decides when a request is sent to an upstream, which can neither pause nor reorder it.

`scheduler.py` chooses the requests to send. It asks `reserved_slot.py` whether to keep the last
slot free, and `cache_estimate.py` whether a request fits the upstream's KV cache and what it would
evict.

`concurrency_limit.py` finds how many requests an upstream runs at once. It reads `step_times.py`,
which times the requests and fits the cost model, and `concurrency_fitting.py`, for answers that do
not stream. `concurrency_between_models.py` gives turns to models that evict each other.
"""
