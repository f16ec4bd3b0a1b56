"""Runs the core on a virtual clock."""

from __future__ import annotations

import heapq
import math
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.messages import AddRequest
from scheduler.core.queueing.policy import FOREVER
from scheduler.core.replicas.model_instance import LoadedModelInfo, instance_name
from scheduler.core.request import Prompt
from scheduler.core.routing.conversations import PromptFingerprint, block_hashes
from scheduler.core.settings import DEFAULT_CROWD, Settings
from scheduler.core.spec_decode.draft_lengths import max_draft_rows
from scheduler.policies import find_policy
from scheduler.simulation.simulated_drafts import DraftPattern
from scheduler.simulation.simulated_replica import GroundTruth, SimulatedReplica
from scheduler.telemetry.request_log import RequestLog

# With several replicas:
_UNHEARD_STEPS = 64  # the most that one takes between two reports
_MESSAGE_S = 0.001  # until the dispatcher acts on what a plan has brought about


class TextBlocks(NamedTuple):
    """The shape of a text. Texts agree for as long as their blocks' ids do."""

    ids: NDArray[np.intc]
    ends: NDArray[np.intc]  # in tokens

    def scaled(self, factor: float) -> TextBlocks:
        return TextBlocks(self.ids, np.round(self.ends * factor).astype(np.intc))

    def tokens(self, count: int, rest: int) -> NDArray[np.intc]:
        """Those past its last block are all `rest`."""
        ends = np.minimum(np.append(self.ends, count), count)
        return np.repeat(np.append(self.ids, np.intc(rest)), np.diff(ends, prepend=0))


class EarlyExit(NamedTuple):
    """An end that no policy had a say in. One that is rejected never reaches the queue."""

    after_s: float
    outcome: ev.Outcome
    reason: str


@dataclass(frozen=True, slots=True)
class SimulatedRequest:
    """With `think_s`, it arrives that long after the request before it in the list has ended.

    At an `arrival_s` of infinity, it arrives when a conversation ends. With `blocks`, of its
    prompt and perhaps its answer, the cache is simulated; without, `cached_tokens` is believed.
    """

    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    predicted: LengthDistribution
    max_tokens: int | None = None
    cached_tokens: int = 0
    tenant: str = "local"
    service_class: str = "default"
    weight: float = 1.0
    think_s: float | None = None
    crowd: float = DEFAULT_CROWD
    streams: bool = True
    predicted_by: str = "simulated"
    blocks: TextBlocks | None = None
    scope: str = ""
    conversation: str = ""  # the client's key
    calls_tool: bool = False  # its answer calls a tool
    early_exit: EarlyExit | None = None
    model: str = ""  # one of the settings', or else their first
    image_tokens: int = 0
    inputs: int = 0  # that it embeds or reranks, taken to be of one length
    draft_guesses: tuple[int, int] = (0, 0)  # likely guesses at its answer: those right, and wrong
    has_prediction: bool = False


