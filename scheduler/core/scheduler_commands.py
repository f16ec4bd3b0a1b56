"""The commands that the dispatcher sends to a replica's scheduler, and the stats that come back.

All of them are plain data, so a replica can be a thread, a process or a Ray actor. A replica
carries out commands in the order sent, between two steps. It may have started or finished a
request by then, and ignores a command that no longer applies.
"""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from scheduler.core.batch_size import BatchSize
from scheduler.core.estimate.remaining_work import Estimates
from scheduler.core.events import Ended, Outcome, Paused, Prefilled, Started
from scheduler.core.kvcache.reuse_prediction import ReuseForecast
from scheduler.core.length_distribution import interned_distribution
from scheduler.core.queueing.fair_shares import ShareUsage
from scheduler.core.request import Prompt, ReplicaRequest, Request, RequestSpec, State
from scheduler.core.step_plan import KVLayout


class UpdateRequest(Struct, frozen=True, tag=True):
    """Tells a replica the current predicted length and priority of a request that it has."""

    id: int
    # These two are the predicted `LengthDistribution`.
    survival: tuple[float, ...]
    cap: int
    promoted: bool = False
    at_front: bool = False
    weight: float = 1.0
    standby: bool = False  # The request keeps its cached prefix there, but may not start yet.
    suspect_chunk_tokens: int = 0

    @classmethod
    def from_request(cls, request: Request, standby: bool = False) -> UpdateRequest:
        return cls(
            id=request.id,
            survival=request.predicted_length.survival,
            cap=request.predicted_length.cap,
            promoted=request.promoted,
            at_front=request.at_front,
            weight=request.weight,
            standby=standby,
            suspect_chunk_tokens=request.suspect_chunk_tokens,
        )

    def apply_to(self, request: ReplicaRequest) -> None:
        """Copies this command's predicted length and priority to the replica's request.

        They change its rank, so the caller takes a waiting request out of the sorted queue first.
        """
        request.predicted_length = interned_distribution(self.survival, self.cap)
        request.promoted = self.promoted
        request.at_front = self.at_front
        request.weight = self.weight
        request.standby = self.standby
        request.suspect_chunk_tokens = self.suspect_chunk_tokens


class ResumeState(NamedTuple):
    """How far a preempted request got on the replica that it is migrating from."""

    generated: int
    draft_savings: float
    paused_at_s: float
    kv_layout: KVLayout | None  # Without one, its KV state is recomputed from its tokens.


class AddRequest(Struct, frozen=True, tag=True):
    """Adds a request to a replica's queue, to start once it is first in line and there is room."""

    spec: RequestSpec
    update: UpdateRequest
    resume: ResumeState | None = None

    def build_request(self, prompt: Prompt | None) -> ReplicaRequest:
        """Builds the `ReplicaRequest` by which a replica's scheduler tracks the added request.

        A request that is migrating from another replica begins in the preempted state.
        """
        predicted_length = interned_distribution(self.update.survival, self.update.cap)
        request = ReplicaRequest.from_spec(self.spec, predicted_length)
        self.update.apply_to(request)
        if prompt is not None:
            request.token_ids = prompt.tokens
            request.cache_scope = prompt.cache_scope
            request.last_message_end = prompt.last_message_end
            request.is_conversation = prompt.is_conversation
        if self.resume is not None:
            request.state = State.PAUSED
            request.state_since_s = self.resume.paused_at_s
            request.generated = self.resume.generated
            request.draft_savings = self.resume.draft_savings
            request.first_token_s = request.last_token_s = self.resume.paused_at_s
        return request


class RevokeRequest(Struct, frozen=True, tag=True):
    """Asks a replica to return a waiting request to the dispatcher.

    The replica ignores this if the request has already started.
    """

    id: int


class MigrateRequest(Struct, frozen=True, tag=True):
    """Asks a replica to return a preempted request to the dispatcher, to resume on another replica.

    The replica ignores this if the request has already resumed.
    """

    id: int
    with_kv: bool  # The replica exports the request's KV state, for the next one to import.


class AbortRequest(Struct, frozen=True, tag=True):
    """Tells a replica to end a request now, as when it is cancelled or times out."""

    id: int
    outcome: Outcome
    reason: str


class SetControls(Struct, frozen=True, tag=True):
    """Tells a replica the scheduling settings to use from now on.

    They are the policy, the traffic statistics by which it ranks requests, whose waiting requests
    the operator has barred from starting, whether the server is draining, and the limits on the
    time between an answer's tokens.
    """

    policy: str
    estimates: Estimates
    held: bool
    draining: bool
    held_tenants: frozenset[str]
    max_stall_s: float | None
    token_gap_s: float


class SetBatchSize(Struct, frozen=True, tag=True):
    """Tells a replica how many requests it may run at once, under `--slots auto`."""

    batch_size: BatchSize


class SetBacklog(Struct, frozen=True, tag=True):
    """Tells an upstream's scheduler how long a queue another API key's request would find.

    It is 0 on a server with no second key.
    """

    requests: float  # The model's waiting requests, for each of its upstreams.


class SetFairShares(Struct, frozen=True, tag=True):
    """Tells a replica how much work each active tenant has received from all replicas together.

    The replica then knows which tenants are over their fair share, when it orders its queue.
    """

    usage: list[ShareUsage]


class SetReuseForecast(Struct, frozen=True, tag=True):
    """Tells a replica how soon conversations tend to come back, which guides cache eviction."""

    forecast: ReuseForecast


class LoadModel(Struct, frozen=True, tag=True):
    """Tells a replica to load a model, after it has unloaded the models in `replaces`."""

    replaces: tuple[str, ...] = ()


class UnloadModel(Struct, frozen=True, tag=True):
    """Tells a replica to unload a model.

    The model's KV cache is offloaded to host memory for its next load, unless `drop_cache` is set.
    """

    drop_cache: bool = False


# Each command is addressed to one model on one replica.
Command = (
    AddRequest
    | UpdateRequest
    | RevokeRequest
    | MigrateRequest
    | AbortRequest
    | SetControls
    | SetBatchSize
    | SetBacklog
    | SetFairShares
    | SetReuseForecast
    | LoadModel
    | UnloadModel
)


class RequestProgress(Struct, frozen=True, gc=False):
    """A running request's token counts, and the GPU time spent on it since the last report."""

    id: int
    computed: int
    generated: int
    work_s: float
    draft_savings: float = 0.0


class UpstreamLimit(NamedTuple):
    """How many requests an upstream takes at once, and the size of its KV cache."""

    slots: int
    kv_tokens: int  # This is `NO_KV_CACHE` if the size is not known.
    is_probing: bool = False  # The real limit is found only if all these slots are filled.


class SchedulerStats(Struct):
    """A replica's report to the dispatcher: its requests' progress and events, and free cache."""

    free_cells: int  # The part of the KV cache that no running request uses.
    steps: int = 0
    progress: list[RequestProgress] = []
    events: list[Started | Prefilled | Paused | Ended] = []
    # By id, the tokens that a queued request would find cached, and how many are offloaded.
    cache_matches: dict[int, tuple[int, int]] = {}
    returned: list[int] = []  # The requests that the replica has given back.
    kv_layouts: dict[int, KVLayout] = {}  # For the returned requests whose KV state was exported.
    obstacle: str = ""  # What keeps the next request from a free slot, such as "memory".
    limit: UpstreamLimit | None = None  # Only an upstream has one.
