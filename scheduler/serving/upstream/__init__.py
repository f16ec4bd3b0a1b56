"""Runs another server, an upstream, as a replica.

`forwarded_task.py` builds the task of a request for an upstream's model. `upstream_manager.py` is
the service's side, which keeps one `upstream_replica.py` for each upstream of the catalog. A
replica runs on an event loop, and follows whether its upstream is up. Each model has an
`upstream_runner.py`, which decides when `requests/upstream_call.py` sends a request.
"""
