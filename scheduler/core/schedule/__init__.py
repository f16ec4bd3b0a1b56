"""Schedules the steps of one model on one replica, by continuous batching.

Start at `scheduler`, which owns the requests and makes every change. It asks the other modules,
which only read: `start_conditions` whether a request fits, `preemption` whom to preempt,
`stall_limit` when a preempted answer must resume, `batching` and `forward_passes` what a step
holds, and `multi_step` for how many steps a plan stays valid. `chunked_copies` spreads a large
restore over several steps, and `stats_collector` gathers the report for the dispatcher.

`embedding_scheduler` is the variant for models that generate nothing. `time_slicing` shares one
device among the schedulers of several loaded models.
"""
