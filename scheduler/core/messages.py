"""What the dispatcher tells a replica's scheduler, and what it hears back. All is plain data."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from scheduler.core.batch_size import BatchSize
from scheduler.core.estimate.request_work import Estimates
from scheduler.core.events import Ended, Outcome, Paused, Prefilled, Started
from scheduler.core.kvcache.reuse_prediction import ReuseForecast
from scheduler.core.length_distribution import interned_distribution
from scheduler.core.queueing.fair_shares import ShareUsage
from scheduler.core.request import Prompt, Request, RequestSpec, State
from scheduler.core.step_plan import KVLayout


class UpdateRequest(Struct, frozen=True, tag=True):
    """All that can change a request's rank from outside."""

    id: int
    survival: tuple[float, ...]
    cap: int
    promoted: bool = False
    at_front: bool = False
    weight: float = 1.0
    standby: bool = False  # it keeps its prefix there, and may not start yet

    @classmethod
    def from_request(cls, request: Request, standby: bool = False) -> UpdateRequest:
        lengths = request.predicted_length
        marks = (request.promoted, request.at_front, request.weight)
        return cls(request.id, lengths.survival, lengths.cap, *marks, standby)

    def apply_to(self, request: Request) -> None:
        request.predicted_length = interned_distribution(self.survival, self.cap)
        request.promoted = self.promoted
        request.at_front = self.at_front
        request.weight = self.weight
        request.standby = self.standby


class ResumeState(NamedTuple):
    """How far a request got on another replica."""

    generated: int
    draft_savings: float
    paused_at_s: float
    kv_layout: KVLayout | None


class AddRequest(Struct, frozen=True, tag=True):
    """A candidate, to start when its turn comes."""

    spec: RequestSpec
    update: UpdateRequest
    resume: ResumeState | None = None

    def build_request(self, prompt: Prompt | None) -> Request:
        """The replica's own copy."""
        request = Request.from_spec(
            self.spec, interned_distribution(self.update.survival, self.update.cap)
        )
        self.update.apply_to(request)
        if prompt is not None:
            request.token_ids, request.cache_scope, request.last_message_end = prompt
        if self.resume is not None:
            request.generated, request.draft_savings, since_s, _ = self.resume
            request.state = State.PAUSED
            request.state_since_s = since_s
            request.first_token_s = request.last_token_s = since_s
        return request


class RevokeRequest(Struct, frozen=True, tag=True):
    """Give a candidate back, unless it has started."""

    id: int


class MigrateRequest(Struct, frozen=True, tag=True):
    """Give a paused answer back, unless it is running again."""

    id: int
    with_kv: bool


class AbortRequest(Struct, frozen=True, tag=True):
    id: int
    outcome: Outcome
    reason: str


class SetControls(Struct, frozen=True, tag=True):
    policy: str
    estimates: Estimates
    held: bool
    draining: bool
    held_tenants: frozenset[str]
    max_stall_s: float | None
    token_gap_s: float


class SetBatchSize(Struct, frozen=True, tag=True):
    """Run at most this many at once."""

    batch_size: BatchSize


class SetFairShares(Struct, frozen=True, tag=True):
    usage: list[ShareUsage]


class SetReuseForecast(Struct, frozen=True, tag=True):
    """How soon conversations come back."""

    forecast: ReuseForecast


class LoadModel(Struct, frozen=True, tag=True):
    """Bring this model into memory, once those have left."""

    replaces: tuple[str, ...] = ()


class UnloadModel(Struct, frozen=True, tag=True):
    drop_cache: bool = False  # what it has cached goes too


Command = (
    AddRequest
    | UpdateRequest
    | RevokeRequest
    | MigrateRequest
    | AbortRequest
    | SetControls
    | SetBatchSize
    | SetFairShares
    | SetReuseForecast
    | LoadModel
    | UnloadModel
)


class RequestProgress(NamedTuple):
    """Where a request has got to, and the work done for it since the last tally."""

    id: int
    computed: int
    generated: int
    work_s: float
    draft_savings: float = 0.0


class SchedulerStats(Struct):
    """What a scheduler has done since its last one."""

    free_cells: int
    steps: int = 0
    progress: list[RequestProgress] = []
    events: list[Started | Prefilled | Paused | Ended] = []
    # For a waiting request: the tokens that it would find cached, and those of them in host memory.
    cache_matches: dict[int, tuple[int, int]] = {}
    returned: list[int] = []
    kv_layouts: dict[int, KVLayout] = {}  # of some of those
    obstacle: str = ""  # to its next request, where a slot is free: memory, or prefix
