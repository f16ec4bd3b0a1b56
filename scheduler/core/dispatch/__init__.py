"""The dispatcher: the one queue in front of all the replicas.

`dispatcher.py` follows each request from its arrival to its end, and `dispatcher_queries.py` has
the questions that callers can ask of it. The other modules are its helpers. `admission.py` applies
the queue limits, and `queue_timeouts.py` finds requests that have waited too long.
`auto_batch_size.py`, `when_to_rerank_queue.py` and `fair_share_sync.py` say when the replicas
need a new batch size, new traffic estimates or new fair-share counters.
"""
