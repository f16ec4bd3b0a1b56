"""A discrete-event simulation of a server: requests in, and the log of what became of them out.

The dispatcher and the schedulers are the live server's own. Only the engines and the clock are
simulated, so a policy behaves here as it would in production.
"""

from __future__ import annotations

import heapq
import math
from array import array
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.kvcache.tenant_quotas import key_of
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.queueing.policy import FOREVER, Policy
from scheduler.core.replicas.model_instance import (
    LoadedModelInfo,
    instance_name,
    split_instance_name,
)
from scheduler.core.request import Prompt
from scheduler.core.routing.prefix_affinity import PromptFingerprint, block_hashes
from scheduler.core.scheduler_commands import AddRequest
from scheduler.core.settings import DEFAULT_CROWD, ModelSettings, Settings
from scheduler.core.spec_decode.draft_lengths import max_draft_rows
from scheduler.policies import find_policy
from scheduler.simulation.simulated_drafts import DraftPattern
from scheduler.simulation.simulated_replica import GroundTruth, SimulatedReplica
from scheduler.telemetry.request_log import RequestLog

# Among several replicas, each one reports to the dispatcher after this many steps at most.
_MAX_UNREPORTED_STEPS = 64
# Among several replicas, the dispatcher acts on a report after this delay.
_MESSAGE_DELAY_S = 0.001

_BUSY_UNTIL_S = attrgetter("busy_until_s")
_NEXT_BACKGROUND_END_S = attrgetter("next_background_end_s")


class TextBlocks(NamedTuple):
    """A prompt known only by the ids and lengths of its blocks of tokens, as in a trace file.

    That is enough to simulate a prefix cache: two texts share a prefix for as long as their blocks
    have the same ids.
    """

    ids: NDArray[np.intc]
    ends: NDArray[np.intc]  # The offset in tokens at which each block ends.

    def scaled(self, factor: float) -> TextBlocks:
        """Returns a copy of this simulated text with each block's token count times `factor`."""
        return TextBlocks(self.ids, np.round(self.ends * factor).astype(np.intc))

    def tokens(self, count: int, rest: int) -> NDArray[np.intc]:
        """Returns `count` fake token ids for this text, for the simulated prefix cache to match.

        Each block is its own id, repeated for the block's length. Tokens after the last block all
        have the id `rest`.
        """
        ends = np.minimum(np.append(self.ends, count), count)
        return np.repeat(np.append(self.ids, np.intc(rest)), np.diff(ends, prepend=0))


class ExternalEnd(NamedTuple):
    """How a recorded request ended for an outside reason, such as a client's cancelling.

    The simulation ends the request in the same way, under any policy.
    """

    after_s: float  # The time from the request's arrival.
    outcome: ev.Outcome  # A request that was "rejected" never reaches the queue.
    reason: str


@dataclass(frozen=True, slots=True)
class SimulatedRequest:
    """One request of a simulated workload, with its true length and its predicted one."""

    # With infinity, the request starts a new conversation when an earlier one has ended.
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    predicted: LengthDistribution
    max_tokens: int | None = None
    cached_tokens: int = 0  # These count as a cache hit, unless `blocks` is given.
    tenant: str = "local"
    service_class: str = "default"
    weight: float = 1.0
    # With this, the request arrives so long after the one before it in the list has ended.
    think_s: float | None = None
    max_people: float = DEFAULT_CROWD  # Its key's end users get at most this many fair shares.
    streams: bool = True
    predicted_by: str = "simulated"
    # With the blocks of its prompt, and perhaps of its answer, the prefix cache is simulated.
    blocks: TextBlocks | None = None
    cache_scope: str = ""  # Prefixes are only shared within one scope.
    conversation: str = ""  # The client's own key for the conversation, if it gave one.
    calls_tool: bool = False
    early_exit: ExternalEnd | None = None
    model: str = ""  # A name that is not in the settings means their first model.
    image_tokens: int = 0
    inputs: int = 0  # How many inputs it embeds or reranks. They are taken to be equally long.
    # How many n-gram guesses at its answer were right, and how many were wrong.
    draft_guesses: tuple[int, int] = (0, 0)
    has_prediction: bool = False  # Whether its client sent a predicted output.


