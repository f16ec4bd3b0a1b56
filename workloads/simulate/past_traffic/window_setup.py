"""Turns a window of recorded traffic into the settings and the requests of a simulation.

The simulation has the recorded settings, queue limits, predictions and cache hits, and step times
that are fitted to the window's own steps. Its scheduler never sees an answer's true length.
"""

from __future__ import annotations

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_high
from typing import NamedTuple

import msgspec
import numpy as np

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.estimate.cost_fitting import fit_cost
from scheduler.core.length_distribution import GRID, LONG_ANSWER_TOKENS, LengthDistribution
from scheduler.core.settings import MAX_SLOTS, ModelSettings, Settings
from scheduler.simulation.simulator import SimulatedRequest
from workloads.readers.recording_to_rows import early_exit, follow_up_chains
from workloads.simulate.past_traffic.read_windows import PastRequest, Window
from workloads.simulate.policy_what_if import predicted_lengths, simulated_request

# A simulation begins this long before its window, so that the inherited batch is running by then.
_LEAD_S = 0.1
# Running requests that seem to share less than this of their KV cache are taken to share none.
_MIN_SHARING = 1.1


class Variant(NamedTuple):
    """How a simulated server differs from the recorded one. By default it does not."""

    fifo: bool = False
    slots: int | None = None  # The batch size is fixed at this, or at the limit if that is lower.
    lifts_slot_limit: bool = False  # A fixed `--slots` gives way to `auto`, where memory allows.
    replicas: int | None = None


def window_models(window: Window) -> dict[str, ModelSettings]:
    """Returns the models that a window's requests name or find loaded, with the server's costs."""
    requests = [*window.inherited, *window.requests, *window.later]
    names = dict.fromkeys(request.record.arrival.model for request in requests)
    on_upstreams = {model.name for model in window.server.header.settings.models if model.upstreams}
    loaded = (state.model for state in window.server.models if _is_loaded(state))
    names |= dict.fromkeys(name for name in loaded if name not in on_upstreams)
    # The window's own settings come last. The others list the models that came or went around it.
    servers = (requests[0].server, requests[-1].server, window.server)
    listed = {model.name: model for server in servers for model in server.header.settings.models}
    last_server = window.requests[-1].server
    loads_s = {state.model: state.load_s for state in last_server.models if state.load_s}
    header = window.server.header
    models = {}
    for name in names:
        model = listed.get(name, header.settings.single_model)
        cost = window.costs.get(name or header.model.name) or model.cost or header.cost
        load_s = loads_s.get(name, model.load_s)
        limits = [each.upstream.slots for each in window.samples.get(name, ()) if each.upstream]
        slots = median_high(limits) if limits else window.upstream_slots.get(name, model.slots)
        models[name] = msgspec.structs.replace(
            model, name=name, cost=cost, load_s=load_s, slots=slots
        )
    return models


def has_slot_limit(window: Window) -> bool:
    """Whether the operator's `--slots` kept a model's batch smaller than memory would have."""
    settings = window.server.header.settings
    return any(_can_lift_slots(model, settings) for model in window_models(window).values())


def _can_lift_slots(model: ModelSettings, settings: Settings) -> bool:
    # Each slot of a recurrent or sliding-window model takes memory, which may not have been free.
    slots_take_memory = settings.pause is not None and settings.pause.checkpoints
    is_limited = not (model.auto_slots or model.upstreams) and model.slots < MAX_SLOTS
    return model.kind == "generates" and is_limited and not slots_take_memory


def _is_loaded(state: ev.ModelStateChanged) -> bool:
    return state.state in ("loaded", "loading")


