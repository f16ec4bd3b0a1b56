"""The scheduling core. It does no I/O and reads no clock, so the server and the simulator share it.

One dispatcher (`dispatch/`) admits requests, ranks them (`queueing/`), estimates their start times
(`eta/`), and sends them (`routing/`) to the models on its replicas (`replicas/`). On each replica,
a scheduler (`schedule/`) plans every step over a KV cache (`kvcache/`), with speculative decoding
(`spec_decode/`). Both sides predict how long work takes with `estimate/`. A replica that is another
server has the scheduler of `upstream/` instead.

The modules at this level are the types that all those share. `scheduler_commands` pass between the
dispatcher and a scheduler, a `step_plan` between a scheduler and its engine, and `events` go out to
all. Throughout, a *cell* is the KV cache of one token, a *model instance* is one model on one
replica, and a *paused* request is one that has been preempted.
"""
