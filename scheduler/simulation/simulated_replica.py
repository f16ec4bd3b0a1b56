"""Executes plans with the cost model, many steps in one jump."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from scheduler.core.cost_model import CostModel, StepWork
from scheduler.core.messages import AddRequest, Command, LoadModel, UnloadModel
from scheduler.core.request import Prompt
from scheduler.core.schedule.embedding_scheduler import EmbeddingScheduler
from scheduler.core.schedule.scheduler import Scheduler
from scheduler.core.schedule.time_slicing import TimeSlicer
from scheduler.core.settings import ModelSettings, Settings
from scheduler.core.step_plan import RequestOutput, StepPlan, StepResult
from scheduler.policies import BASELINES, LIVE
from scheduler.simulation.simulated_drafts import DraftPace, DraftPattern, draft_paces


@dataclass
class GroundTruth:
    """What no scheduler may know, by request."""

    last_cell: dict[int, int] = field(default_factory=dict)  # how many are filled when it ends
    # Prompt and answer, if the cache is simulated.
    texts: dict[int, NDArray[np.intc]] = field(default_factory=dict)
    calls: set[int] = field(default_factory=set)  # whose answer calls a tool
    inputs: dict[int, int] = field(default_factory=dict)  # of those that have no answer
    unseen: dict[int, int] = field(default_factory=dict)  # cells of images, yet to be made
    foresights: dict[int, DraftPattern] = field(default_factory=dict)


@dataclass(slots=True)
class Jump:
    """Steps that are under way."""

    plan: StepPlan
    work: StepWork  # of each, with its drafts
    paces: dict[int, DraftPace]
    steps: int
    copied_s: float
    step_s: float
    growth_s: float  # from each step to the next

    @property
    def engine_s(self) -> float:
        return self.steps * self.step_s + self.growth_s * self.steps * (self.steps - 1) / 2

    @property
    def seconds(self) -> float:
        return self.copied_s + self.engine_s

    def cut(self, after_s: float) -> None:
        """It ends with the step that is then under way."""
        if self.steps > 1:
            begun = math.ceil((after_s - self.copied_s) / self.step_s)
            self.steps = max(1, min(self.steps, begun))


class SimulatedBackend:
    def __init__(self, cost: CostModel, answers: GroundTruth | None = None) -> None:
        self._cost = cost
        self._answers = answers or GroundTruth()
        self.last_cell = self._answers.last_cell
        self.texts = self._answers.texts

    def begin(self, plan: StepPlan, within_s: float) -> Jump:
        """It lasts until the plan lapses, a request ends, or a step has passed `within_s`."""
        copied_s = self._cost.copy_s * plan.copied_cells if plan.ops else 0.0
        work, paces = draft_paces(plan, self._answers.foresights, self._cost)
        step_s = self._cost.step_s(work)
        growth_s = self._cost.context_s * work.decodes
        steps = plan.steps
        if steps > 1:
            steps = min(steps, *(self.last_cell[feed.id] - feed.start for feed in plan.batch))
            for id, start, _, _ in plan.batch if paces else ():
                if pace := paces.get(id):
                    tokens = min(plan.steps, pace.valid_for_tokens, self.last_cell[id] - start)
                    steps = max(1, min(steps, int(tokens / pace.tokens_per_step)))
            slowest_s = step_s + growth_s * steps
            if slowest_s * steps > within_s - copied_s:
                steps = max(1, math.floor((within_s - copied_s) / slowest_s))
        for feed in plan.batch if self._answers.unseen else ():
            step_s += self._cost.image_s * self._answers.unseen.pop(feed.id, 0)
        return Jump(plan, work, paces, steps, copied_s, step_s, growth_s)

    def finish(self, jump: Jump) -> StepResult:
        plan = jump.plan
        work = jump.work
        paces = jump.paces
        steps = jump.steps
        requests = {}
        for id, start, tokens, samples in plan.batch:
            cells = start + tokens * steps
            if id in self._answers.inputs:
                requests[id] = RequestOutput(cells, stopped=samples)
                continue
            stepped = requests[id] = RequestOutput(cells, steps * samples)
            if id in paces and paces[id].drafted:
                self._accept(id, stepped, paces[id], plan, work)
            stepped.stopped = samples and stepped.cells >= self.last_cell[id]
            if samples and id in self.texts:
                end = stepped.cells + 1
                stepped.tokens = self.texts[id][end - stepped.generated : end].tolist()
                stepped.called_tool = stepped.stopped and id in self._answers.calls
        return StepResult(requests, steps, copy_s=jump.copied_s, engine_s=jump.engine_s)

    def _accept(
        self, id: int, stepped: RequestOutput, pace: DraftPace, plan: StepPlan, work: StepWork
    ) -> None:
        own = self._answers.foresights[id]
        steps = stepped.generated
        earned, own.token_fraction = divmod(
            own.token_fraction + steps * (pace.tokens_per_step - 1), 1
        )
        stepped.accepted = min(int(earned), self.last_cell[id] - stepped.cells)
        stepped.cells += stepped.accepted
        stepped.generated += stepped.accepted
        added_s = steps * (self._cost.step_s(work) - self._cost.step_s(plan.work))
        stepped.drafts_s = added_s * pace.drafted / (work.decodes - plan.work.decodes)


class SimulatedReplica:
    """It begins with the first of its models loaded."""

    def __init__(
        self,
        name: str,
        models: Mapping[str, ModelSettings],
        costs: Mapping[str, CostModel],
        settings: Settings,
        answers: GroundTruth,
    ) -> None:
        self.name = name
        self.answers = answers
        self._rota = TimeSlicer()
        self._models = models
        self.busy_until_s = math.inf  # while it is in a jump
        self._jump: tuple[str, Jump, float] | None = None  # with its model, and its start
        self._inbox: list[tuple[str, Command, Prompt | None]] = []
        self.schedulers = self._rota.schedulers
        self.loaded_at_s = math.inf  # of the load that is under way
        self._loading: tuple[str, float] | None = None
        self._planned: tuple[str, StepPlan] | None = None
        self._backends = {model: SimulatedBackend(costs[model], self.answers) for model in models}
        caching = max(1, sum(terms.kind == "generates" for terms in models.values()))
        host_tokens = settings.host_tokens and settings.host_tokens // caching
        for model, terms in models.items():
            own = replace(settings.for_model(terms), host_tokens=host_tokens)
            kind = Scheduler if terms.kind == "generates" else EmbeddingScheduler
            scheduler = kind(name, own, LIVE | BASELINES, costs[model])
            scheduler.loaded = not self.schedulers
            self.schedulers[model] = scheduler

    @property
    def is_busy(self) -> bool:
        return self._jump is not None

    def post(self, model: str, order: Command, now: float, prompt: Prompt | None) -> None:
        """It is obeyed between two steps."""
        self._inbox.append((model, order, prompt))
        if self._jump is not None:
            _, jump, began_s = self._jump
            jump.cut(now - began_s)
            self.busy_until_s = max(now, began_s + jump.seconds)

    def _obey(self, model: str, order: Command, now: float, prompt: Prompt | None) -> None:
        scheduler = self.schedulers[model]
        if isinstance(order, LoadModel):
            leaving_s = sum(self._put_away(name, now) for name in order.replaces)
            self._loading = model, leaving_s + self._models[model].load_s
            self.loaded_at_s = now + self._loading[1]
        elif isinstance(order, UnloadModel):
            self._put_away(model, now)
        else:
            if isinstance(order, AddRequest) and isinstance(scheduler, EmbeddingScheduler):
                id = order.spec.id
                tokens = order.spec.prompt_tokens
                count = self.answers.inputs[id]
                scheduler.input_ends[id] = [tokens * (n + 1) // count for n in range(count)]
            scheduler.handle(order, now, prompt)

    def _put_away(self, model: str, now: float) -> float:
        (scheduler := self.schedulers[model]).unload(now)
        return scheduler.cost.copy_s * scheduler.schedule(now).copied_cells

    def finish_loading(self, now: float) -> tuple[str, float] | None:
        """The model that has come, and how long it took."""
        if now < self.loaded_at_s or (loaded := self._loading) is None:
            return None
        self.schedulers[loaded[0]].loaded = True
        self._loading = None
        self.loaded_at_s = math.inf
        return loaded

    def plan(self, now: float) -> bool:
        """Whether there is a step to take."""
        for model, order, prompt in self._inbox:
            self._obey(model, order, now, prompt)
        self._inbox = []
        self._planned = None
        for model, plan in self._rota.schedule(now):
            self._planned = (model, plan) if plan.batch else None
        return self._planned is not None

    def begin(self, now: float, until_s: float, most_steps: int) -> None:
        assert self._planned is not None
        model, plan = self._planned
        plan.steps = min(plan.steps, most_steps)
        jump = self._backends[model].begin(plan, until_s - now)
        self._jump = (model, jump, now)
        self.busy_until_s = now + jump.seconds

    def finish(self) -> None:
        assert self._jump is not None
        model, jump, _ = self._jump
        self.schedulers[model].apply(self._backends[model].finish(jump), self.busy_until_s)
        self._rota.charge(model, jump.seconds)
        self._jump = None
        self.busy_until_s = math.inf
