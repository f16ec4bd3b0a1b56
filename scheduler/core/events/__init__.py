"""The frozen events that describe everything that happens. Their JSON is the recording format.

`base` has the class that they all extend. `requests` has the events in a request's life, `server`
those about the server as a whole, `periodic_gauges` the samples of load and memory, and `snapshot`
the state that the others add up to. Recordings store each field under its name, so no field may be
renamed.
"""

from scheduler.core.events.base import (
    FORMAT,
    OUTCOMES,
    Event,
    Level,
    MissReason,
    ModelState,
    Origin,
    Outcome,
    Phase,
    ReplicaState,
    Source,
)
from scheduler.core.events.periodic_gauges import (
    CacheUsage,
    ConversationCells,
    DiskUsage,
    HostUsage,
    ModelKvUse,
    ReplicaGauges,
    Sample,
    UpstreamGauges,
)
from scheduler.core.events.requests import (
    Arrived,
    DraftStats,
    Ended,
    HandedOver,
    Handover,
    HttpRequestRefused,
    LimitReached,
    Paused,
    Predicted,
    Prefilled,
    Progress,
    ProgressRow,
    QueuePosition,
    Ranked,
    Started,
    TextSpans,
    UpstreamUsage,
)
from scheduler.core.events.server import (
    HOST,
    Configured,
    Controls,
    KeyLimits,
    Log,
    Mark,
    MemoryFootprint,
    ModelFreed,
    ModelInfo,
    ModelStateChanged,
    ReplicaChanged,
    RunEnded,
    RunStarted,
    Status,
    UpstreamServer,
)
from scheduler.core.events.snapshot import RequestRecord, Snapshot

AnyEvent = (
    RunStarted
    | RunEnded
    | Arrived
    | HttpRequestRefused
    | Configured
    | Predicted
    | Started
    | Prefilled
    | Paused
    | Ended
    | HandedOver
    | Progress
    | Ranked
    | Sample
    | Controls
    | ModelStateChanged
    | ModelFreed
    | ReplicaChanged
    | Mark
    | Status
    | Log
    | Snapshot
)

__all__ = [
    "FORMAT",
    "HOST",
    "OUTCOMES",
    "AnyEvent",
    "Arrived",
    "CacheUsage",
    "Configured",
    "Controls",
    "ConversationCells",
    "DiskUsage",
    "DraftStats",
    "Ended",
    "Event",
    "HandedOver",
    "Handover",
    "HostUsage",
    "HttpRequestRefused",
    "KeyLimits",
    "Level",
    "LimitReached",
    "Log",
    "Mark",
    "MemoryFootprint",
    "MissReason",
    "ModelFreed",
    "ModelInfo",
    "ModelKvUse",
    "ModelState",
    "ModelStateChanged",
    "Origin",
    "Outcome",
    "Paused",
    "Phase",
    "Predicted",
    "Prefilled",
    "Progress",
    "ProgressRow",
    "QueuePosition",
    "Ranked",
    "ReplicaChanged",
    "ReplicaGauges",
    "ReplicaState",
    "RequestRecord",
    "RunEnded",
    "RunStarted",
    "Sample",
    "Snapshot",
    "Source",
    "Started",
    "Status",
    "TextSpans",
    "UpstreamGauges",
    "UpstreamServer",
    "UpstreamUsage",
]