class Simulation:
    """One simulated run of a workload, which can be stopped and continued under another policy."""

    def __init__(
        self,
        requests: Sequence[SimulatedRequest],
        settings: Settings,
        cost: CostModel,
        loaded: Sequence[Collection[str]] = (),
    ) -> None:
        """Sets up the run. `loaded` names the models that each replica starts with.

        Without it, or if the settings have only one model, each starts with the first model.
        """
        settings = _with_simulated_models(settings)
        speculates = any(request.draft_guesses[0] for request in requests)
        settings = replace(settings, draft_rows=max_draft_rows(settings.slots) if speculates else 0)
        self.now = 0.0
        self.request_log = RequestLog()
        self.request_log.apply(ev.Controls(t=0.0, policy=settings.policy, dial=settings.dial))
        self.index_by_id: list[int] = []  # Each request's index in `requests`, by its id.
        self._requests = requests
        self._settings = settings
        self._truth = GroundTruth()

        self._dispatcher = Dispatcher(settings, find_policy(settings.policy, simulated=True), cost)
        self._models = dict(self._dispatcher.models)
        costs = {model: self._dispatcher.cost_of(model) for model in self._models}
        self._dispatcher.has_several_keys = len({key_of(each.tenant) for each in requests}) > 1
        self.replicas: dict[str, SimulatedReplica] = {}
        local = {name: model for name, model in self._models.items() if not model.upstreams}
        if not (loaded and settings.models):
            loaded = [list(local)[:1] for _ in range(settings.replicas)]
        info = LoadedModelInfo(offload_size=settings.pause)
        for index in range(settings.replicas if local else 0):
            name = str(index + 1)
            first, *others = loaded[index] or [""]  # Beside named models, "" stands for none.
            self._dispatcher.add_replica(name, info, first)
            for model in others:
                load_s = self._models[model].load_s
                self._dispatcher.model_loaded(instance_name(name, model), info, load_s, self.now)
            self.replicas[name] = SimulatedReplica(
                name, local, loaded[index], costs, settings, self._truth
            )
        for name in dict.fromkeys(name for model in settings.models for name in model.upstreams):
            own = {model.name: model for model in settings.models if name in model.upstreams}
            self._dispatcher.add_upstream(name)
            self.replicas[name] = SimulatedReplica(name, own, own, costs, settings, self._truth)
        # The replicas that have had a command or finished their steps since they last scheduled.
        self._to_schedule = dict(self.replicas)

        self._arrivals: list[tuple[float, int]] = []  # A heap of times, each with an index.
        self._unstarted_conversations: deque[int] = deque()
        for index, request in enumerate(requests):
            if index > 0 and request.think_s is not None:
                continue
            if request.arrival_s < math.inf:
                self._arrivals.append((request.arrival_s, index))
            else:
                self._unstarted_conversations.append(index)
        heapq.heapify(self._arrivals)
        self._early_exits: list[tuple[float, int, ExternalEnd]] = []  # A heap, with request ids.

    @property
    def in_flight(self) -> int:
        """How many requests are waiting or running."""
        return len(self._dispatcher.requests)

    def set_controls(self, policy: Policy, dial: float, held: bool) -> None:
        """Switches the scheduling policy in mid-simulation. With `held`, no request may start.

        `dial` tunes the `boost` policy: lower is nearer to shortest-first, and higher to FIFO.
        """
        self._dispatcher.set_controls(policy, dial, held, False)

    def coarsen(self, min_decode_steps: int) -> None:
        """Trades a little accuracy for speed, by scheduling less often while requests wait.

        Arrivals and ends still take effect at once. A change that only more tokens bring about,
        such as a new rank or fair share, waits for up to this many decode steps.
        """
        for replica in self.replicas.values():
            for scheduler in replica.schedulers.values():
                scheduler.min_decode_steps = min_decode_steps

    def run(self, until_s: float = math.inf, estimate_starts: bool = False) -> None:
        """Simulates up to `until_s`, or until every request has ended.

        With `estimate_starts`, each request also gets an estimated start time.
        """
        while self.step(until_s, estimate_starts):
            pass

    def step(self, until_s: float = math.inf, estimate_starts: bool = False) -> bool:
        """Admits, dispatches and schedules once, and advances the virtual clock to the next event.

        A lone replica may schedule several times, until it has something to tell the dispatcher.
        Returns False once nothing more will happen, or the clock has reached `until_s`.
        """
        dispatcher = self._dispatcher
        replicas = self.replicas.values()
        is_single = len(replicas) == 1
        any_arrived = self._admit_arrivals()
        self._dispatch()
        candidates = replicas if is_single else self._to_schedule.values()
        scheduling = []
        stepping = []
        for replica in candidates:
            if not replica.is_busy:
                scheduling.append(replica)
                if replica.schedule(self.now):
                    stepping.append(replica)
        # A lone replica that steps reports again before anything else is decided.
        reports_again = is_single and bool(stepping) and self.now < until_s and not estimate_starts
        has_updates = self._collect_stats(scheduling, only_updates=reports_again)
        self._to_schedule.clear()
        if estimate_starts and any_arrived:
            dispatcher.queue_positions(self.now, None, quoted=True)
        if self.now >= until_s:
            return False

        background_end_s = min(map(_NEXT_BACKGROUND_END_S, replicas))
        next_s = min(
            self._arrivals[0][0] if self._arrivals else math.inf,
            self._early_exits[0][0] if self._early_exits else math.inf,
            dispatcher.next_decision_s,
            until_s,
            background_end_s,
        )
        if is_single and stepping:
            self._run_alone(stepping[0], next_s, has_updates)
            return True
        for replica in stepping:
            # Another replica's report may lead to a command, which cuts the steps short.
            replica.begin_steps(self.now, math.inf, _MAX_UNREPORTED_STEPS)
        steps_end_s = min(map(_BUSY_UNTIL_S, replicas))
        next_s = min(next_s, steps_end_s)
        if has_updates and not is_single:
            next_s = min(next_s, self.now + _MESSAGE_DELAY_S)

        is_active = self._arrivals or has_updates or min(steps_end_s, background_end_s) < math.inf
        is_stuck = next_s == math.inf or not is_active
        if is_stuck and dispatcher.requests and not dispatcher.draining:
            # A policy that waits for a full batch must be told that no more requests will come.
            self._set_draining(True)
            return True
        if next_s == math.inf:
            return False
        self._advance_to(max(self.now, next_s))
        return True

    def _run_alone(self, replica: SimulatedReplica, event_s: float, has_updates: bool) -> None:
        """Runs a lone replica's scheduled batch, and its next ones, until the dispatcher is needed.

        Nothing but the event at `event_s` can interrupt the replica. `has_updates` means that the
        dispatcher has yet to act on a report.
        """
        report_s = self.now if has_updates else self._dispatcher.ignores_progress_until_s
        while True:
            replica.begin_steps(self.now, event_s, FOREVER)
            self.now = replica.busy_until_s  # Nothing is decided in the middle of a step.
            replica.finish_steps()
            if self.now >= event_s or self.now >= report_s or replica.has_updates:
                break
            if not replica.schedule(self.now):
                break
            if replica.has_updates:
                self._collect_stats([replica])
                report_s = self.now
            if replica.disk.next_end_s < event_s:
                event_s = replica.disk.next_end_s
        self._collect_stats([replica])

    def _set_draining(self, draining: bool) -> None:
        self._dispatcher.set_controls(self._dispatcher.policy, self._settings.dial, False, draining)

    def _admit_arrivals(self) -> bool:
        """Submits the requests whose arrival time has come, and returns whether there were any.

        A request that was rejected in the recording is only counted as rejected again.
        """
        any_arrived = False
        while self._arrivals and self._arrivals[0][0] <= self.now:
            arrival_s, index = heapq.heappop(self._arrivals)
            request = self._requests[index]
            model = self._models.get(request.model) or next(iter(self._models.values()))
            arrival = _arrival_event(request, len(self.index_by_id), arrival_s, model)
            self.index_by_id.append(index)
            early_exit = request.early_exit
            if early_exit is not None and early_exit.outcome == "rejected":
                self._dispatcher.record_rejection(arrival, early_exit.reason)
            else:
                self._submit(request, arrival, model)
                any_arrived = True
        return any_arrived

    def _submit(self, request: SimulatedRequest, arrival: ev.Arrived, model: ModelSettings) -> None:
        id = arrival.id
        output_tokens = max(1, request.output_tokens)
        if request.early_exit is not None:
            exit_s = arrival.t + request.early_exit.after_s
            heapq.heappush(self._early_exits, (exit_s, id, request.early_exit))
            # Its true length was never seen, so it runs until its exit.
            output_tokens = arrival.max_tokens
        self._record_truth(request, arrival, model, output_tokens)

        cached: int | PromptFingerprint = min(request.cached_tokens, arrival.prompt_tokens - 1)
        if request.blocks is not None:
            hashes = block_hashes(self._truth.texts[id][: arrival.prompt_tokens])
            cached = PromptFingerprint(
                model.name + request.cache_scope, hashes, request.conversation
            )
        if self._dispatcher.draining:  # A conversation's next turn has come after all.
            self._set_draining(False)
        if self._settings.policy == "oracle-srpt":
            exact = LengthDistribution.exactly(output_tokens)
            self._dispatcher.submit(arrival, exact, "oracle", cached)
        else:
            self._dispatcher.submit(arrival, request.predicted, request.predicted_by, cached)

    def _record_truth(
        self,
        request: SimulatedRequest,
        arrival: ev.Arrived,
        model: ModelSettings,
        output_tokens: int,
    ) -> None:
        """Stores a request's true length, text and draft acceptance for the simulated engines."""
        truth = self._truth
        id = arrival.id
        prompt_tokens = arrival.prompt_tokens
        truth.last_cell[id] = prompt_tokens + output_tokens - 1
        if model.kind != "generates":
            truth.input_counts[id] = min(prompt_tokens, max(1, request.inputs))
        if request.image_tokens:
            truth.unencoded_image_cells[id] = request.image_tokens
        hits, misses = request.draft_guesses
        if hits:
            pattern = DraftPattern.from_counts(prompt_tokens, output_tokens, hits, misses)
            truth.draft_patterns[id] = pattern
        if request.blocks is not None:
            # Past its known blocks, the text has a token that no other request has.
            truth.texts[id] = request.blocks.tokens(prompt_tokens + output_tokens, rest=-1 - id)
        if request.calls_tool:
            truth.tool_callers.add(id)

    def _dispatch(self) -> None:
        """Applies due cancellations and model loads, and delivers the dispatcher's commands."""
        dispatcher = self._dispatcher
        now = self.now
        while self._early_exits and self._early_exits[0][0] <= now:
            _, id, early_exit = heapq.heappop(self._early_exits)
            dispatcher.end_request(id, early_exit.outcome, early_exit.reason, now)
        for name, replica in self.replicas.items():
            load = replica.finish_load(now)
            if load is not None:
                info = LoadedModelInfo(offload_size=self._settings.pause)
                dispatcher.model_loaded(instance_name(name, load.model), info, load.load_s, now)
        for instance, commands in dispatcher.decide(now).items():
            name, model = split_instance_name(instance)
            replica = self.replicas[name]
            self._to_schedule[name] = replica
            prompts = {
                command.spec.id: self._prompt(command)
                for command in commands
                if isinstance(command, AddRequest)
            }
            for command in commands:
                replica.post(model, command, prompts, now)

    def _prompt(self, command: AddRequest) -> Prompt | None:
        """Returns a request's fake prompt for prefix matching, plus its output if it resumes.

        The result is None if prefix caching is not simulated for this request.
        """
        spec = command.spec
        text = self._truth.texts.get(spec.id)
        request = self._requests[self.index_by_id[spec.id]]
        if text is None or request.blocks is None:
            return None
        block_ends = request.blocks.ends
        last_message_end = int(block_ends[block_ends <= spec.prompt_tokens].max(initial=0))
        known_tokens = spec.prompt_tokens + (command.resume.generated if command.resume else 0)
        return Prompt(
            array("i", text[:known_tokens].tobytes()), request.cache_scope, last_message_end
        )

    def _advance_to(self, then_s: float) -> None:
        self.now = then_s
        finished = []
        for name, replica in self.replicas.items():
            if replica.busy_until_s <= then_s:
                replica.finish_steps()
                finished.append(replica)
                self._to_schedule[name] = replica
        for name, replica in self.replicas.items():
            if replica.next_check_s <= then_s:
                self._to_schedule[name] = replica
        self._collect_stats(finished)

    def _collect_stats(
        self, replicas: Iterable[SimulatedReplica], only_updates: bool = False
    ) -> bool:
        """Gives the replicas' stats to the dispatcher, and logs the events that result.

        Returns whether any replica reported a state change, such as a start, a preemption or an
        end. With `only_updates`, the schedulers that have had no such change do not report.
        """
        has_updates = False
        for replica in replicas:
            for model, scheduler in replica.schedulers.items():
                if scheduler.has_updates:
                    has_updates = True
                elif only_updates:
                    continue
                instance = instance_name(replica.name, model)
                self._dispatcher.apply_stats(instance, scheduler.take_stats())
        for event in self._dispatcher.take_events():
            self.request_log.apply(event)
            if isinstance(event, ev.Ended):
                self._request_ended(event)
        return has_updates

    def _request_ended(self, ended: ev.Ended) -> None:
        """Schedules the arrival that waited for a request's end, in a closed-loop workload.

        That is its conversation's next request, or else the first of another conversation.
        """
        next_index = self.index_by_id[ended.id] + 1
        think_s = self._requests[next_index].think_s if next_index < len(self._requests) else None
        if think_s is not None:
            heapq.heappush(self._arrivals, (ended.t + think_s, next_index))
        elif self._unstarted_conversations:
            heapq.heappush(self._arrivals, (ended.t, self._unstarted_conversations.popleft()))
        self._truth.texts.pop(ended.id, None)
        self._truth.draft_patterns.pop(ended.id, None)


