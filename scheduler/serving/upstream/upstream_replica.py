"""An upstream's loop: take commands, collect what its calls have done, send requests, and report.

It runs on an event loop, which is the HTTP server's own where there is one, so that a chunk gets
from the upstream to its client without a change of thread. Other threads may call the public
methods.

The upstream is down whenever its last probe has failed. No request is sent to it then, nor between
a call that has failed and the probe that follows. The calls that are running go on.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress

from scheduler.core import events as ev
from scheduler.core.scheduler_commands import UnloadModel
from scheduler.core.upstream.concurrency_between_models import ModelTurns
from scheduler.errors import describe_error
from scheduler.serving.replica_messages import (
    CommandBatch,
    ReplicaStopped,
    UpstreamChanged,
    UpstreamMessage,
)
from scheduler.serving.requests.upstream_call import PROGRESS_INTERVAL_S, CallEnd, UpstreamCall
from scheduler.serving.upstream.upstream_manager import UpstreamConfig
from scheduler.serving.upstream.upstream_runner import UpstreamRunner
from scheduler.upstream.probe import probe
from scheduler.upstream.probe_load import read_load
from scheduler.upstream.probe_session import UpstreamError, UpstreamFault, open_session
from scheduler.upstream.server_info import UpstreamInfo

_PROBE_INTERVAL_S = 2.0
_PROBE_INTERVAL_WHILE_DOWN_S = 0.25
_LOAD_INTERVAL_S = 0.25
# The load of llama-server or Ollama with one model changes no limit quickly. On a CPU, each poll
# also holds up its step.
_SLOW_LOAD_INTERVAL_S = 1.0
# While a concurrency limit is being found, it is looked at this often.
_TRIAL_INTERVAL_S = 0.1
_SAMPLE_INTERVAL_S = 1.0
_IDLE_SAMPLE_INTERVAL_S = 5.0
# An upstream that has neither replied nor streamed for this long is taken to have lost its calls.
_HUNG_AFTER_S = 60.0
# A simple server may answer nothing else while it works on one request, so it gets longer.
_OTHER_HUNG_AFTER_S = 600.0
# Any more time between two probes means that this process was itself suspended.
_LONGEST_PROBE_S = 10.0


class UpstreamReplica:
    """A replica whose models another server runs."""

    def __init__(
        self,
        config: UpstreamConfig,
        loop: asyncio.AbstractEventLoop,
        clock: Callable[[], float],
        send_to_service: Callable[[UpstreamMessage], None],
    ) -> None:
        self._config = config
        self._loop = loop
        self._clock = clock
        self._send_to_service = send_to_service
        self._inbox: deque[UpstreamConfig | tuple[CommandBatch, Mapping[int, UpstreamCall]]]
        self._inbox = deque()
        self._runners: dict[str, UpstreamRunner] = {}
        self._turns = ModelTurns()
        self._sending: set[asyncio.Task[None]] = set()
        self._woken = asyncio.Event()
        self._probe_wanted = asyncio.Event()
        self._state = UpstreamChanged()
        self._may_send = False
        self._shutting_down = False
        self._probed_s = clock()
        self._quiet_s = 0.0  # For how long the upstream has given no sign of life.
        self._refused_until_s = -math.inf
        self._progress_s = self._sample_s = -math.inf
        self._running = asyncio.run_coroutine_threadsafe(self._run(), loop)

    def configure(self, config: UpstreamConfig) -> None:
        self._inbox.append(config)
        self._loop.call_soon_threadsafe(self._woken.set)

    def send(self, batch: CommandBatch, calls: Mapping[int, UpstreamCall]) -> None:
        """Queues a batch of commands, with the call of each `AddRequest` among them.

        After a `shut_down`, any call that was not aborted still runs to its end.
        """
        self._inbox.append((batch, calls))
        self._loop.call_soon_threadsafe(self._woken.set)

    async def _run(self) -> None:
        async with AsyncExitStack() as self._sessions:
            await self._open_sessions()
            cause = ""
            try:
                async with asyncio.TaskGroup() as group:
                    watchers = [group.create_task(self._probe()), group.create_task(self._poll())]
                    await self._serve()
                    for watcher in watchers:
                        watcher.cancel()
            except* Exception as errors:  # Whatever went wrong, no client may be left waiting.
                cause = describe_error(errors.exceptions[0])
            self._send_to_service(ReplicaStopped(cause))
            await asyncio.gather(*self._sending, return_exceptions=True)

    async def _open_sessions(self) -> None:
        address = self._config.address
        self._session = await self._sessions.enter_async_context(open_session(address))
        # A connection that was idle may be found closed once a request is in it, and nothing then
        # tells whether the upstream had started the answer. So each call makes a new one.
        for_calls = open_session(address, keeps_alive=False)
        self._call_session = await self._sessions.enter_async_context(for_calls)

    async def _serve(self) -> None:
        while not self._shutting_down:
            timer = self._loop.call_later(self._idle_wait_s(), self._woken.set)
            await self._woken.wait()
            self._woken.clear()
            timer.cancel()
            while self._inbox:
                message = self._inbox.popleft()
                if isinstance(message, UpstreamConfig):
                    await self._configure(message)
                else:
                    self._handle_batch(*message)
            self._step()

    def _idle_wait_s(self) -> float:
        if not self._has_requests:
            return _SAMPLE_INTERVAL_S
        check_s = min(runner.scheduler.next_check_s for runner in self._runners.values())
        wait_s = check_s - self._clock()
        is_trial = any(runner.scheduler.limit.is_probing for runner in self._runners.values())
        interval_s = _TRIAL_INTERVAL_S if is_trial else PROGRESS_INTERVAL_S
        return wait_s if 0 < wait_s < interval_s else interval_s

    @property
    def _has_requests(self) -> bool:
        return any(runner.scheduler.requests for runner in self._runners.values())

    async def _configure(self, config: UpstreamConfig) -> None:
        has_new_address = config.address != self._config.address
        self._config = config._replace(models={**self._config.models, **config.models})
        if has_new_address:
            await self._open_sessions()
            self._probe_now()
        self._configure_runners()

    def _configure_runners(self) -> None:
        for name, runner in self._runners.items():
            runner.configure(self._config.models[name], self._state.info)

    def _handle_batch(self, batch: CommandBatch, calls: Mapping[int, UpstreamCall]) -> None:
        self._shutting_down |= batch.shut_down
        for command in batch.commands:
            if isinstance(command, UnloadModel):
                self._runners.pop(batch.model, None)
            else:
                self._runner(batch.model).handle(command, calls)

    def _runner(self, name: str) -> UpstreamRunner:
        if name not in self._runners:
            address, models, settings = self._config
            self._runners[name] = UpstreamRunner(
                address.name, models[name], settings, self._clock, self._woken.set
            )
            self._runners[name].configure(models[name], self._state.info)
        return self._runners[name]

    def _step(self) -> None:
        now = self._clock()
        is_progress_due = self._shutting_down or now >= self._progress_s + PROGRESS_INTERVAL_S
        if is_progress_due:
            self._progress_s = now
        for runner in self._runners.values():
            for end in runner.collect(is_progress_due):
                self._note_end(end)
        if self._may_send and not self._shutting_down:
            limits = {name: runner.limit for name, runner in self._runners.items()}
            waiting = [name for name, runner in self._runners.items() if runner.scheduler.waiting]
            held = self._turns.held(limits, waiting, now)
            for name, runner in self._runners.items():
                runner.start_requests(self._send_call, is_held=name in held)
        samples = self._take_samples(now)
        for name, runner in self._runners.items():
            is_due = is_progress_due and runner.scheduler.running
            if is_due or runner.scheduler.has_updates or name in samples:
                self._send_to_service(runner.take_report(name, samples.get(name, [])))

    def _send_call(self, call: UpstreamCall, upstream_model: str) -> None:
        info = self._state.info
        assert info is not None
        sending = call.send(self._call_session, self._config.address, info.kind, upstream_model)
        self._sending.add(sending)
        sending.add_done_callback(self._sending.discard)

    def _take_samples(self, now: float) -> dict[str, list[ev.Sample | ev.Log]]:
        """Returns the metrics of each model that has run, or now and then of the first model."""
        names = [name for name, runner in self._runners.items() if runner.has_run_since_sample]
        interval_s = _SAMPLE_INTERVAL_S if names else _IDLE_SAMPLE_INTERVAL_S
        if now < self._sample_s + interval_s or self._state.info is None or not self._runners:
            return {}
        self._sample_s = now
        running = sum(len(runner.scheduler.running) for runner in self._runners.values())
        names = names or list(self._runners)[:1]
        return {name: [self._runners[name].take_sample(name, running)] for name in names}

    # Following the upstream's health and load.

    def _note_end(self, end: CallEnd) -> None:
        if end.refusal and not any(one.scheduler.running for one in self._runners.values()):
            # One that refuses while it runs other requests is only full.
            self._refused_until_s = self._clock() + end.retry_after_s
            self._set_state(UpstreamChanged(self._state.info, end.refusal, is_loading=True))
            self._probe_now()
        elif end.reason in ("upstream_lost", "upstream_refused"):
            self._probe_now()

    def _probe_now(self) -> None:
        self._may_send = False
        self._probe_wanted.set()

    def _set_state(self, state: UpstreamChanged) -> None:
        self._may_send = state.is_up and not self._probe_wanted.is_set()
        self._woken.set()
        if state != self._state:
            self._state = state
            self._configure_runners()
            self._sample_s = -math.inf
            self._send_to_service(state)

    async def _probe(self) -> None:
        while not self._shutting_down:
            self._probe_wanted.clear()
            try:
                info = await probe(self._session, self._config.address, self._state.info)
            except UpstreamError as error:
                self._note_failed_probe(error.fault, error.cause)
            except Exception as error:  # Nothing that an upstream sends may stop this server.
                self._note_failed_probe("unknown", f"cannot be read ({type(error).__name__})")
            else:
                self._quiet_s = 0.0
                if self._clock() >= self._refused_until_s:
                    self._set_state(UpstreamChanged(info))
            self._probed_s = self._clock()
            wait_s = _PROBE_INTERVAL_S if self._state.is_up else _PROBE_INTERVAL_WHILE_DOWN_S
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._probe_wanted.wait()

    def _note_failed_probe(self, fault: UpstreamFault, cause: str) -> None:
        """Marks the upstream as down, and ends its calls once it has long given no sign of life."""
        info = self._state.info
        runners = self._runners.values()
        now = self._clock()
        is_streaming = any(runner.heard_s > now - _PROBE_INTERVAL_S for runner in runners)
        if is_streaming or fault not in ("silent", "down"):
            self._quiet_s = 0.0
        else:
            self._quiet_s += min(now - self._probed_s, _LONGEST_PROBE_S)
        kind = info.kind if info else "other"
        limit_s = _OTHER_HUNG_AFTER_S if kind == "other" else _HUNG_AFTER_S
        # On SIGTERM, llama-server stops listening and generating. But it leaves the connections of
        # running requests open, and cannot exit until they have been closed.
        if kind == "llama-server" and "connection refused" in cause:
            limit_s = 0.0
        if self._quiet_s > limit_s:
            for runner in runners:
                runner.give_up_calls()
        if fault != "silent":
            for runner in runners:
                runner.limit.restart()
        is_only_busy = is_streaming and fault == "silent"
        problem = "" if is_only_busy else cause
        self._set_state(UpstreamChanged(info, problem, fault == "loading"))

    async def _poll(self) -> None:
        polled_s = -math.inf
        while not self._shutting_down:
            await asyncio.sleep(_load_interval_s(self._state.info))
            info = self._state.info
            is_due = self._has_requests or self._clock() >= polled_s + _PROBE_INTERVAL_S
            if info is None or not (is_due and self._state.is_up):
                continue
            polled_s = self._clock()
            busy = [one.told.name for one in self._runners.values() if one.scheduler.running]
            with suppress(Exception):  # A long step delays the reply, so only a probe judges.
                loads = await read_load(self._session, self._config.address, info, busy)
                for runner in self._runners.values():
                    if runner.told.name in loads:
                        runner.note_load(loads[runner.told.name])
                self._woken.set()


def _load_interval_s(info: UpstreamInfo | None) -> float:
    if info and info.kind in ("llama-server", "Ollama") and len(info.models) == 1:
        return _SLOW_LOAD_INTERVAL_S
    return _LOAD_INTERVAL_S
