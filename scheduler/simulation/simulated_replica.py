"""A replica with the real schedulers and no engine, whose step times come from the cost model.

A plan of decodes holds for many steps. They are simulated together, as one *jump* of the clock,
which is what makes a simulation fast.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from scheduler.core.cost_model import CostModel, StepWork
from scheduler.core.replica_messages import AddRequest, Command
from scheduler.core.request import Prompt
from scheduler.core.schedule.command_handler import (
    ReplicaCommandHandler,
    enqueue_request,
    make_scheduler,
)
from scheduler.core.settings import ModelSettings, Settings
from scheduler.core.step_plan import RequestOutput, StepPlan, StepResult
from scheduler.policies import BASELINES, LIVE
from scheduler.simulation.simulated_drafts import DraftPattern, DraftSpeed, draft_speeds


@dataclass
class GroundTruth:
    """What only the simulated engine knows about each request, and no scheduler may see."""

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
    """Consecutive steps of one plan, which are simulated at once."""

    plan: StepPlan
    work: StepWork  # The work of each step, with its drafts.
    paces: dict[int, DraftSpeed]
    steps: int
    copy_s: float  # The time of the plan's cache copies, which come before its first step.
    step_s: float  # The time of the first step.
    growth_s: float  # Each step takes this much longer than the last, as the contexts grow.

    @property
    def engine_s(self) -> float:
        return self.steps * self.step_s + self.growth_s * self.steps * (self.steps - 1) / 2

    @property
    def seconds(self) -> float:
        return self.copy_s + self.engine_s

    def cut(self, after_s: float) -> None:
        """Ends the jump with the step that is under way `after_s` seconds into it."""
        if self.steps > 1:
            steps_begun = math.ceil((after_s - self.copy_s) / self.step_s)
            self.steps = max(1, min(self.steps, steps_begun))


class SimulatedBackend:
    """Stands in for one model's engine. `begin` times a plan, and `finish` gives its result."""

    def __init__(self, cost: CostModel, truth: GroundTruth) -> None:
        self._cost = cost
        self._truth = truth
        self.last_cell = truth.last_cell

    def begin(self, plan: StepPlan, within_s: float) -> MultiStep:
        """Returns the longest jump in which the plan holds and no request goes past its end.

        It also ends within `within_s`, unless a single step takes longer.
        """
        cost = self._cost
        copy_s = cost.copy_s * plan.copied_cells if plan.ops else 0.0
        work, paces = draft_speeds(plan, self._truth.draft_patterns, cost)
        step_s = cost.step_s(work)
        growth_s = cost.context_s * work.decodes
        steps = plan.steps
        if steps > 1:
            steps = self._steps_until_a_change(plan, paces)
            slowest_step_s = step_s + growth_s * steps
            if slowest_step_s * steps > within_s - copy_s:
                steps = max(1, math.floor((within_s - copy_s) / slowest_step_s))
        if self._truth.unencoded_image_cells:
            for item in plan.batch:
                step_s += cost.image_s * self._truth.unencoded_image_cells.pop(item.id, 0)
        return MultiStep(plan, work, paces, steps, copy_s, step_s, growth_s)

    def _steps_until_a_change(self, plan: StepPlan, paces: Mapping[int, DraftSpeed]) -> int:
        """Returns the steps until the plan lapses, an answer ends, or a draft's pace changes."""
        steps = min(plan.steps, *(self.last_cell[item.id] - item.start for item in plan.batch))
        if paces:
            for id, start, _, _ in plan.batch:
                if pace := paces.get(id):
                    tokens = min(plan.steps, pace.valid_for_tokens, self.last_cell[id] - start)
                    steps = max(1, min(steps, int(tokens / pace.tokens_per_step)))
        return steps

    def finish(self, jump: MultiStep) -> StepResult:
        """Returns what a real engine would have reported after the jump's steps."""
        truth = self._truth
        steps = jump.steps
        outputs = {}
        for id, start, num_tokens, samples in jump.plan.batch:
            cells = start + num_tokens * steps
            if id in truth.input_counts:
                outputs[id] = RequestOutput(cells, stopped=samples)
                continue
            output = outputs[id] = RequestOutput(cells, steps if samples else 0)
            if id in jump.paces and jump.paces[id].drafted:
                self._accept_drafts(id, output, jump)
            output.stopped = samples and output.cells >= self.last_cell[id]
            if samples and id in truth.texts:
                end = output.cells + 1
                output.tokens = truth.texts[id][end - output.generated : end].tolist()
                output.called_tool = output.stopped and id in truth.tool_callers
        return StepResult(outputs, steps, copy_s=jump.copy_s, engine_s=jump.engine_s)

    def _accept_drafts(self, id: int, output: RequestOutput, jump: MultiStep) -> None:
        """Adds the expected number of accepted draft tokens to an output, and their cost."""
        pattern = self._truth.draft_patterns[id]
        pace = jump.paces[id]
        steps = output.generated
        expected = pattern.token_fraction + steps * (pace.tokens_per_step - 1)
        whole_tokens, pattern.token_fraction = divmod(expected, 1)
        output.accepted = min(int(whole_tokens), self.last_cell[id] - output.cells)
        output.cells += output.accepted
        output.generated += output.accepted
        added_s = steps * (self._cost.step_s(jump.work) - self._cost.step_s(jump.plan.work))
        output.drafts_s = added_s * pace.drafted / (jump.work.decodes - jump.plan.work.decodes)


