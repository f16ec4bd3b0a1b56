"""Finds how many requests an upstream runs at once, without queueing or preempting them.

A server that tells its slots is believed. Any other is sent more requests than it has been seen
to run, until one of them waits there. That wait is read from its load if it tells that, and else
from the times of the answers. An upstream is assumed to start requests in the order of arrival.
A limit that was found is tried again at growing intervals, with one request more.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Literal

from msgspec import Struct

from scheduler.core.cost_model import CostModel
from scheduler.core.settings import MAX_UPSTREAM_SLOTS
from scheduler.core.upstream.concurrency_fitting import SlotsFitter
from scheduler.core.upstream.step_times import SentRequest, StepTimes

# This many requests are sent before anything is known. Ollama, which has one slot by default,
# gets the smaller number, and gets only two streams.
_FIRST_TRIAL = 5
_FIRST_TRIAL_OF_WHOLE_ANSWERS = 9
# A trial is given up after this many outputs, and four more for each slot.
_LONGEST_TRIAL = 12
# The interval between trials doubles from the first of these to the second. A trial takes the
# slot that is kept for a short request, so it is rare unless more requests have run before.
_RETRY_S = (32.0, 256.0)
_RETRY_AFTER_FALL_S = (4.0, 64.0)
_OVERTAKE_S = 0.04  # Streams count as running at once when they have overlapped for this long.
# A limit falls once this many polls in a row have shown a queue.
_POLLS_TO_LOWER = 6
_LATE_STREAMS_TO_LOWER = 4
_FEW_SLOTS = 10  # Below this, the streams that overlap are an exact count of the slots.
# After a preemption, the KV cache is kept below this share for this long.
_SAFE_KV_SHARE = 0.9
_MEMORY_LIMIT_S = 60.0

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


class ConcurrencyLimit:
    """Follows the limit of one model of one upstream. Its counts include other callers'."""

    def __init__(self, prior: CostModel, is_ollama: bool = False) -> None:
        self.times = StepTimes(prior)
        self.is_ollama = is_ollama
        self._told = 0
        self._streams = True  # Whether the latest request streams.
        self.restart()

    def restart(self) -> None:
        """Forgets the limit, since an upstream that was down may be back with other settings."""
        self.times.is_warm = False
        self._found = 0  # The last limit that was found. It holds until more than that is proven.
        self._proven = 0  # The most requests that it has taken without a wait, since then.
        self._most_running = 0  # The most that it has ever been seen to run.
        self._retry_s = 0.0
        self._retry_at = 0.0
        # These are for an upstream that tells its load.
        self._load = UpstreamLoad()
        self._outside = 0  # The requests of other callers.
        self._outside_at_last_poll = 0
        self._answered_with = 0  # How many were in flight for an output since the last poll.
        self._running_with_queue: deque[int] = deque(maxlen=_POLLS_TO_LOWER)
        self._queue_seen_at = -math.inf
        self._polled_at = -math.inf
        self._kv_each = 0.0  # The share of the KV cache that a request takes.
        self._preempted_at = -math.inf
        # These are for one that does not.
        self._fitter = SlotsFitter()
        self._overlaps: deque[int] = deque(maxlen=16)  # The streams at each of the latest starts.
        self._overlap_counts_at = math.inf
        self._late_streams = 0  # This counts those in a row whose first token was late.
        self._outputs_since_fit = 0
        self._outputs_in_trial = 0

    @property
    def in_flight(self) -> int:
        """The slots that the sent requests take."""
        return self.times.in_flight

    @property
    def is_loaded(self) -> bool:
        """Whether the model is in the upstream's memory, or is being loaded into it."""
        return self._load.is_loaded or self.times.is_warm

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
        if self.is_ollama:
            answers = 1  # Ollama gives one answer, however many are asked for.
        others = self.in_flight + self._outside
        has_slot = not others or others + answers <= max(self._proven, self._told)
        sent = self.times.add(id, now, prompt_tokens, streams, answers, has_slot)
        self._fitter.add(sent, self.in_flight)
        self._streams = streams

    def note_tokens(self, id: int, now: float, generated: int) -> None:
        """Records how many tokens a request has streamed so far."""
        sent = self.times.note_tokens(id, now, generated)
        if sent:
            # A stream's first token can overtake the end of the one whose slot it has taken, and
            # one request too many matters among few.
            may_overtake = (self.is_ollama or self._found) and self.times.streaming < _FEW_SLOTS
            self._overlap_counts_at = now + _OVERTAKE_S if may_overtake else now
        if now >= self._overlap_counts_at:
            self._overlap_counts_at = math.inf
            self._note_running(self.times.streaming)
            self._overlaps.append(self.times.streaming)
        if sent:
            self._note_output(sent, now)

    def note_ended(self, id: int, now: float, output_tokens: int | None) -> None:
        """Records a request's end. `output_tokens` is None if it failed or was cancelled."""
        if sent := self.times.end(id, now, output_tokens, max(self._proven, self._told)):
            self._note_output(sent, now)

    def note_refused(self, id: int, now: float) -> None:
        """Records that the upstream refused a request as one too many, with a 429 or a 503."""
        self.note_ended(id, now, None)
        self._settle(max(1, self.in_flight + self._outside), now, is_sure=False)

    def note_load(self, load: UpstreamLoad, now: float) -> None:
        """Records what the upstream has just told of its load."""
        last = self._load
        self._load = load
        # Ollama lists a model as it starts to load it, and under only one of the model's names.
        was_unloaded = last.is_loaded and not load.is_loaded
        if was_unloaded or not self.in_flight:
            self.times.is_warm = load.is_loaded
        if was_unloaded:
            # This is the only sign of a restart that was too quick for any call to fail.
            self._fitter = SlotsFitter()
            self._overlaps.clear()
            self._retry_at = now
            self._retry_s = 0.0
        if load.running is None:
            self._outside = self._outside_at_last_poll = 0
            return
        outside = max(0, load.running + (load.waiting or 0) - self.in_flight)
        if load.waiting is None and load.running >= self._told:
            # llama-server does not tell its queue, in which any of our silent requests may be.
            if overdue := self.times.overdue(now, is_full=True):
                self._outside = max(self._outside, load.running + overdue - self.in_flight)
            outside = max(outside, self._outside)
        # Requests start and end while a poll is under way, so a change must show in two polls.
        self._outside = sorted((self._outside, self._outside_at_last_poll, outside))[1]
        self._outside_at_last_poll = outside
        self._note_running(load.running)
        if load.waiting == 0 == last.waiting:
            # Short requests spend much of their time outside the engine, without waiting.
            self._proven = max(self._proven, self._answered_with + self._outside)
        self._answered_with = 0
        if last.running is not None and load.preemptions > last.preemptions:
            self._preempted_at = now
        # Requests grow as they run, so their largest size counts for about as long as they take.
        self._kv_each *= 0.5 ** ((now - self._polled_at) / (1 + 2 * self.times.request_s))
        self._kv_each = max(self._kv_each, load.kv_used / max(1, load.running))
        self._polled_at = now
        self._follow_queue(load, now)

    def _follow_queue(self, load: UpstreamLoad, now: float) -> None:
        """Decides a trial by the upstream's own queue, which also shows when a limit has fallen."""
        polls = self._running_with_queue
        if not (load.waiting and load.running):
            polls.clear()
            return
        # A queue also forms while prompts are prefilled, but then the running requests change.
        polls.append(load.running)
        self._queue_seen_at = now
        most = max(polls)
        if (polls.count(most) > 1 and most >= self._proven) or len(polls) == _POLLS_TO_LOWER:
            self._settle(most, now, is_sure=polls.count(most) > 3 and load.kv_used < 0.5)

    def limit(self, now: float) -> Limit:
        """Returns the limit for our own requests. It may change with any call, and with time."""
        overdue = self.times.overdue(now) if self._load.running is None else 0
        if overdue:
            self._settle(max(1, self.in_flight - overdue), now, is_sure=True)
        if not self._is_settled:
            limit = Limit(self._told or self._next_trial(), "probing")
        elif now >= self._retry_at and self.in_flight + self._outside >= self._found:
            limit = Limit(self._found + 1 + self._found // 16, "probing")
        else:
            limit = Limit(self._found, "measured")
        if 0 < self._told <= limit.slots:
            limit = Limit(self._told, "told")
        was_preempted = now < self._preempted_at + _MEMORY_LIMIT_S
        if was_preempted and limit.slots * self._kv_each > _SAFE_KV_SHARE:
            limit = Limit(int(_SAFE_KV_SHARE / self._kv_each), "memory")
        slots = min(max(1, limit.slots - self._outside), MAX_UPSTREAM_SLOTS)
        is_shared = self._outside and limit.source != "probing"
        return Limit(slots, "shared" if is_shared else limit.source)

    @property
    def _is_settled(self) -> bool:
        return self._found >= max(1, self._proven)

    def _next_trial(self) -> int:
        """Returns how many requests to send, while no limit is known."""
        proven = self._proven
        # Limits are mostly powers of two, so one more than that leaves only one request waiting.
        slots = (1 << (proven - 1).bit_length()) + 1
        if self._found:
            # A limit that has just been passed is probably near, so the steps start small.
            return min(slots, 2 * proven - self._found)
        if self.is_ollama and self._streams and proven < 8:
            # Ollama has few slots, and a stream soon shows that it has one.
            return max(2, proven + 1)
        if not self.is_ollama and not self._streams:
            # Without a load to read, each round takes a whole answer, so there are fewer rounds.
            is_slow = self._load.running is None and proven > 8
            return max(2 * slots - 1 if is_slow else slots, _FIRST_TRIAL_OF_WHOLE_ANSWERS)
        return max(slots, _FIRST_TRIAL)

    def _note_running(self, slots: int) -> None:
        self._proven = max(self._proven, slots)
        self._most_running = max(self._most_running, slots)

    def _settle(self, slots: int, now: float, is_sure: bool) -> None:
        """Records that a request waited while this many ran. `is_sure` blames a lack of slots."""
        if not self._is_settled or slots < self._found:
            self._found = self._proven = slots
            self._retry_s = 0.0
        elif now >= self._retry_at:
            self._retry_s *= 2
        elif not is_sure:
            return
        if is_sure:
            self._most_running = max(self._most_running, slots)
            least_s, most_s = _RETRY_AFTER_FALL_S if slots < self._most_running else _RETRY_S
        else:
            # A limit that comes from prefill or from memory changes with the traffic.
            least_s = 1 + 2 * self.times.request_s
            most_s = 16 + 8 * self.times.request_s
        self._retry_s = min(max(self._retry_s, least_s), most_s)
        self._retry_at = now + self._retry_s
        self._outputs_in_trial = 0

    def _follow_late_streams(self, sent: SentRequest, now: float) -> None:
        """Lowers the limit if streams wait again and again, each too briefly to be overdue."""
        usual_s = self.times.first_token_s + self.times.cost.prompt_s(sent.prompt_tokens)
        self._late_streams = self._late_streams + 1 if now > sent.sent_at + 2 * usual_s else 0
        overlap = max(list(self._overlaps)[-_LATE_STREAMS_TO_LOWER:], default=self._found)
        runs_fewer = overlap < min(self._found, self.in_flight) and self._found < _FEW_SLOTS
        if runs_fewer and self._late_streams > _LATE_STREAMS_TO_LOWER:
            self._fitter = SlotsFitter()  # Its times are from before the change.
            self._settle(overlap, now, is_sure=False)

    def _note_output(self, sent: SentRequest, now: float) -> None:
        """Decides a trial by the times of the outputs, which also show when a limit has fallen."""
        if sent.sent_at > self._queue_seen_at:
            self._answered_with = int(sent.in_flight + 0.25)
        if self._told or self._load.running is not None:
            return
        if sent.streams and self._is_settled:
            self._follow_late_streams(sent, now)
        self._outputs_since_fit += 1
        if not sent.has_slot:
            self._outputs_in_trial += 1
        is_trial = not sent.has_slot and (not self._is_settled or now >= self._retry_at)
        overlap = max(self._overlaps, default=1) if sent.streams else 0
        if self._outputs_since_fit < (self._proven // 8 if is_trial else max(8, self._proven)):
            return
        if not is_trial and overlap >= min(self._proven, self.in_flight + 1):
            return
        self._outputs_since_fit = 0
        fit = self._fitter.fit(self._proven)
        if fit is None:
            return
        # Streams show how many run, unless some are always before their first token.
        slots = overlap
        if not sent.streams or self.times.first_token_s * self.in_flight > self.times.request_s:
            # A stream also waits for others' prefill, which looks like a lack of slots.
            slots = max(fit.best, overlap)
            if is_trial and fit.fewest > self._proven:
                self._proven = fit.fewest
                self._outputs_in_trial = 0
        has_fallen = fit.most is not None and max(fit.most, overlap) < self._proven
        is_decided = fit.most is not None and fit.fewest <= slots
        is_too_long = self._outputs_in_trial > _LONGEST_TRIAL + 4 * self._proven
        if has_fallen or (is_trial and (is_decided or is_too_long)):
            self._proven = max(self._proven, slots)
            # A fit can be misled by noise, so it is trusted only once a later trial agrees.
            is_sure = fit.fewest == fit.most == self._found and not sent.streams
            self._settle(slots, now, is_sure)
