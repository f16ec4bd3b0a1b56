"""Runs another server, an upstream, as a replica.

`upstream_manager.py` is the service's side, which keeps one `upstream_replica.py` for each upstream
of the catalog. A replica runs on an event loop, and follows whether its upstream is up. It has an
`upstream_runner.py` for each model, which decides when to send a request. `upstream_call.py` sends
one, and passes its answer straight to the client's listener.
"""
