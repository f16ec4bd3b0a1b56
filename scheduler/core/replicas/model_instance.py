"""What the dispatcher knows of one model on one replica, whether or not it is loaded there."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.core.batch_size import BatchSize
from scheduler.core.cost_model import CostModel
from scheduler.core.events import ModelState
from scheduler.core.request import Request, State
from scheduler.core.scheduler_commands import SchedulerStats, UpstreamLimit
from scheduler.core.settings import ModelSettings, OffloadSize

# Until a replica reports the size of its KV state, that of an 8B model is assumed.
_ASSUMED_OFFLOAD_SIZE = OffloadSize(unit_bytes=128 << 10, cell_bytes=128 << 10)
# The swap policy judges how fast requests for a model arrive by this many of the latest.
_ARRIVALS_KEPT = 64
# With these obstacles, an upstream holds its waiting requests back although they could run.
_HOLDS = ("reserved", "cache")


class LoadedModelInfo(NamedTuple):
    """The facts about a model that a replica can report only once it has loaded the model."""

    kv_tokens: int = 0  # The KV cache's real size. With 0, the model's settings give it.
    offload_size: OffloadSize | None = None
    kv_format: str = ""  # KV state can migrate only between instances with the same format.


def instance_name(replica: str, model: str) -> str:
    """Returns "replica/model", the name by which commands reach one model on one replica."""
    return f"{replica}/{model}" if model else replica


def split_instance_name(name: str) -> tuple[str, str]:
    """Splits a name of the form "replica/model" into the replica and the model."""
    replica, _, model = name.partition("/")
    return replica, model


@dataclass(eq=False)
class ModelInstance:
    """One model on one replica: its load state, its capacity and the requests sent to it.

    `ReplicaTable` owns the instances. All others read the fields, and write only through methods.
    """

    replica: str
    settings: ModelSettings
    cost: CostModel

    # Loading and unloading.
    state: ModelState = "unloaded"
    state_since_s: float = 0.0
    loaded_info: LoadedModelInfo = field(default_factory=LoadedModelInfo)
    load_s: float = 0.0  # How long its last load took, or until then the configured guess.
    loads: int = 0
    failures: int = 0  # How many loads in a row have failed.
    load_blocker: str = ""  # Why the model cannot be loaded now, if it cannot.
    blocker_is_brief: bool = False  # Requests wait for the blocker to go, and do not fail.
    wanted_loaded: bool | None = None  # A pending request to load or unload it.
    unload_reason: str = ""  # Who has asked for the pending unload, in words for the log.
    draining: bool = False
    is_leaving: bool = False  # Its model has moved to other replicas, so it drains and then goes.
    retired: bool = False  # It is no longer configured, and goes once its requests have ended.
    # Once a new version of the model is waiting, requests with higher ids are for that version.
    last_request_id: float = math.inf

    # Capacity. The first three are from the replica's last stats.
    free_cells: int = 0
    obstacle: str = ""  # What keeps the next request from a free slot, such as "memory".
    limit: UpstreamLimit | None = None  # What an upstream takes at once.
    batch_size: BatchSize | None = None  # This is set only under `--slots auto`.
    backlog: float = 0.0  # What the last `SetBacklog` told an upstream.

    # The requests that it holds, by id. `PlacementTable` keeps these up to date.
    running: dict[int, Request] = field(default_factory=dict)
    waiting: dict[int, Request] = field(default_factory=dict)  # The paused ones are here too.

    # What the swap policy reads.
    last_used_s: float = 0.0
    arrivals: deque[float] = field(default_factory=lambda: deque(maxlen=_ARRIVALS_KEPT))
    has_served: bool = True  # Since its last load, it has taken some request further than before.
    restore_s: float = 0.0  # The time to restore the requests that its last unload preempted.

    # What the swap policy sets, to prepare a swap.
    arrival_cutoff_s: float = math.inf  # Later arrivals must wait until another model has run.
    max_stall_s: float | None = None  # A limit on stalls that is lower than the configured one.

    @property
    def model(self) -> str:
        return self.settings.name

    @property
    def name(self) -> str:
        return instance_name(self.replica, self.model)

    @property
    def slots(self) -> int:
        """The current maximum batch size, which is either configured or tuned by `--slots auto`."""
        return min(self.batch_size.slots, self.max_slots) if self.batch_size else self.max_slots

    @property
    def max_slots(self) -> int:
        """The configured maximum batch size, or an upstream's own limit."""
        return max(1, self.limit.slots) if self.limit else self.settings.slots

    @property
    def is_upstream(self) -> bool:
        return bool(self.settings.upstreams)

    @property
    def is_holding_back(self) -> bool:
        """Whether an upstream keeps its waiting requests from a slot that others could have."""
        return self.obstacle in _HOLDS

    @property
    def running_count(self) -> int:
        return len(self.running)

    @property
    def free_slots(self) -> int:
        """How many more requests fit within the maximum batch size. It is never negative."""
        return max(0, self.slots - len(self.running))

    @property
    def kv_tokens(self) -> int:
        return self.loaded_info.kv_tokens or self.settings.kv_tokens

    @property
    def kv_format(self) -> str:
        return self.loaded_info.kv_format

    @property
    def accepts_requests(self) -> bool:
        return self.state == "loaded" and not self.draining

    @property
    def is_outdated(self) -> bool:
        """Whether a new version of the model waits for this one to finish its requests."""
        return self.last_request_id < math.inf

    @property
    def generates_now(self) -> bool:
        """Whether the model is loaded and generates text, as opposed to embedding or reranking."""
        return self.state == "loaded" and self.settings.kind == "generates"

    @property
    def is_idle(self) -> bool:
        """Whether the model has no request on this replica, and is not loading."""
        return not (self.running or self.waiting or self.state == "loading")

    def paused_requests(self) -> list[Request]:
        return [request for request in self.waiting.values() if request.state is State.PAUSED]

    def kv_bytes(self, cells: int) -> int:
        """Returns the bytes that the KV cache of `cells` tokens takes once it is offloaded."""
        size = self.loaded_info.offload_size or _ASSUMED_OFFLOAD_SIZE
        return size.unit_bytes * (size.page_size(cells) + size.checkpoint_size(cells))

    def can_fit(self, request: Request) -> bool:
        """Returns whether this replica's whole KV cache is large enough for a request.

        A cache of the configured size always is, since admission checked the request against that
        size. A smaller cache, on a smaller GPU, must hold the request's tokens so far plus its
        expected remaining output. No request that is for the model's next version fits.
        """
        if request.id > self.last_request_id:
            return False
        if self.kv_tokens >= self.settings.kv_tokens:
            return True
        remaining = request.predicted_length.expected_remaining(request.generated)
        return request.tokens + remaining <= self.kv_tokens

    def is_eligible(self, request: Request) -> bool:
        """Returns whether a request fits this replica's KV cache, and did not arrive too late.

        A model that is due to be unloaded for another takes no request that arrived after a cutoff
        time. Preempted requests, and those that the operator moved to the front, are exempt from
        the cutoff.
        """
        ignores_cutoff = request.at_front or request.state is State.PAUSED
        in_time = ignores_cutoff or request.arrival_s <= self.arrival_cutoff_s
        return in_time and self.can_fit(request)

    def accepts(self, request: Request) -> bool:
        """Returns whether the model is loaded here, and this request may be sent to it now."""
        return self.accepts_requests and self.is_eligible(request)

    def add_waiting(self, request: Request) -> None:
        """Records that a request waits on this replica, having been sent or preempted here."""
        self.running.pop(request.id, None)
        self.waiting[request.id] = request

    def add_running(self, request: Request) -> None:
        """Records that a request which was waiting on this replica has started."""
        self.running[request.id] = self.waiting.pop(request.id)

    def remove_request(self, request: Request) -> None:
        self.running.pop(request.id, None)
        self.waiting.pop(request.id, None)

    def set_batch_size(self, batch_size: BatchSize) -> None:
        self.batch_size = batch_size

    def changes_routing(self, stats: SchedulerStats) -> bool:
        """Returns whether an upstream's report opens or closes it to some requests.

        An obstacle that merely goes does not count, since routing can itself make it go.
        """
        begins_hold = not self.obstacle and stats.obstacle in _HOLDS
        is_blocked = stats.obstacle == "upstream"
        was_blocked = self.obstacle == "upstream"
        return begins_hold or is_blocked != was_blocked or stats.limit != self.limit

    def set_backlog(self, requests: float) -> None:
        self.backlog = requests

    def note_stats(self, stats: SchedulerStats, advanced: bool) -> None:
        """Records a replica's reported free KV cache, and why its next request cannot start.

        `advanced` means that some request computed a token that it had never computed before. A
        newly loaded model must make such progress before it may be swapped out for another.
        """
        self.free_cells = stats.free_cells
        self.obstacle = stats.obstacle
        self.limit = stats.limit
        if advanced:
            self.has_served = True

    def note_arrival(self, now: float) -> None:
        """Records that a request for this model arrived, whichever replica will serve it."""
        self.arrivals.append(now)

    def note_use(self, now: float) -> None:
        """Restarts the idle timer that unloads the model, when a request starts or ends here."""
        self.last_used_s = now

    def note_swap_preemption(self, cost_s: float) -> None:
        """Records that a request was preempted so that its model could be swapped out for another.

        `cost_s` is the time that resuming the request will take. It is added to the estimated cost
        of loading this model again.
        """
        self.restore_s += cost_s


def group_by_model(instances: Iterable[ModelInstance]) -> dict[str, list[ModelInstance]]:
    groups: dict[str, list[ModelInstance]] = {}
    for instance in instances:
        groups.setdefault(instance.model, []).append(instance)
    return groups