class WindowSetup:
    """Gives a window's simulations their inputs, always with the same requests and step times."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.begins_at = window.begins_at - _LEAD_S
        self._models = [self._as_measured(model) for model in window_models(window).values()]
        self._requests = [*window.inherited, *window.requests, *window.later]
        self._finished_by_kind: defaultdict[object, list[ev.RequestRecord]] = defaultdict(list)
        for request in self._requests:
            if request.is_completed:
                for kind in _kinds(request.record):
                    self._finished_by_kind[kind].append(request.record)
        generator = random.Random(window.requests[0].record.arrival.id)
        self._simulated = {each: self._convert(each, generator) for each in self._requests}

    def _as_measured(self, model: ModelSettings) -> ModelSettings:
        """Gives a model the step times and the room in its KV cache that the window measured."""
        assert model.cost is not None
        samples = self.window.samples.get(model.name or self.window.server.header.model.name, [])
        return msgspec.structs.replace(
            model,
            cost=_fitted_cost(samples, model.cost),
            kv_tokens=round(model.kv_tokens * _kv_sharing(samples)),
        )

    def settings(self, variant: Variant) -> Settings:
        server = self.window.server
        settings = server.header.settings
        models = []
        for model in self._models:
            if variant.lifts_slot_limit and _can_lift_slots(model, settings):
                model = msgspec.structs.replace(model, slots=MAX_SLOTS, auto_slots=True)
            if variant.slots and model.kind == "generates":
                slots = min(model.slots, variant.slots)
                model = msgspec.structs.replace(model, slots=slots, auto_slots=False)
            if variant.replicas and all(each.upstreams for each in self._models):
                upstreams = model.upstreams[: variant.replicas]
                model = msgspec.structs.replace(model, upstreams=upstreams)
            models.append(model)
        return msgspec.structs.replace(
            settings.for_model(max(models, key=lambda model: model.kind == "generates")),
            policy="fifo",  # `replay_window` applies the recorded controls.
            models=tuple(models),
            replicas=variant.replicas or server.replicas,
            cached_prefixes=0,  # Each request brings its recorded cache hit.
        )

    def loaded(self, replicas: int) -> list[list[str]]:
        """Returns the models that each replica starts with, which are those that it really had.

        An added replica starts with the most requested model that the others lack, if there is one.
        """
        local = [model.name for model in self._models if not model.upstreams]
        by_replica: defaultdict[str, list[str]] = defaultdict(list)
        listed = self.window.server.header.settings.models
        upstreams = {name for model in (*listed, *self._models) for name in model.upstreams}
        for state in self.window.server.models:
            if state.replica not in upstreams:
                by_replica[state.replica] += [state.model] if _is_loaded(state) else []
        loaded = list(by_replica.values())[:replicas] or [local[:1]]
        requested = Counter(request.record.arrival.model for request in self.window.requests)
        while len(loaded) < replicas:
            present = {name for names in loaded for name in names}
            absent = set(local) - present
            missing = [name for name, _ in requested.most_common() if name in absent]
            loaded.append(missing[:1] or loaded[0])
        return loaded

    def schedule(self, replicas: int) -> tuple[list[PastRequest], list[SimulatedRequest]]:
        """Returns the requests to simulate, with each turn that waited for an answer after it."""
        window = self.window
        # More replicas would have served more of the queue that the window inherited.
        served = window.backlog_requests - len(window.inherited)
        already_served = max(0, round(served * (replicas / window.server.replicas - 1)))
        waiting = [each for each in window.inherited if not self._has_started(each)]
        skipped = set(waiting[:already_served])
        requests = [request for request in self._requests if request not in skipped]
        turns = [(_conversation(each), each.arrived_at, each.ended_at) for each in requests]
        order = []
        simulated = []
        for chain in follow_up_chains(turns):
            for index, think_s in chain:
                order.append(requests[index])
                simulated.append(replace(self._simulated[requests[index]], think_s=think_s))
        return order, simulated

    def _has_started(self, request: PastRequest) -> bool:
        started_s = request.record.started_s
        return started_s is not None and request.unix_time(started_s) < self.begins_at

    def _convert(self, request: PastRequest, generator: random.Random) -> SimulatedRequest:
        """Converts a recorded request. If the window inherited it, only its rest is simulated."""
        record = request.record
        begins_at = self.begins_at
        simulated = self._with_length(request, generator)
        arrival_s = request.arrived_at - begins_at
        if record.started_s is None:  # It would have found its conversation's last prompt cached.
            simulated = replace(simulated, cached_tokens=record.arrival.common_tokens)
        elif self._has_started(request):
            # It starts again in the simulation, and must not time out before that.
            timeout_s = self.window.server.header.settings.queue_timeout_s or math.inf
            arrival_s = max(arrival_s, -timeout_s / 2)
            if done := _tokens_before(request, begins_at):
                simulated = replace(
                    simulated,
                    prompt_tokens=simulated.prompt_tokens + done,
                    cached_tokens=simulated.prompt_tokens + done,
                    output_tokens=simulated.output_tokens - done,
                    predicted=_rest_of(simulated.predicted, done),
                )
        exit = early_exit(record)
        if exit is not None:
            exit = exit._replace(after_s=request.ended_at - begins_at - arrival_s)
        return replace(simulated, arrival_s=arrival_s, early_exit=exit)

    def _with_length(self, request: PastRequest, generator: random.Random) -> SimulatedRequest:
        """Converts a request with its real length, or with a drawn one if that was never seen.

        A rejected request has no prediction to draw from, so it takes both the prediction and the
        length of a completed request like it.
        """
        record = request.record
        predicted = predicted_lengths(record)
        if request.is_completed:
            return simulated_request(record, predicted, record.generated)
        if record.prediction is None:
            for kind in _kinds(record):
                if kind in self._finished_by_kind:
                    other = generator.choice(self._finished_by_kind[kind])
                    return simulated_request(record, predicted_lengths(other), other.generated)
        lengths = predicted.capped(LONG_ANSWER_TOKENS + record.generated)
        tokens = round(lengths.quantile(generator.random(), record.generated))
        return simulated_request(record, predicted, tokens)


def _kinds(record: ev.RequestRecord) -> list[tuple[object, ...]]:
    """Returns the groups of requests that are like this one, the most alike first."""
    arrival = record.arrival
    traits = (arrival.model, arrival.tenant, arrival.max_tokens)
    return [traits, traits[:2], traits[:1]]


def _conversation(request: PastRequest) -> object:
    arrival = request.record.arrival
    return request if arrival.conversation is None else (arrival.run, arrival.conversation)


def _tokens_before(request: PastRequest, until: float) -> int:
    """Estimates how many tokens a request had generated by a time, from how long it had decoded."""
    phases = request.record.phases
    begins = [request.unix_time(t) for t, _ in phases]
    before_s = 0.0
    total_s = 0.0
    for (_, phase), begin, end in zip(phases, begins, [*begins[1:], request.ended_at], strict=True):
        if phase == "decode":
            before_s += max(0.0, min(end, until) - begin)
            total_s += max(0.0, end - begin)
    return int(request.record.generated * before_s / total_s) if total_s else 0


def _rest_of(predicted: LengthDistribution, generated: int) -> LengthDistribution:
    """Returns what a prediction says of the rest of an answer that has `generated` tokens."""
    edges = GRID[: len(predicted.survival)]
    survival = np.interp(GRID + generated, edges, predicted.survival)
    rest = LengthDistribution.from_survival(survival / survival[0])
    return rest.capped(max(1, predicted.cap - generated))


def _fitted_cost(samples: Sequence[ev.Sample], recorded: CostModel) -> CostModel:
    steps = [step for sample in samples for step in sample.steps if step.steps and step.seconds]
    return fit_cost(steps, recorded) if steps else recorded


def _kv_sharing(samples: Sequence[ev.Sample]) -> float:
    """Returns how many tokens of running requests each token of the KV cache really held.

    Requests with a common prefix share its KV cache, and simulated ones do not. So the simulated
    KV cache is this many times as large, to let as many of them run at once.
    """
    request_tokens = 0.0
    kv_tokens = 0
    for sample in samples:
        rows = sum(step.work.decodes * step.steps for step in sample.steps)
        gauges = sample.own or sample
        if rows and gauges.running > 1:
            context = sum(step.work.context for step in sample.steps)
            request_tokens += gauges.running * context / rows
            kv_tokens += gauges.kv_running
    sharing = request_tokens / kv_tokens if kv_tokens else 1.0
    return min(sharing, MAX_SLOTS) if sharing >= _MIN_SHARING else 1.0
