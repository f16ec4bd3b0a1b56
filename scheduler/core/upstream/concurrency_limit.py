"""Finds how many requests an upstream runs at once, without queueing or preempting them.

A server that tells its slots is believed. Any other is sent more requests than it has been seen
to run, until one of them waits there. That wait is read from its load if it tells that, and else
from the times of the answers. An upstream is assumed to start requests in the order of arrival.
A limit that was found is tried again at growing intervals, with one request more.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from scheduler.core.cost_model import CostModel
from scheduler.core.upstream.concurrency_fitting import SlotsFitter, TimedRequest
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
# The interval between trials doubles from the first of these to the second. A trial takes the
# slot that is kept for a short request, so it is rare unless the limit has been higher before.
_RETRY_S = (32.0, 256.0)
_RETRY_AFTER_FALL_S = (4.0, 64.0)
# After a preemption, the KV cache is kept below this share for this long.
_SAFE_KV_SHARE = 0.9
_MEMORY_LIMIT_S = 60.0
_DECODE_SAMPLE_S = 0.25
# A limit falls once this many polls in a row have shown a queue.
_POLLS_TO_LOWER = 6
# A trial that this many outputs have not decided is given up.
_LONGEST_TRIAL = 12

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


@dataclass(slots=True, eq=False, kw_only=True)
class _Sent(TimedRequest):
    """A request that has been sent and has not ended."""

    streams: bool
    has_slot: bool  # The upstream was known to have a slot for it.
    slot_seconds: float  # `ConcurrencyLimit._slot_seconds` when it was sent.
    # The time and the step count at which it was sent, or another request last started or ended.
    still_since: tuple[float, float]
    generated: int = 0


class ConcurrencyLimit:
    """Follows the limit and the speed of one model of one upstream."""

    def __init__(self, prior: CostModel, is_ollama: bool = False) -> None:
        self.times = StepTimes(prior)
        self.in_flight = 0  # The slots that the sent requests take.
        self.load_s = 0.0  # How long the model last took to load.
        self.is_ollama = is_ollama
        self._told = 0
        self._sent: dict[int, _Sent] = {}  # These are in the order of sending.
        self._silent: dict[int, _Sent] = {}  # Those of them that have had no output.
        self._streaming = 0  # The slots of the others.
        self._streams = True  # Whether the latest request streams.
        self._steps = 0.0  # The tokens that a stream would have had, if it had always run.
        self._slot_seconds = 0.0  # The integral of `in_flight` over time, until `_changed_at`.
        self._changed_at = 0.0
        self._decode_since = (0.0, 0.0)  # The time and the step count of the last decode sample.
        self._output_at = -math.inf  # When a request last had its first output.
        self._answered_in_flight = 0  # How many were in flight while that request waited for it.
        self._ended_at = -math.inf
        self._request_s = 0.0  # A moving mean of the time from sending a request to its end.
        self._first_token_s = 0.0  # The longest recent time to a first token, without a wait.
        self.restart()

    @property
    def is_loaded(self) -> bool:
        """Whether the model is in the upstream's memory, or is being loaded into it."""
        return self._load.is_loaded or self._is_warm

    def restart(self) -> None:
        """Forgets the limit, since an upstream that was down may be back with other settings."""
        self._is_warm = False  # The model is known to be ready to run requests.
        self._proven = 0  # The most requests that have been seen to run since a limit was found.
        self._found = 0  # The last limit that was found. It holds until more than that is proven.
        self._most_running = 0
        self._retry_s = 0.0
        self._retry_at = math.inf
        self._load = UpstreamLoad()
        self._outside = 0  # The requests of other callers.
        self._outside_at_last_poll = 0
        # The running requests at each of the latest polls, if all of those showed a queue.
        self._running_with_queue: deque[int] = deque(maxlen=_POLLS_TO_LOWER)
        self._polled_at = -math.inf
        self._memory_slots = 0
        self._memory_until = -math.inf
        self._fitter = SlotsFitter()
        self._unfitted = 0  # The outputs since the last fit.
        self._undecided = 0  # The outputs in this trial.

    def set_told(self, slots: int) -> None:
        """Sets the number of slots that the upstream tells, where 0 means that it tells none."""
        if slots != self._told:
            self._told = slots
            self.restart()

    def note_sent(
        self, id: int, now: float, prompt_tokens: int, streams: bool, answers: int = 1
    ) -> None:
        """Records that a request was sent. `prompt_tokens` leaves out those that are cached.

        `streams` says that its tokens will come as they are generated.
        """
        self._before_change(now)
        if self.is_ollama:
            answers = 1  # Ollama gives one answer, however many are asked for.
        self.in_flight += answers
        self._streams = streams
        self._sent[id] = self._silent[id] = sent = _Sent(
            sent_at=now,
            prompt_tokens=prompt_tokens,
            answers=answers,
            is_cold=not self._is_warm,
            streams=streams,
            has_slot=self.in_flight + self._outside <= max(self._proven, self._told, answers),
            slot_seconds=self._slot_seconds,
            still_since=(now, self._steps),
        )
        self._fitter.add(sent, self.in_flight)

    def note_tokens(self, id: int, now: float, generated: int) -> None:
        """Records how many tokens a request has streamed so far."""
        sent = self._sent[id]
        if generated <= sent.generated or not sent.streams:
            return
        if sent.generated:
            self._steps += (generated - sent.generated) / self._streaming
        else:
            self._before_change(now)
            self._streaming += sent.answers
            self._note_running(self._streaming)
            self._note_first_output(id, now, 0)
        sent.generated = generated

    def note_ended(self, id: int, now: float, output_tokens: int | None) -> None:
        """Records a request's end. `output_tokens` is None if it failed or was cancelled."""
        self._before_change(now)
        sent = self._sent[id]
        sent.ended_at = now
        if sent.generated:
            self._streaming -= sent.answers
        elif output_tokens is not None:
            self._note_first_output(id, now, output_tokens)
        self._ended_at = now
        self._request_s += (now - sent.sent_at - self._request_s) / 4
        self._silent.pop(id, None)
        del self._sent[id]
        self.in_flight -= sent.answers
        self._reset_waits(now)

    def note_refused(self, id: int, now: float) -> None:
        """Records that the upstream refused a request as one too many, with a 429 or a 503."""
        self.note_ended(id, now, None)
        self._settle(max(1, self.in_flight + self._outside), now, is_sure=False)

    def note_load(self, load: UpstreamLoad, now: float) -> None:
        """Records what the upstream has just told of its load."""
        last, self._load = self._load, load
        # Ollama lists a model as it starts to load it, and under only one of the model's names.
        if not self.in_flight:
            self._is_warm = load.is_loaded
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
        self._note_running(load.running)
        if load.waiting == 0 == last.waiting and self._output_at > self._polled_at:
            # Short requests spend much of their time outside the engine, without waiting.
            self._proven = max(self._proven, self._answered_in_flight)
        self._polled_at = now
        if last.running is not None and load.preemptions > last.preemptions:
            self._memory_until = now + _MEMORY_LIMIT_S
        if load.running:
            self._memory_slots = int(load.running * _SAFE_KV_SHARE / max(load.kv_used, 1e-3))
        self._follow_queue(load, now)

    def _follow_queue(self, load: UpstreamLoad, now: float) -> None:
        """Decides a trial by the upstream's own queue, which also shows when a limit has fallen."""
        polls = self._running_with_queue
        if load.waiting and load.running:
            # A queue also forms for a moment while prompts are prefilled, and then more are run.
            polls.append(load.running)
            most = max(polls)
            if (polls.count(most) > 1 and most >= self._proven) or len(polls) == polls.maxlen:
                self._settle(most, now, is_sure=polls.count(most) > 3 and load.kv_used < 0.5)
        else:
            polls.clear()

    def limit(self, now: float) -> Limit:
        """Returns the limit as it is now. It may change with any call, and as time passes."""
        if now - self._decode_since[0] >= _DECODE_SAMPLE_S:
            self._sample_decode(now)
        if self._load.running is None and (overdue := self._overdue(now)):
            self._settle(self.in_flight - overdue, now)
        limit = self._limit_for_all_callers(now)
        if self._told and limit.slots >= self._told:
            limit = Limit(self._told, "told")
        if now < self._memory_until and self._memory_slots < limit.slots:
            limit = Limit(self._memory_slots, "memory")
        if self._outside:
            source: LimitSource = "probing" if limit.source == "probing" else "shared"
            limit = Limit(limit.slots - self._outside, source)
        return Limit(min(max(1, limit.slots), _MOST_SLOTS), limit.source)

    @property
    def _is_settled(self) -> bool:
        return self._found >= max(1, self._proven)

    def _limit_for_all_callers(self, now: float) -> Limit:
        proven = self._proven
        if self._is_settled:
            if now >= self._retry_at and self.in_flight + self._outside >= self._found:
                return Limit(self._found + 1 + self._found // 16, "probing")
            return Limit(self._found, "measured")
        if self._told:
            return Limit(self._told, "told")
        # Limits are mostly powers of two, so one more than that leaves only one request waiting.
        slots = 2 ** (proven - 1).bit_length() + 1
        if self._found:
            return Limit(min(slots, 2 * proven - self._found), "probing")
        if self.is_ollama and proven < 8 and self._streams:
            return Limit(max(2, proven + 1), "probing")
        if not self.is_ollama and self._load.running is None and not self._streams and proven > 4:
            # Each round of this trial takes a whole answer, so it makes fewer rounds.
            slots = 2 * slots - 1
        return Limit(max(slots, _FIRST_TRIAL), "probing")

    def _settle(self, slots: int, now: float, is_sure: bool = True) -> None:
        """Records that a request waited while this many ran. `is_sure` blames a lack of slots."""
        if not self._is_settled or slots < self._found:
            self._found = self._proven = slots
            self._retry_s = 0.0
        elif now >= self._retry_at:
            self._retry_s *= 2
        elif not is_sure:
            return
        if not is_sure:
            least_s, most_s = 1 + 2 * self._request_s, 16 + 8 * self._request_s
        else:
            least_s, most_s = _RETRY_AFTER_FALL_S if slots < self._most_running else _RETRY_S
        self._retry_s = min(max(self._retry_s, least_s), most_s)
        self._retry_at = now + self._retry_s
        self._undecided = 0

    def _note_running(self, slots: int) -> None:
        self._proven = max(self._proven, slots)
        self._most_running = max(self._most_running, slots)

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
                and now - since > _OVERDUE_S + 1.5 * self._first_token_s
                and now - since > 2 * self.times.cost.prompt_s(prompt_tokens)
            ):
                overdue += sent.answers
        return overdue

    def _reset_waits(self, now: float) -> None:
        for sent in self._silent.values():
            sent.still_since = (now, self._steps)

    def _note_first_output(self, id: int, now: float, output_tokens: int) -> None:
        """Learns from a request's first token, or from its whole answer of `output_tokens`."""
        sent = self._silent.pop(id)
        seconds = max(now - sent.sent_at, 1e-6)
        sent.output_at = now
        sent.steps = output_tokens / sent.answers
        sent.in_flight = (self._slot_seconds - sent.slot_seconds) / seconds
        self._answered_in_flight = int(min(sent.in_flight + 0.5, self.in_flight))
        if not self._is_warm:
            self.load_s = max(0.0, seconds - sent.steps * self.times.cost.batch_s(1))
        elif not sent.is_cold and (sent.has_slot or self._ended_at < sent.sent_at):
            if sent.steps:
                rows = max(1, round(min(sent.in_flight, max(self._proven, self._told))))
                self.times.add_whole_answer(rows, sent.prompt_tokens, sent.steps, seconds)
            else:
                # Prompts that arrive together are prefilled one after another.
                self.times.add_prefill(sent.prompt_tokens, min(seconds, now - self._output_at))
                self._first_token_s = max(seconds, 0.8 * self._first_token_s)
        self._is_warm = True
        self._output_at = now
        self._reset_waits(now)
        if not self._told and self._load.running is None:
            self._fit_slots(sent, now)

    def _fit_slots(self, sent: _Sent, now: float) -> None:
        """Decides a trial by the times of the outputs, which also show when a limit has fallen."""
        self._unfitted += 1
        self._undecided += not sent.has_slot
        is_trial = not self._is_settled or now >= self._retry_at
        if sent.streams and (sent.has_slot or not is_trial):
            return
        if self._unfitted < (self._proven // 8 if is_trial else max(8, self._proven)):
            return
        self._unfitted = 0
        fit = self._fitter.fit(self._proven)
        if fit is None:
            return
        # Streams show how many ran, and their first tokens also wait for others' prefill.
        # A limit that is too high costs no throughput, and a later fit can lower it.
        slots = int(fit.most) if fit.best + 1 < fit.most < math.inf else fit.best
        slots = max(slots, self._proven) if sent.streams else slots
        if fit.fewest > self._proven and is_trial:
            self._proven = fit.fewest
            self._undecided = 0
        has_fallen = fit.most < self._proven and not sent.streams
        is_over = fit.most < math.inf or self._undecided > _LONGEST_TRIAL + 4 * self._proven
        if has_fallen or (is_trial and not sent.has_slot and is_over):
            self._proven = max(self._proven, slots)
            self._settle(slots, now, is_sure=fit.fewest == fit.most)

    def _before_change(self, now: float) -> None:
        self._sample_decode(now)
        self._slot_seconds += self.in_flight * (now - self._changed_at)
        self._changed_at = now

    def _sample_decode(self, now: float) -> None:
        """Times the steps since the last sample, unless a prefill may have slowed them."""
        since, steps = self._decode_since
        self._decode_since = (now, self._steps)
        if self._steps == steps:
            return
        overdue = self._overdue(now)
        if sum(sent.answers for sent in self._silent.values() if sent.streams) <= overdue:
            context = sum(sent.prompt_tokens + sent.generated for sent in self._sent.values())
            batch = self.in_flight - overdue
            self.times.add_decode(batch, context, self._steps - steps, now - since)
