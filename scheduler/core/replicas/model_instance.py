"""The dispatcher's picture of one model on one replica."""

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
from scheduler.core.settings import ModelSettings, OffloadSize

_ASSUMED = OffloadSize(unit_bytes=128 << 10, cell_bytes=128 << 10)  # an 8B model's


class LoadedModelInfo(NamedTuple):
    """What only a replica that has loaded the model can say of it."""

    kv_tokens: int = 0  # with none, its terms say
    offload_size: OffloadSize | None = None
    kv_format: str = ""  # state moves only between seats with the same


def instance_name(replica: str, model: str) -> str:
    return f"{replica}/{model}" if model else replica


def split_instance_name(name: str) -> tuple[str, str]:
    """Returns the replica and the model that an instance's name is made of."""
    replica, _, model = name.partition("/")
    return replica, model


@dataclass(eq=False)
class ModelInstance:
    replica: str
    settings: ModelSettings
    cost: CostModel
    free_cells: int
    state: ModelState = "loaded"
    loaded_info: LoadedModelInfo = LoadedModelInfo()  # noqa: RUF009
    draining: bool = False
    obstacle: str = ""
    batch_size: BatchSize | None = None  # under `--slots auto`, once it has been chosen
    running: dict[int, Request] = field(default_factory=dict)  # that run now
    waiting: dict[int, Request] = field(default_factory=dict)  # its candidates, and those paused
    recalled: set[int] = field(default_factory=set)
    standby: set[int] = field(default_factory=set)

    load_s: float = 0.0
    loads: int = 0
    failures: int = 0  # in a row
    state_since_s: float = 0.0  # in this state
    last_used_s: float = 0.0
    has_served: bool = True  # Since its last load, it has taken some request further than before.
    restore_s: float = 0.0  # This is the cost of the pauses at its last unloading.
    max_stall_s: float | None = None  # It lowers the usual limit, in preparation for a swap.
    arrivals: deque[float] = field(default_factory=lambda: deque(maxlen=64))
    arrival_cutoff_s: float = math.inf  # later arrivals must wait for another model's turn
    wanted_loaded: bool | None = None  # the operator's: that it be loaded, or unloaded
    load_blocker: str = ""  # This says why its model cannot be loaded now, if it cannot.
    retired: bool = False  # it is no longer listed, and goes once its requests have ended

    @property
    def model(self) -> str:
        return self.settings.name

    @property
    def name(self) -> str:
        return instance_name(self.replica, self.model)

    @property
    def slots(self) -> int:
        """How many may run at once now."""
        return self.batch_size.slots if self.batch_size else self.settings.slots

    @property
    def kv_tokens(self) -> int:
        return self.loaded_info.kv_tokens or self.settings.kv_tokens

    @property
    def kv_format(self) -> str:
        return self.loaded_info.kv_format

    @property
    def running_count(self) -> int:
        return len(self.running)

    @property
    def free_slots(self) -> int:
        """More may be running than a batch that has just been narrowed has slots."""
        return max(0, self.slots - self.running_count)

    @property
    def accepts_requests(self) -> bool:
        return self.state == "loaded" and not self.draining

    @property
    def generates_now(self) -> bool:
        return self.state == "loaded" and self.settings.kind == "generates"

    def kv_bytes(self, cells: int) -> int:
        size = self.loaded_info.offload_size or _ASSUMED
        return size.unit_bytes * (size.page_size(cells) + size.checkpoint_size(cells))

    def can_fit(self, request: Request) -> bool:
        """A pool that is smaller than the others must hold its expected answer too."""
        if self.kv_tokens >= self.settings.kv_tokens:
            return True
        return (
            request.tokens + request.predicted_length.expected_remaining(request.generated)
            <= self.kv_tokens
        )

    def is_eligible(self, request: Request) -> bool:
        urged = request.at_front or request.state is State.PAUSED
        return (urged or request.arrival_s <= self.arrival_cutoff_s) and self.can_fit(request)

    def accepts(self, request: Request) -> bool:
        return self.accepts_requests and self.is_eligible(request)


def group_by_model(instances: Iterable[ModelInstance]) -> dict[str, list[ModelInstance]]:
    found: dict[str, list[ModelInstance]] = {}
    for instance in instances:
        found.setdefault(instance.model, []).append(instance)
    return found
