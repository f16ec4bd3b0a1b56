"""Schedules the steps of one model on one replica, by continuous batching.

Start at `scheduler`, which owns the requests and makes every change. It asks the other modules,
which only read: `start_conditions` whether a request fits, `preemption` whom to preempt,
`preempted_time_limit` when a preempted answer must resume, `batching` and `batch_splitting` what a
step holds, and `multi_step_decode` for how many steps a plan stays valid. `chunked_kv_copies`
spreads a large restore over several steps, and `stats_collector` gathers the report for the
dispatcher.

`embedding_scheduler` is the variant for models that generate nothing. A replica has a scheduler for
each model: `command_handler` passes the dispatcher's commands to them, and `model_time_slicing`
shares the device among them.
"""
