"""Runs the scheduling core as a live server, with real threads, clocks and engines.

`service.py` is the entry point. Through `service_actions.py`, other threads put
`service_commands.py` in its inbox, and its one thread drives the dispatcher, which owns the queue.
It talks to replicas only through `replica_messages.py`, and starts once `wait_for_first_model.py`
has seen one come up. Once that thread has ended, `commands_after_close.py` stands in for it.
`service_status.py` says whether it is healthy.

On the service's side, `requests/` turns tokens into text for clients, `registry/` knows the models,
and `replicas/` starts and restarts the replicas. On a replica's side, `worker/` is the loop that
steps the models, and `transport/` is where that loop runs. Both sides sum their gauges with
`gauge_totals.py`. `engine_processes.py` starts the processes that size models or become a replica.
`in_process_startup.py` puts the two sides together on one machine, and `scheduler.cluster` does so
on Ray. `upstream/` has both sides of a replica that is another server.
"""
