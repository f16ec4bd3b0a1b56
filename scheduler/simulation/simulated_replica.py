"""A replica with the real schedulers and no engine, whose step times come from the cost model.

A batch of decodes stays the same for many steps. They are simulated together, as one `MultiStep`,
which is what makes a simulation fast.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from scheduler.core.cost_model import CostModel, StepWork
from scheduler.core.disk_cache.tier import DiskTier
from scheduler.core.request import Prompt
from scheduler.core.schedule.command_handler import (
    ReplicaCommandHandler,
    enqueue_request,
    make_scheduler,
)
from scheduler.core.scheduler_commands import AddRequest, Command
from scheduler.core.settings import ModelSettings, Settings
from scheduler.core.step_plan import RequestOutput, StepPlan, StepResult
from scheduler.core.upstream.scheduler import UpstreamScheduler
from scheduler.policies import BASELINES, LIVE
from scheduler.simulation.simulated_disk import SimulatedDisk
from scheduler.simulation.simulated_drafts import DraftPattern, DraftSpeed, draft_speeds

_HAS_UPDATES = attrgetter("has_updates")


@dataclass
class GroundTruth:
    """Each request's true length and content, which only the simulated engine may see."""

    # How many KV cells the request has filled when its answer ends.
    last_cell: dict[int, int] = field(default_factory=dict)
    # The tokens of its prompt and its answer, if the prefix cache is simulated.
    texts: dict[int, NDArray[np.intc]] = field(default_factory=dict)
    # The requests whose answers end in a tool call.
    tool_callers: set[int] = field(default_factory=set)
    # How many inputs it has, if it embeds or reranks.
    input_counts: dict[int, int] = field(default_factory=dict)
    # The cells of its images, until the time to encode them has been charged.
    unencoded_image_cells: dict[int, int] = field(default_factory=dict)
    draft_patterns: dict[int, DraftPattern] = field(default_factory=dict)


@dataclass(slots=True)
class MultiStep:
    """Consecutive steps of the same batch, which are simulated in one advance of the clock."""

    plan: StepPlan
    work: StepWork  # The work of each step, with its drafts.
    speeds: dict[int, DraftSpeed]
    copy_s: float  # The time of the plan's cache copies, which come before its first step.
    step_s: float  # The time of the first step.
    growth_s: float  # Each step takes this much longer than the last, as the contexts grow.
    steps: int = 0
    engine_s: float = 0.0  # The time of all the steps.
    seconds: float = 0.0  # The same, with the copies.

    def set_steps(self, steps: int) -> None:
        self.steps = steps
        self.engine_s = steps * self.step_s + self.growth_s * steps * (steps - 1) / 2
        self.seconds = self.copy_s + self.engine_s

    def cut(self, after_s: float) -> None:
        """Shortens this series of steps to those that begin in its first `after_s` seconds.

        At least one step is kept.
        """
        if self.steps > 1:
            steps_begun = math.ceil((after_s - self.copy_s) / self.step_s)
            self.set_steps(max(1, min(self.steps, steps_begun)))


