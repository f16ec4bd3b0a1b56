"""The inference server apart from its HTTP API and its console, which are in `iq_console`.

`core` makes every scheduling decision, in the order that one of the `policies` gives, and does no
I/O. `serving` runs the core live, `simulation` runs it on a virtual clock, and `cluster` puts the
live replicas on Ray. A live request is a `task`. `predictors` estimate its answer's length,
`backends` compute its tokens, and `telemetry` records what happened to it. `models` fetches and
sizes model files, and knows their chat formats. `deferred_install` adds the large dependencies that
`make run` leaves out until they are used.

Only what is exported here is a public API.
"""

from scheduler.errors import InferQueueError

__all__ = ["InferQueueError"]
