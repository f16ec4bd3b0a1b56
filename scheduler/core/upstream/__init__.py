"""Decides when a request is sent to an upstream, which can neither pause nor reorder it.

`scheduler.py` chooses the requests to send. It asks `reserved_slot.py` whether to keep the last
slot free, and `cache_estimate.py` whether a request fits the upstream's KV cache and what it would
evict. Its limit comes from `concurrency_limit.py` and the other `concurrency_` modules, and its
cost model from `step_times.py`.
"""