class SimulatedBackend:
    """A simulated engine for one model. `begin` times its steps, and `finish` gives the result."""

    def __init__(self, cost: CostModel, truth: GroundTruth) -> None:
        self._cost = cost
        self._truth = truth
        self.last_cell = truth.last_cell

    def begin(self, plan: StepPlan, within_s: float) -> MultiStep:
        """Returns for how many steps a scheduled batch will run unchanged, and their duration.

        The steps are limited to those that end within `within_s` seconds, but there is at least
        one.
        """
        cost = self._cost
        copy_s = cost.copy_s * plan.copied_cells if plan.ops else 0.0
        work, speeds = draft_speeds(plan, self._truth.draft_patterns, cost)
        step_s = cost.step_s(work)
        growth_s = cost.context_s * work.decodes
        steps = plan.steps
        if steps > 1:
            steps = self._steps_until_a_change(plan, speeds)
            slowest_step_s = step_s + growth_s * steps
            if slowest_step_s * steps > within_s - copy_s:
                steps = max(1, math.floor((within_s - copy_s) / slowest_step_s))
        if self._truth.unencoded_image_cells:
            for item in plan.batch:
                step_s += cost.image_s * self._truth.unencoded_image_cells.pop(item.id, 0)
        multi_step = MultiStep(plan, work, speeds, copy_s, step_s, growth_s)
        multi_step.set_steps(steps)
        return multi_step

    def _steps_until_a_change(self, plan: StepPlan, speeds: Mapping[int, DraftSpeed]) -> int:
        """Returns how many steps of this batch can be simulated as one.

        They stop when the scheduler must run again, an answer ends, or a request's speedup from
        speculative decoding changes.
        """
        last_cell = self.last_cell
        steps = plan.steps
        for item in plan.batch:
            tokens_left = last_cell[item.id] - item.start
            if tokens_left < steps:
                steps = tokens_left
        if speeds:
            for item in plan.batch:
                speed = speeds.get(item.id)
                if speed:
                    tokens_left = last_cell[item.id] - item.start
                    tokens = min(plan.steps, speed.valid_for_tokens, tokens_left)
                    steps = max(1, min(steps, int(tokens / speed.tokens_per_step)))
        return steps

    def finish(self, multi_step: MultiStep) -> StepResult:
        """Returns each request's new tokens from these steps, and whether its answer ended."""
        truth = self._truth
        steps = multi_step.steps
        speeds = multi_step.speeds
        outputs = {}
        for item in multi_step.plan.batch:
            id = item.id
            cells = item.start + item.num_tokens * steps
            if not item.samples or id in truth.input_counts:
                outputs[id] = RequestOutput(cells, stopped=item.samples)
                continue
            output = outputs[id] = RequestOutput(cells, steps)
            if speeds and id in speeds and speeds[id].drafted:
                self._accept_drafts(id, output, multi_step)
            if output.cells >= self.last_cell[id]:
                output.stopped = True
            if id in truth.texts:
                end = output.cells + 1
                output.tokens = truth.texts[id][end - output.generated : end].tolist()
                output.called_tool = output.stopped and id in truth.tool_callers
        return StepResult(outputs, steps, copy_s=multi_step.copy_s, engine_s=multi_step.engine_s)

    def _accept_drafts(self, id: int, output: RequestOutput, multi_step: MultiStep) -> None:
        """Adds the expected number of accepted draft tokens, and their cost, to a step's output."""
        pattern = self._truth.draft_patterns[id]
        speed = multi_step.speeds[id]
        steps = output.generated
        expected = pattern.token_fraction + steps * (speed.tokens_per_step - 1)
        whole_tokens, pattern.token_fraction = divmod(expected, 1)
        output.accepted = min(int(whole_tokens), self.last_cell[id] - output.cells)
        output.cells += output.accepted
        output.generated += output.accepted
        with_drafts = multi_step.work
        without_drafts = multi_step.plan.work
        added_s = steps * (self._cost.step_s(with_drafts) - self._cost.step_s(without_drafts))
        output.drafts_s = added_s * speed.drafted / (with_drafts.decodes - without_drafts.decodes)


class SimulatedLoad(NamedTuple):
    """A simulated model load. Its time includes unloading the models that it replaces."""

    model: str
    load_s: float