def _with_simulated_models(settings: Settings) -> Settings:
    """Returns the settings with their models as they are simulated.

    A lone local chat model takes the settings' own sizes. With no local model, upstreams that
    serve every model are added, until some model has `settings.replicas` of them.
    """
    models = settings.models
    if len(models) == 1 and models[0].kind == "generates" and not models[0].upstreams:
        return replace(settings, models=())
    if not all(model.upstreams for model in models):
        return settings
    most = max((len(model.upstreams) for model in models), default=0)
    more = [f"upstream-{n + 1}" for n in range(most, settings.replicas)]
    with_more = (replace(model, upstreams=(*model.upstreams, *more)) for model in models)
    return replace(settings, models=tuple(with_more))


def _arrival_event(
    request: SimulatedRequest, id: int, arrival_s: float, model: ModelSettings
) -> ev.Arrived:
    prompt_tokens = max(1, request.prompt_tokens)
    context_left = max(1, model.kv_tokens - prompt_tokens) if model.kind == "generates" else 1
    return ev.Arrived(
        t=arrival_s,
        id=id,
        prompt_tokens=prompt_tokens,
        max_tokens=min(request.max_tokens or context_left, context_left),
        tenant=request.tenant,
        service_class=request.service_class,
        weight=request.weight,
        crowd=request.max_people,
        streams=request.streams,
        model=model.name,
        image_tokens=request.image_tokens,
        has_prediction=request.has_prediction,
    )


def simulate(
    requests: Sequence[SimulatedRequest],
    settings: Settings,
    cost: CostModel,
    estimate_starts: bool = False,
) -> RequestLog:
    """Simulates a workload to its end, and returns the record of every request.

    With `estimate_starts`, each waiting request also gets an estimated start time, which is later
    compared with its true start to measure the estimator's accuracy.
    """
    simulation = Simulation(requests, settings, cost)
    simulation.run(estimate_starts=estimate_starts)
    return simulation.request_log
