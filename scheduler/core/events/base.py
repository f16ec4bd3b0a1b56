"""The base class of every event, and the enumerated values that events carry."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from scheduler.core.cost_model import Count, Seconds

# The version of the recording format.
FORMAT = 1

Source = Literal["real", "simulated", "mock"]
Outcome = Literal["completed", "rejected", "cancelled", "timed_out", "failed"]
OUTCOMES: tuple[Outcome, ...] = ("completed", "rejected", "cancelled", "timed_out", "failed")
Origin = Literal["api", "typed", "injected", "workload"]
Phase = Literal["waiting", "prefill", "decode", "paused"]
ModelState = Literal["unloaded", "loading", "loaded", "failed"]
ReplicaState = Literal["waiting", "loading", "serving", "draining", "drained", "lost"]
# A prompt misses the prefix cache if its conversation is new, was evicted, or has been rewritten.
MissReason = Literal["new", "evicted", "changed"]
Level = Literal["info", "warning", "error"]
PositiveCount = Annotated[int, Meta(ge=1, le=2**53)]


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    """Something that happened in a run of the server or of a simulation."""

    t: Seconds  # The time since the run began.
    # The event bus sets these two when it publishes the event: the run's id, and a serial number.
    run: str = ""
    seq: Count = 0