class Simulation:
    def __init__(
        self, requests: Sequence[SimulatedRequest], settings: Settings, cost: CostModel
    ) -> None:
        if len(settings.models) == 1 and settings.models[0].kind == "generates":
            settings = replace(settings, models=())  # so that the settings' own sizes hold
        speculates = any(request.draft_guesses[0] for request in requests)
        settings = replace(settings, draft_rows=max_draft_rows(settings.slots) * speculates)
        self.dispatcher = Dispatcher(settings, find_policy(settings.policy, simulated=True), cost)
        self._terms = dict(self.dispatcher.roster.terms)
        self._answers = GroundTruth()
        costs = self.dispatcher.roster.costs
        self.replicas: dict[str, SimulatedReplica] = {}
        for name in map(str, range(1, settings.replicas + 1)):
            self.dispatcher.add_replica(name, LoadedModelInfo(offload_size=settings.pause))
            self.replicas[name] = SimulatedReplica(
                name, self._terms, costs, settings, self._answers
            )
        self._stirred = dict(self.replicas)  # something has happened there since its last plan
        self.request_log = RequestLog()
        self.request_log.apply(ev.Controls(t=0.0, policy=settings.policy, dial=settings.dial))
        self.now = 0.0
        self._requests = requests
        self._settings = settings
        firsts = [(r.arrival_s, i) for i, r in enumerate(requests) if not i or r.think_s is None]
        self._due = [first for first in firsts if first[0] < math.inf]
        self._later = deque(position for arrival_s, position in firsts if arrival_s == math.inf)
        heapq.heapify(self._due)
        self._leaving: list[tuple[float, int, EarlyExit]] = []
        self.index_by_id: list[int] = []  # in `requests`, by id

    def run(self, until_s: float = math.inf, forecast: bool = False) -> None:
        while self.step(until_s, forecast):
            pass

    def step(self, until_s: float = math.inf, forecast: bool = False) -> bool:
        """Make one decision and live through it. False when nothing is left to happen."""
        dispatcher = self.dispatcher
        replicas = self.replicas.values()
        alone = len(replicas) == 1
        arrivals = self._admit()
        self._decide()
        awake = [r for r in (replicas if alone else self._stirred.values()) if not r.is_busy]
        stepping = [replica for replica in awake if replica.plan(self.now)]
        news = self._collect(awake)
        self._stirred.clear()
        if forecast and arrivals:
            dispatcher.queue_positions(self.now, None, quoted=True)
        if self.now >= until_s:
            return False
        coming = (heap[0][0] for heap in (self._due, self._leaving) if heap)
        loaded_s = min(replica.loaded_at_s for replica in replicas)
        next_s = min(*coming, dispatcher.next_decision_s, until_s, loaded_s)
        for replica in stepping:
            replica.begin(self.now, *(next_s, FOREVER) if alone else (math.inf, _UNHEARD_STEPS))
        done_s = min(replica.busy_until_s for replica in replicas)
        if alone:  # nothing is decided in the middle of its step
            next_s = done_s if stepping else next_s
        else:
            next_s = min(next_s, done_s, self.now + _MESSAGE_S if news else math.inf)
        is_idle = next_s == math.inf or not (self._due or news or min(done_s, loaded_s) < math.inf)
        if is_idle and dispatcher.requests and not dispatcher.view.draining:
            # A policy that waits for a full batch must be told that none will come.
            self._set_draining(True)
        elif next_s < math.inf:
            self._live_until(max(self.now, next_s))
        else:
            return False
        return True

    def _decide(self) -> None:
        dispatcher = self.dispatcher
        now = self.now
        while self._leaving and self._leaving[0][0] <= now:
            _, id, leaving = heapq.heappop(self._leaving)
            dispatcher.end_request(id, leaving.outcome, leaving.reason, now)
        for name, replica in self.replicas.items():
            if (loaded := replica.finish_loading(now)) is not None:
                fittings = LoadedModelInfo(offload_size=self._settings.pause)
                dispatcher.model_loaded(instance_name(name, loaded[0]), fittings, loaded[1], now)
        for instance, orders in dispatcher.decide(now).items():
            name, _, model = instance.partition("/")
            replica = self._stirred[name] = self.replicas[name]
            for order in orders:
                prompt = self._prompt(order) if isinstance(order, AddRequest) else None
                replica.post(model, order, now, prompt)

    def _live_until(self, then_s: float) -> None:
        self.now = then_s
        done = {name: r for name, r in self.replicas.items() if r.busy_until_s <= then_s}
        for replica in done.values():
            replica.finish()
        self._stirred |= done
        self._collect(done.values())

    def _prompt(self, offer: AddRequest) -> Prompt | None:
        spec = offer.spec
        if (text := self._answers.texts.get(spec.id)) is None:
            return None
        request = self._requests[self.index_by_id[spec.id]]
        ends = request.blocks.ends if request.blocks else np.zeros(0)
        settled = int(ends[ends <= spec.prompt_tokens].max(initial=0))
        known = spec.prompt_tokens + (offer.resume.generated if offer.resume else 0)
        return Prompt(array("i", text[:known].tobytes()), request.scope, settled)

    def _set_draining(self, draining: bool) -> None:
        self.dispatcher.set_controls(
            self.dispatcher.view.policy, self._settings.dial, False, draining
        )

    def _admit(self) -> int:
        count = 0
        while self._due and self._due[0][0] <= self.now:
            arrival_s, position = heapq.heappop(self._due)
            request = self._requests[position]
            id = len(self.index_by_id)
            self.index_by_id.append(position)
            prompt_tokens = max(1, request.prompt_tokens)
            terms = self._terms.get(request.model) or next(iter(self._terms.values()))
            generates = terms.kind == "generates"
            room = max(1, terms.kv_tokens - prompt_tokens) if generates else 1
            arrival = ev.Arrived(
                t=arrival_s,
                id=id,
                prompt_tokens=prompt_tokens,
                max_tokens=min(request.max_tokens or room, room),
                tenant=request.tenant,
                service_class=request.service_class,
                weight=request.weight,
                crowd=request.crowd,
                streams=request.streams,
                model=terms.name,
                image_tokens=request.image_tokens,
                has_prediction=request.has_prediction,
            )
            if (leaving := request.early_exit) is not None:
                if leaving.outcome == "rejected":
                    self.dispatcher.record_rejection(arrival, leaving.reason)
                    continue
                heapq.heappush(self._leaving, (arrival_s + leaving.after_s, id, leaving))
            # How long it would have gone on is unknown, so it goes on until it leaves.
            output_tokens = arrival.max_tokens if leaving else max(1, request.output_tokens)
            self._answers.last_cell[id] = prompt_tokens + output_tokens - 1
            if not generates:
                self._answers.inputs[id] = min(prompt_tokens, max(1, request.inputs))
            if request.image_tokens:
                self._answers.unseen[id] = request.image_tokens
            if request.draft_guesses[0]:
                foresight = DraftPattern.from_counts(
                    prompt_tokens, output_tokens, *request.draft_guesses
                )
                self._answers.foresights[id] = foresight
            oracle = self._settings.policy == "oracle-srpt"
            lengths = LengthDistribution.exactly(output_tokens) if oracle else request.predicted
            if self.dispatcher.view.draining:  # a chat's next turn has come after all
                self._set_draining(False)
            cached: int | PromptFingerprint = min(request.cached_tokens, prompt_tokens - 1)
            if request.blocks is not None:
                text = request.blocks.tokens(prompt_tokens + output_tokens, rest=-1 - id)
                self._answers.texts[id] = text
                cached = PromptFingerprint(
                    terms.name + request.scope,
                    block_hashes(text[:prompt_tokens]),
                    request.conversation,
                )
            if request.calls_tool:
                self._answers.calls.add(id)
            self.dispatcher.submit(
                arrival, lengths, "oracle" if oracle else request.predicted_by, cached
            )
            count += 1
        return count

    def _collect(self, replicas: Iterable[SimulatedReplica]) -> bool:
        """Whether they had more than progress to tell."""
        news = False
        for replica in replicas:
            for model, scheduler in replica.schedulers.items():
                news |= scheduler.has_updates
                self.dispatcher.apply_stats(
                    instance_name(replica.name, model), scheduler.take_stats()
                )
        for event in self.dispatcher.take_events():
            self.request_log.apply(event)
            if isinstance(event, ev.Ended):
                position = self.index_by_id[event.id] + 1
                following = self._requests[position] if position < len(self._requests) else None
                if following is not None and following.think_s is not None:
                    heapq.heappush(self._due, (event.t + following.think_s, position))
                elif self._later:
                    heapq.heappush(self._due, (event.t, self._later.popleft()))
                self._answers.texts.pop(event.id, None)
                self._answers.foresights.pop(event.id, None)
        return news


def simulate(
    requests: Sequence[SimulatedRequest],
    settings: Settings,
    cost: CostModel,
    forecast: bool = False,
) -> RequestLog:
    """With `forecast`, each request is given its range of start times, and the range is scored."""
    simulation = Simulation(requests, settings, cost)
    simulation.run(forecast=forecast)
    return simulation.request_log
