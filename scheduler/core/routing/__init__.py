"""Decides to which replica each request is sent, and when the request may start there.

`router.py` gives the commands, and `request_placement.py` is the state machine that records their
effect. With one replica for a model, `single_replica_routing.py` picks the few requests to send it.
With several, `earliest_finish.py` picks a replica for each request, from each one's expected work
(`replica_backlog.py`) and from where the request's prefix is cached (`prefix_affinity.py`).
`upstream_candidates.py` first narrows that choice where the replicas are upstreams.
"""
