"""Sends one model's requests to one upstream when its scheduler starts them, and follows them."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.request import Prompt
from scheduler.core.scheduler_commands import AbortRequest, AddRequest, Command
from scheduler.core.settings import Settings
from scheduler.core.upstream.concurrency_limit import ConcurrencyLimit, UpstreamLoad
from scheduler.core.upstream.scheduler import UpstreamScheduler
from scheduler.policies import LIVE
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.replica_messages import ReplicaReport
from scheduler.serving.requests.upstream_call import CallEnd, UpstreamCall
from scheduler.upstream.server_info import UpstreamInfo, UpstreamModel

# An overflow fails every running request, and our counts are estimates, so some is left spare.
_SHARED_CONTEXT_USE = 0.75


class UpstreamRunner:
    """One model on one upstream: its scheduler, its concurrency limit, and its requests' calls."""

    def __init__(
        self,
        replica: str,
        model: ServedModel,
        settings: Settings,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called when a request has its first token or its end, for `collect` to take."""
        cost = model.settings.cost or GPU_PRIOR
        self.scheduler = UpstreamScheduler(replica, settings.for_model(model.settings), LIVE, cost)
        self.limit = ConcurrencyLimit(cost)
        self.told = UpstreamModel(name="")  # The model as the upstream names and describes it.
        self.has_run_since_sample = False
        self.heard_s = -math.inf  # When the upstream last sent a part of an answer.
        self._replica = replica
        self._clock = clock
        self._wake = wake
        self._calls: dict[int, UpstreamCall] = {}  # Both the waiting and the running ones.
        self._changed: set[int] = set()
        self._untimed: set[int] = set()
        self._load = UpstreamLoad()
        self._is_cost_measured = False
        # The model as it was told when its slots turned out to share one context's KV cache.
        self._overflowed: UpstreamModel | None = None
        self._overflowed_s = -math.inf
        # These are for the next report and the next sample.
        self._texts: dict[int, str] = {}
        self._generated = 0
        self._busy_s = 0.0
        self._collected_s = 0.0

    def configure(self, model: ServedModel, info: UpstreamInfo | None) -> None:
        """Follows a change in the model's entry, or in what the upstream tells of it."""
        view = self.scheduler.view
        view.settings = replace(
            view.settings, slots=model.settings.slots, auto_slots=model.settings.auto_slots
        )
        if info is not None:
            self.told = model.model_on(info)
            self.limit.is_ollama = info.kind == "Ollama"
            self.limit.set_told(self.told.slots)

    def give_up_calls(self) -> None:
        for id in self.scheduler.running:
            self._calls[id].give_up()

    def note_load(self, load: UpstreamLoad) -> None:
        self._load = load
        self.limit.note_load(load, self._clock())

    def handle(self, command: Command, calls: Mapping[int, UpstreamCall]) -> None:
        """Carries out one of the dispatcher's commands. `calls` has that of each new request."""
        if isinstance(command, AddRequest):
            self._add(command, calls[command.spec.id])
        elif isinstance(command, AbortRequest) and command.id in self.scheduler.running:
            self._calls[command.id].abort(command.outcome, command.reason)
        else:
            self.scheduler.handle(command, self._clock())

    def _add(self, command: AddRequest, call: UpstreamCall) -> None:
        id = command.spec.id
        task = call.task
        self._calls[id] = call
        self.scheduler.answers[id] = task.answers
        prompt = None
        if task.caller.cache_scope is not None and not task.is_embedding_or_rerank:
            tokens = array("i", task.tokens)
            prompt = Prompt(tokens, task.caller.cache_scope, 0, task.conversation.continues)
        self.scheduler.handle(command, self._clock(), prompt)
        if call.running_on:
            self.scheduler.start_now(id, self._clock())
            self._follow(id, is_timed=False)

    def start_requests(self, send: Callable[[UpstreamCall, str], None], is_held: bool) -> None:
        """Has `send` make the call of each request that may start, with the upstream's model."""
        kv_tokens = self.told.kv_tokens
        has_overflowed = self.told == self._overflowed
        if has_overflowed:
            kv_tokens = int(_SHARED_CONTEXT_USE * self.told.context_tokens)
        while True:  # Each request that is sent may raise the limit, while that is being found.
            now = self._clock()
            limit = self.limit.limit(now)
            self.scheduler.set_limit(
                0 if is_held else limit.slots,
                kv_tokens,
                is_probing=limit.source == "probing",
                is_ollama=self.limit.is_ollama,
                overflow_fails=has_overflowed,
            )
            started = self.scheduler.start_requests(now)
            if not started:
                return
            for request in started:
                send(self._calls[request.id], self.told.name)
                self._follow(request.id, is_timed=True)

    def _follow(self, id: int, is_timed: bool) -> None:
        """Follows a call that has started. One from before a restart tells nothing of its speed."""
        call = self._calls[id]
        request = self.scheduler.running[id]
        uncached_tokens = request.prompt_tokens - request.cached_tokens
        answers = self.scheduler.answers.get(id, 1)
        # Ollama and others send nothing while they generate a tool call, which looks like a wait.
        has_tools = call.task.forwarded is not None and "tools" in call.task.forwarded.fields
        may_be_silent = has_tools and not self.told.slots and self._load.running is None
        shows_start = call.task.streams and is_timed and not may_be_silent
        self.limit.note_sent(id, self._clock(), uncached_tokens, shows_start, answers)
        self.has_run_since_sample = True

        def on_change(call: UpstreamCall) -> None:
            if call.end is None and call.output_tokens > request.generated:
                self.heard_s = self._clock()
                if shows_start:
                    self.limit.note_tokens(id, self.heard_s, call.output_tokens)
            if call.end is not None or (call.output_tokens and not request.generated):
                self._changed.add(id)
                self._wake()

        call.on_change = on_change
        if not is_timed:
            self._untimed.add(id)
            on_change(call)

    def collect(self, with_progress: bool) -> list[CallEnd]:
        """Tells the scheduler of first tokens and ends, or of all progress. Returns the ends."""
        now = self._clock()
        running = self.scheduler.running
        self._busy_s += now - self._collected_s if running else 0.0
        self._collected_s = now
        ids = list(running) if with_progress else sorted(self._changed & running.keys())
        self._changed.clear()
        ends = []
        for id in ids:
            call = self._calls[id]
            self._generated += max(0, call.output_tokens - running[id].generated)
            self._texts[id] = self._texts.get(id, "") + call.take_text()
            if call.end is None:
                self.scheduler.note_progress(id, call.output_tokens, now)
            else:
                ends.append(call.end)
                self._finish(id, call, call.end, now)
        return ends

    def _finish(self, id: int, call: UpstreamCall, end: CallEnd, now: float) -> None:
        call.detach()
        running = self.scheduler.running
        if end.was_kv_cache_full and running[id].state_since_s > self._overflowed_s:
            # This is the first of the requests that one overflow has failed.
            self._overflowed = self.told
            self._overflowed_s = now
            self.scheduler.kv_cache.note_overflow(self.told.context_tokens, running.values())
        is_timed = end.outcome == "completed" and id not in self._untimed
        self._untimed.discard(id)
        if end.refusal:
            self.limit.note_refused(id, now)
        else:
            self.limit.note_ended(id, now, call.output_tokens if is_timed else None)
        if end.retry_after_s:
            self.scheduler.requeue(id, now, end.retry_after_s)
            return
        tokens = call.output_tokens
        if end.outcome == "cancelled" and not (call.task.streams or call.task.input_ends):
            tokens = self._estimate_unseen_tokens(id, now)
        self.scheduler.finish(id, now, end.outcome, end.reason, tokens, call.usage, end.called_tool)

    def _estimate_unseen_tokens(self, id: int, now: float) -> int:
        """Returns how far an answer that does not stream has got, so that leaving is not free."""
        if not self._is_cost_measured:
            return 0
        request = self.scheduler.running[id]
        cost = self.scheduler.cost
        prefill_s = cost.prompt_s(request.prompt_tokens - request.cached_tokens)
        step_s = max(cost.batch_s(len(self.scheduler.running)), 1e-9)
        steps = (now - request.state_since_s - prefill_s) / step_s
        return min(max(0, int(steps)) * self.scheduler.answers.get(id, 1), request.spec.max_tokens)

    def take_report(self, model: str, samples: list[ev.Sample | ev.Log]) -> ReplicaReport:
        """Returns what has happened since the last report, and forgets the requests that left."""
        stats = self.scheduler.take_stats()
        for id in (*stats.returned, *(event.id for event in stats.events)):
            if id not in self.scheduler.requests:
                self._calls.pop(id, None)
        texts = self._texts
        self._texts = {}
        return ReplicaReport([], stats, samples, model, texts=texts)

    def take_sample(self, model: str, running_on_replica: int) -> ev.Sample:
        """Returns the metrics since the last call, and updates the scheduler's cost model."""
        now = self._clock()
        scheduler = self.scheduler
        steps = self.limit.times.close_period()
        scheduler.cost = self.limit.times.cost
        self._is_cost_measured |= bool(steps)
        limit = self.limit.limit(now)
        settings = scheduler.view.settings
        gauges = ev.UpstreamGauges(
            slots=limit.slots if settings.auto_slots else settings.slots,
            slots_from=limit.source if settings.auto_slots else "--slots",
            busy_s=self._busy_s,
            running=self._load.running,
            waiting=self._load.waiting,
            kv_used=None if self._load.waiting is None else self._load.kv_used,
        )
        started_s = min((one.state_since_s for one in scheduler.running.values()), default=now)
        sample = ev.Sample(
            t=now,
            model=model,
            replica=self._replica,
            running=running_on_replica,
            oldest_reservation_s=now - started_s,
            generated=self._generated,
            steps=steps,
            cost=scheduler.cost if steps else None,
            window_s=scheduler.view.estimates.window_s,
            upstream=gauges,
        )
        self._generated = 0
        self._busy_s = 0.0
        self.has_run_since_sample = bool(scheduler.running)
        return sample
