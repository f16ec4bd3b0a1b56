"""Finds how many requests an upstream runs at once, without queueing or preempting them.

A server that tells its slots is believed. Any other is sent more requests than it has been seen
to run, until one of them waits there. That wait is read from its load if it tells that, and else
from the times of the answers. An upstream is assumed to start requests in the order of arrival.
A limit that was found is tried again at growing intervals, with one request more.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from scheduler.core.cost_model import CostModel
from scheduler.core.upstream.concurrency_fitting import FirstOutput, SlotsFitter
from scheduler.core.upstream.step_times import StepTimes

_MOST_SLOTS = 1024
# This many requests are sent before anything is known. Ollama has one slot unless it is told
# otherwise, so it is first sent only two if they stream, since a stream shows its start at once.
_FIRST_TRIAL = 5
# A request that has had no token is taken to wait once the others have had this many each, with
# one more for each chunk of its prompt, and this long has passed beyond thrice its usual prefill.
_OVERDUE_STEPS = 8
_PREFILL_CHUNK_TOKENS = 128
_OVERDUE_S = 0.3
# The interval between trials doubles from the first of these to the last.
_RETRY_AFTER_S = (4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0)
# After a preemption, the KV cache is kept below this share for this long.
_SAFE_KV_SHARE = 0.9
_MEMORY_LIMIT_S = 60.0
_DECODE_SAMPLE_S = 0.25

# "told" is the upstream's own number. "probing" is more than it has been seen to run, so no slot
# should be kept free. "measured" is what it ran while others waited. "memory" is what its KV
# cache holds without preemptions. "shared" is what its other callers leave.
LimitSource = Literal["told", "probing", "measured", "memory", "shared"]


class UpstreamLoad(Struct, frozen=True, kw_only=True):
    """How busy an upstream says that one model is, with anyone's requests. None was not told."""

    running: int | None = None
    waiting: int | None = None
    kv_used: float = 0.0  # The share of its KV cache that running requests hold.
    preemptions: int = 0  # The total since it started.
    is_loaded: bool = True


class Limit(Struct, frozen=True):
    """How many requests to keep at an upstream, and where that number comes from."""

    slots: int
    source: LimitSource


@dataclass(slots=True, eq=False)
class _Sent:
    """A request that has been sent and has not ended."""

    at: float
    prompt_tokens: int
    streams: bool
    answers: int
    ahead: int  # The slots that earlier requests took when it was sent.
    is_cold: bool  # The model may have had to be loaded for it.
    slot_seconds: float  # `ConcurrencyLimit._slot_seconds` when it was sent.
    # The time and the step count since which it has had the same place among the sent requests.
    still_since: tuple[float, float]
    generated: int = 0
    # Until it has output, this gets the time at which each of the slots ahead of it is freed.
    freed_at: list[float] = field(default_factory=list)