class _RunningSteps(NamedTuple):
    model: str
    jump: MultiStep
    began_s: float


class SimulatedLoad(NamedTuple):
    """A model's load, with its time including that of the unloads that made room for it."""

    model: str
    load_s: float


class SimulatedReplica(ReplicaCommandHandler[Prompt | None]):
    """A replica on the virtual clock, which starts with the first of its models loaded.

    The simulator calls `schedule`, then `begin_jump`, and `finish_jump` at `busy_until_s`.
    """

    def __init__(
        self,
        name: str,
        models: Mapping[str, ModelSettings],
        costs: Mapping[str, CostModel],
        settings: Settings,
        truth: GroundTruth,
    ) -> None:
        super().__init__()
        self.name = name
        self.schedulers = self.time_slicer.schedulers
        # When the jump and the load that are under way will end, or infinity if there is none.
        self.busy_until_s = math.inf
        self.loaded_at_s = math.inf
        self._models = models
        self._truth = truth
        self._backends = {model: SimulatedBackend(costs[model], truth) for model in models}
        self._inbox: list[tuple[str, Command, Mapping[int, Prompt | None]]] = []
        self._scheduled: tuple[str, StepPlan] | None = None
        self._running: _RunningSteps | None = None
        self._load: SimulatedLoad | None = None

        # As on a live replica, the models that have a KV cache share the host memory evenly.
        generating = [model for model in models.values() if model.kind == "generates"]
        host_tokens = settings.host_tokens and settings.host_tokens // max(1, len(generating))
        for index, (model, model_settings) in enumerate(models.items()):
            own_settings = replace(settings.for_model(model_settings), host_tokens=host_tokens)
            scheduler = make_scheduler(
                model_settings.kind, name, own_settings, LIVE | BASELINES, costs[model]
            )
            scheduler.loaded = index == 0
            self.schedulers[model] = scheduler

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    def post(
        self, model: str, command: Command, prompts: Mapping[int, Prompt | None], now: float
    ) -> None:
        """Queues a command, and cuts any jump short so that it is handled after this step."""
        self._inbox.append((model, command, prompts))
        if self._running is not None:
            _, jump, began_s = self._running
            jump.cut(now - began_s)
            self.busy_until_s = max(now, began_s + jump.seconds)

    def schedule(self, now: float) -> bool:
        """Handles the queued commands and plans the next step. Returns whether there is one."""
        for model, command, prompts in self._inbox:
            self.handle_command(model, command, prompts, now)
        self._inbox = []
        self._scheduled = None
        for model, plan in self.time_slicer.schedule(now):
            self._scheduled = (model, plan) if plan.batch else None
        return self._scheduled is not None

    def begin_steps(self, now: float, until_s: float, max_steps: int) -> None:
        """Starts the scheduled plan, for as many steps as hold and end by `until_s`."""
        assert self._scheduled is not None
        model, plan = self._scheduled
        plan.steps = min(plan.steps, max_steps)
        jump = self._backends[model].begin(plan, until_s - now)
        self._running = _RunningSteps(model, jump, now)
        self.busy_until_s = now + jump.seconds

    def finish_steps(self) -> None:
        """Applies the result of the jump that ends at `busy_until_s`."""
        assert self._running is not None
        model, jump, _ = self._running
        self.schedulers[model].apply(self._backends[model].finish(jump), self.busy_until_s)
        self.time_slicer.charge(model, jump.seconds)
        self._running = None
        self.busy_until_s = math.inf

    def finish_load(self, now: float) -> SimulatedLoad | None:
        """Completes and returns the load that is under way, if its time has come."""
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
        return self.schedulers[model].cost.copy_s * offload_plan.copied_cells
