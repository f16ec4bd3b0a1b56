"""The dispatcher: the one queue in front of all the replicas.

`dispatcher.py` follows each request from its arrival to its end, and `status.py` has the questions
that callers can ask of it. The other modules are its helpers. `admission.py` applies the queue
limits, and `queue_timeouts.py` finds requests that have waited too long. `auto_batch_size.py`,
`estimate_refresh.py` and `share_updates.py` say when the replicas need a new batch size, new
estimates or new fair shares.
"""
