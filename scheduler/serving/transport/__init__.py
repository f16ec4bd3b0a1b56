"""The places where a replica can run, behind the `Replica` protocol of `replica_messages.py`.

`thread_replica.py` runs a worker on a thread of this process. `scheduler.cluster` runs the same
thread inside a Ray actor. Another kind needs only a `StartReplica` function that takes command
batches and sends the same messages back.
"""