class SimulatedReplica(ReplicaCommandHandler[Prompt | None]):
    """A replica on the virtual clock, which starts with the models in `loaded` loaded.

    The simulator calls `schedule`, then `begin_steps`, and `finish_steps` at `busy_until_s`.
    """

    def __init__(
        self,
        name: str,
        models: Mapping[str, ModelSettings],
        loaded: Collection[str],
        costs: Mapping[str, CostModel],
        settings: Settings,
        truth: GroundTruth,
    ) -> None:
        super().__init__()
        self.name = name
        self.schedulers = self.time_slicer.schedulers
        # When the steps and the load that are under way will end, or infinity if there is none.
        self.busy_until_s = math.inf
        self.loaded_at_s = math.inf
        self.batches_run = 0  # Consecutive steps of the same batch count once.
        self._models = models
        self._truth = truth
        self._backends = {model: SimulatedBackend(costs[model], truth) for model in models}
        self._inbox: list[tuple[str, Command, Mapping[int, Prompt | None]]] = []
        self._scheduled: tuple[str, StepPlan] | None = None
        self._running: MultiStep | None = None  # These are the steps of the scheduled plan.
        self._began_s = 0.0
        self._load: SimulatedLoad | None = None
        self._upstreams: list[UpstreamScheduler] = []
        self.disk = SimulatedDisk(settings, self.schedulers)

        # As on a live replica, the models that have a KV cache share the host memory evenly.
        generating = [model for model in models.values() if model.kind == "generates"]
        host_tokens = settings.host_tokens and settings.host_tokens // max(1, len(generating))
        for model, model_settings in models.items():
            own_settings = replace(settings.for_model(model_settings), host_tokens=host_tokens)
            arguments = (name, own_settings, LIVE | BASELINES, costs[model])
            if model_settings.upstreams:
                self.schedulers[model] = upstream = UpstreamScheduler(*arguments)
                self._upstreams.append(upstream)
                continue
            self.schedulers[model] = scheduler = make_scheduler(model_settings.kind, *arguments)
            scheduler.loaded = model in loaded
            if settings.disk_tokens and settings.cached_prefixes:
                scheduler.use_disk(DiskTier(scheduler.kv_cache, self.disk.index, model))

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    @property
    def has_updates(self) -> bool:
        """Whether a scheduler has more to report than token counts, such as a start or an end."""
        return any(map(_HAS_UPDATES, self.schedulers.values()))

    @property
    def next_check_s(self) -> float:
        """When a job of the disk ends, or a request that was held back may start."""
        next_s = self.disk.next_end_s
        for scheduler in self._upstreams:
            if scheduler.requests:
                next_s = min(next_s, scheduler.next_check_s)
        return next_s

    @property
    def next_background_end_s(self) -> float:
        """When something other than a step next needs this replica's attention."""
        return self.loaded_at_s if self.is_busy else min(self.loaded_at_s, self.next_check_s)

    def post(
        self, model: str, command: Command, prompts: Mapping[int, Prompt | None], now: float
    ) -> None:
        """Queues a command from the dispatcher, for the replica to handle before its next step.

        If several decode steps are being simulated as one, those that have not yet begun are
        dropped, so that the command does not wait for them.
        """
        self._inbox.append((model, command, prompts))
        if self._running is not None:
            self._running.cut(now - self._began_s)
            self.busy_until_s = max(now, self._began_s + self._running.seconds)

    def schedule(self, now: float) -> bool:
        """Handles the queued commands and plans the next step. Returns whether there is one."""
        for model, command, prompts in self._inbox:
            self.handle_command(model, command, prompts, now)
        self._inbox.clear()
        self._scheduled = None
        self.disk.finish_jobs(now)
        for model, plan in self.time_slicer.schedule(now):
            self._scheduled = (model, plan) if plan.batch else None
            self.disk.begin_jobs(model, plan, now)
        return self._scheduled is not None

    def begin_steps(self, now: float, until_s: float, max_steps: int) -> None:
        """Starts simulating the scheduled batch, for up to `max_steps` steps or until `until_s`."""
        assert self._scheduled is not None
        model, plan = self._scheduled
        self.batches_run += 1
        if plan.steps > max_steps:
            plan.steps = max_steps
        self._running = self._backends[model].begin(plan, until_s - now)
        self._began_s = now
        self.busy_until_s = now + self._running.seconds

    def finish_steps(self) -> None:
        """Gives the scheduler the simulated steps' result, once the clock reaches their end."""
        multi_step = self._running
        assert multi_step is not None and self._scheduled is not None
        model, _ = self._scheduled
        self.schedulers[model].apply(self._backends[model].finish(multi_step), self.busy_until_s)
        self.time_slicer.charge(model, multi_step.seconds)
        self._running = None
        self.busy_until_s = math.inf

    def finish_load(self, now: float) -> SimulatedLoad | None:
        """Completes a simulated model load whose time has passed and returns it, or else None."""
        load = self._load
        if load is None or now < self.loaded_at_s:
            return None
        self.schedulers[load.model].loaded = True
        self._load = None
        self.loaded_at_s = math.inf
        return load

    def add_request(
        self, model: str, command: AddRequest, payload: Prompt | None, now: float
    ) -> None:
        tokens = command.spec.prompt_tokens
        count = self._truth.input_counts.get(command.spec.id, 0)
        input_ends = [tokens * (index + 1) // count for index in range(count)]
        enqueue_request(self.schedulers[model], command, payload, input_ends, now)

    def start_load(self, model: str, unload_s: float, now: float) -> None:
        self._load = SimulatedLoad(model, unload_s + self._models[model].load_s)
        self.loaded_at_s = now + self._load.load_s

    def unload_engine(self, model: str, offload_plan: StepPlan) -> float:
        self.disk.begin_jobs(model, offload_plan, self.schedulers[model].view.now)
        return self.schedulers[model].cost.copy_s * offload_plan.copied_cells