class ConcurrencyLimit:
    """Follows the limit and the speed of one model of one upstream."""

    def __init__(self, prior: CostModel, is_ollama: bool = False) -> None:
        self.times = StepTimes(prior)
        self.in_flight = 0  # The slots that the sent requests take.
        self.load_s = 0.0  # How long the model last took to load and give output.
        self._is_ollama = is_ollama
        self._told = 0
        self._sent: dict[str, _Sent] = {}  # These are in the order of sending.
        self._silent: dict[str, _Sent] = {}  # Those of them that have had no output.
        self._streaming = 0  # The slots of the others.
        self._steps = 0.0  # The tokens that a stream would have had, if it had always run.
        self._slot_seconds = 0.0  # The integral of `in_flight` over time, until `_changed_at`.
        self._changed_at = 0.0
        self._decode_since = (0.0, 0.0)  # The time and the step count of the last decode sample.
        self._first_token_at = -math.inf
        self.restart()

    @property
    def is_loaded(self) -> bool:
        """Whether the model was loaded when the upstream was last asked."""
        return self._load.is_loaded

    def restart(self) -> None:
        """Forgets the limit, since an upstream that was down may be back with other settings."""
        self._proven = 0  # The most requests that have been seen to run since a limit was found.
        self._found = 0  # The limit that was found, or 0 while more requests are being tried.
        self._highest_found = 0
        self._failed_trials = 0
        self._retry_at = math.inf
        self._load = UpstreamLoad()
        self._outside = 0  # The requests of other callers.
        self._outside_at_last_poll = 0
        self._memory_slots = 0
        self._memory_until = -math.inf
        self._is_cold = True
        self._fitter = SlotsFitter()

    def set_told(self, slots: int) -> None:
        """Sets the number of slots that the upstream tells, where 0 means that it tells none."""
        if slots != self._told:
            self._told = slots
            self.restart()

    def note_sent(
        self, id: str, now: float, prompt_tokens: int, streams: bool, answers: int = 1
    ) -> None:
        """Records that a request was sent. `prompt_tokens` leaves out those that are cached."""
        self._before_change(now)
        is_cold = self._is_cold or not self.is_loaded
        still_since = (now, self._steps)
        self._sent[id] = self._silent[id] = _Sent(
            now,
            prompt_tokens,
            streams,
            answers,
            self.in_flight,
            is_cold,
            self._slot_seconds,
            still_since,
        )
        self.in_flight += answers

    def note_tokens(self, id: str, now: float, generated: int) -> None:
        """Records how many tokens a request has streamed so far."""
        sent = self._sent[id]
        if generated <= sent.generated:
            return
        if sent.generated:
            self._steps += (generated - sent.generated) / self._streaming
        else:
            self._before_change(now)
            self._note_first_output(id, now, 0)
            self._streaming += sent.answers
        sent.generated = generated

    def note_ended(self, id: str, now: float, output_tokens: int | None) -> None:
        """Records a request's end. `output_tokens` is None if it failed or was cancelled."""
        self._before_change(now)
        sent = self._sent[id]
        if sent.generated:
            self._streaming -= sent.answers
        elif output_tokens is not None:
            self._note_first_output(id, now, output_tokens)
        for other_id in reversed(self._sent):
            if other_id == id:
                break
            if later := self._silent.get(other_id):
                later.freed_at += [now] * sent.answers
                later.still_since = (now, self._steps)
        self._silent.pop(id, None)
        del self._sent[id]
        self.in_flight -= sent.answers

    def note_refused(self, id: str, now: float) -> None:
        """Records that the upstream refused a request as one too many, with a 429 or a 503."""
        sent = self._sent[id]
        if ahead := sent.ahead - len(sent.freed_at):
            self._settle(min(ahead + self._outside, self._found or _MOST_SLOTS), now)
        self.note_ended(id, now, None)

    def note_load(self, load: UpstreamLoad, now: float) -> None:
        """Records what the upstream has just told of its load."""
        last, self._load = self._load, load
        if load.running is None:
            self._outside = self._outside_at_last_poll = 0
            return
        waiting = load.waiting
        if waiting is None:
            waiting = self._overdue(now) if load.running >= self._told else 0
        # Requests start and end while a poll is under way, so it takes two polls to show others.
        outside = max(0, load.running + waiting - self.in_flight)
        self._outside = min(outside, self._outside_at_last_poll)
        self._outside_at_last_poll = outside
        self._prove(load.running, now)
        if last.running is None or not load.running:
            return
        if load.preemptions > last.preemptions:
            self._memory_until = now + _MEMORY_LIMIT_S
        self._memory_slots = int(load.running * _SAFE_KV_SHARE / max(load.kv_used, 1e-3))
        is_stuck = load.waiting and last.waiting and load.running == last.running
        if is_stuck and load.running != self._told:
            self._settle(load.running, now)

    def limit(self, now: float) -> Limit:
        """Returns the limit as it is now. It may change with any call, and as time passes."""
        if now - self._decode_since[0] >= _DECODE_SAMPLE_S:
            self._sample_decode(now)
        if self._load.running is None and (overdue := self._overdue(now)):
            self._settle(self.in_flight - overdue, now)
        limit = self._limit_for_all_callers(now)
        if now < self._memory_until and self._memory_slots < limit.slots:
            limit = Limit(self._memory_slots, "memory")
        if self._outside:
            source: LimitSource = "probing" if limit.source == "probing" else "shared"
            limit = Limit(limit.slots - self._outside, source)
        return Limit(min(max(1, limit.slots), _MOST_SLOTS), limit.source)

    def _limit_for_all_callers(self, now: float) -> Limit:
        if self._found:
            is_full = self.in_flight + self._outside >= self._found
            if is_full and now >= self._retry_at:
                return Limit(self._found + 1, "probing")
            return Limit(self._found, "measured")
        if self._told:
            return Limit(self._told, "told")
        # Limits are mostly powers of two, so one more than that leaves one request waiting.
        slots = 2 ** self._proven.bit_length() + 1
        if self._proven & (self._proven - 1) == 0:
            slots = self._proven + 1
        if not self._is_ollama or any(not sent.streams for sent in self._silent.values()):
            return Limit(max(slots, _FIRST_TRIAL), "probing")
        return Limit(max(2, self._proven + 1 if self._proven < 8 else slots), "probing")

    def _prove(self, slots: int, now: float) -> None:
        """Records that this many requests ran at once."""
        self._proven = max(self._proven, slots)
        if slots > self._found > 0:
            self._found = 0
            self._failed_trials = 0

    def _settle(self, slots: int, now: float) -> None:
        """Records that a request waited while this many ran."""
        if slots > self._found > 0 or (slots == self._found and now < self._retry_at):
            return
        if slots == self._found:
            self._failed_trials += 1
        else:
            # A limit that has fallen is tried again soon, since its cause is likely to pass.
            self._failed_trials = 0 if slots < self._highest_found else 3
        self._found = self._proven = slots
        self._highest_found = max(self._highest_found, slots)
        self._retry_at = now + _RETRY_AFTER_S[min(self._failed_trials, len(_RETRY_AFTER_S) - 1)]

    def _overdue(self, now: float) -> int:
        """Returns the slots of the requests that evidently wait, while earlier ones stream."""
        overdue = 0
        prompt_tokens = 0
        for sent in self._silent.values():
            prompt_tokens += sent.prompt_tokens
            since, steps = sent.still_since
            if overdue or (
                sent.streams
                and self._steps - steps > _OVERDUE_STEPS + prompt_tokens / _PREFILL_CHUNK_TOKENS
                and now - since > _OVERDUE_S + 3 * self.times.prefill_s(prompt_tokens)
            ):
                overdue += sent.answers
        return overdue

    def _note_first_output(self, id: str, now: float, output_tokens: int) -> None:
        """Learns from a request's first token, or from its whole answer of `output_tokens`."""
        sent = self._silent.pop(id)
        seconds = now - sent.at
        if seconds <= 0:
            return
        batch = (self._slot_seconds - sent.slot_seconds) / seconds
        had_slot = sent.ahead + sent.answers <= max(self._proven, self._told, 1)
        steps = output_tokens / sent.answers
        if sent.is_cold:
            if self._is_cold and not steps:
                self.load_s = seconds
        elif had_slot and steps:
            rows = max(1, round(min(batch, max(self._proven, self._told))))
            context = rows * (sent.prompt_tokens + round(steps / 2))
            self.times.add_decode(rows, context, steps / rows, seconds / rows, sent.prompt_tokens)
        elif had_slot:
            self.times.add_prefill(sent.prompt_tokens, now - max(sent.at, self._first_token_at))
        self._first_token_at = now
        self._is_cold = False
        for other in self._silent.values():
            other.still_since = (now, self._steps)
        if self._load.running is None:
            self._prove(self._streaming + sent.answers, now)
            output = FirstOutput(
                sent.at,
                now,
                sent.ahead,
                sent.freed_at,
                sent.prompt_tokens,
                steps,
                batch,
                sent.is_cold,
            )
            self._fitter.add(output)

    def _before_change(self, now: float) -> None:
        self._sample_decode(now)
        self._slot_seconds += self.in_flight * (now - self._changed_at)
        self._changed_at = now

    def _sample_decode(self, now: float) -> None:
        """Times the steps since the last sample, unless a prefill may have slowed them."""
        since, steps = self._decode_since
        self._decode_since = (now, self._steps)
        prefilling = sum(sent.answers for sent in self._silent.values() if sent.streams)
        overdue = self._overdue(now)
        if self._steps > steps and prefilling <= overdue:
            context = sum(sent.prompt_tokens + sent.generated for sent in self._sent.values())
            batch = self.in_flight - overdue
            self.times.add_decode(batch, context, self._steps - steps, now - since)
