"""Finds how many requests an upstream runs at once, without queueing or preempting them.

A server that tells its slots is believed. Any other is put on trial: it is sent more requests than
it has been seen to run, until one of them waits there. The trial is repeated at growing intervals,
since the limit may rise. An upstream is assumed to start requests in the order of arrival.

`_Search` keeps what the trials have shown. A wait is read from the upstream's load by
`_LoadEvidence` if it tells that, and else from the times of its answers by `_TimingEvidence`.
"""

from __future__ import annotations

import math
from collections import deque
from statistics import median_low
from typing import Literal

from msgspec import Struct

from scheduler.core.cost_model import CostModel
from scheduler.core.queueing.policy import FOREVER
from scheduler.core.settings import MAX_UPSTREAM_SLOTS
from scheduler.core.upstream.concurrency_fitting import SlotsFitter
from scheduler.core.upstream.step_times import SentRequest, StepTimes

_FIRST_TRIAL = 5  # This many requests are sent before anything is known.
# A trial is given up after this many outputs, and four more for each slot.
_LONGEST_TRIAL = 12
# The interval between trials doubles from the first of these to the second. A trial takes the
# slot that is kept for a short request, so it is rare unless more requests have run before.
_RETRY_S = (32.0, 256.0)
_RETRY_AFTER_FALL_S = (4.0, 64.0)
_OVERLAP_S = 0.04  # Streams count as running at once when they have overlapped for this long.
# A limit falls once this many polls in a row have shown a queue, or more streams have started late.
_POLLS_TO_LOWER = 6
_LATE_STREAMS_TO_LOWER = 4
_FEW_SLOTS = 10  # Below this, the streams that overlap are an exact count of the slots.
# After a preemption, the KV cache is kept below this share for this long.
_SAFE_KV_SHARE = 0.9
_MEMORY_LIMIT_S = 60.0
_BRIEF_EMBEDDING_S = 1.0
_IDLE_S = 1.0  # A burst is over once nothing has been in flight for this long.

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
    """Follows the limit of one model of one upstream."""

    def __init__(self, prior: CostModel, is_ollama: bool = False) -> None:
        self.times = StepTimes(prior)
        self.is_ollama = is_ollama
        self._told = 0
        self._streams = True  # Whether the latest request streams.
        self._embeds = False  # Whether the latest answer had no tokens.
        self.restart()

    def restart(self) -> None:
        """Forgets the limit, since an upstream that was down may be back with other settings."""
        self.times.is_warm = False
        self._search = _Search(self.times)
        self._load = _LoadEvidence(self.times, self._search)
        self._timing = _TimingEvidence(self.times, self._search)

    @property
    def in_flight(self) -> int:
        """The slots that the sent requests take."""
        return self.times.in_flight

    @property
    def is_loaded(self) -> bool:
        """Whether the model is in the upstream's memory, or is being loaded into it."""
        return self._load.last.is_loaded or self.times.is_warm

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
        others = self.in_flight + self._load.outside
        has_slot = not others or others + answers <= max(self._search.proven, self._told)
        self._timing.note_sent(self.times.add(id, now, prompt_tokens, streams, answers, has_slot))
        self._streams = streams

    def note_tokens(self, id: int, now: float, generated: int) -> None:
        """Records how many tokens a request has streamed so far."""
        started = self.times.note_tokens(id, now, generated)
        self._timing.count_streams(now, started is not None, self.is_ollama)
        if started:
            self._note_first_output(started, now)

    def note_ended(self, id: int, now: float, output_tokens: int | None) -> None:
        """Records a request's end. `output_tokens` is None if it failed or was cancelled."""
        self._embeds = output_tokens == 0
        if sent := self.times.end(id, now, output_tokens, max(self._search.proven, self._told)):
            self._note_first_output(sent, now)

    def _note_first_output(self, sent: SentRequest, now: float) -> None:
        if self._load.is_told:
            self._load.note_first_output(sent)
        elif not self._told:
            self._timing.note_first_output(sent, now)

    def note_refused(self, id: int, now: float) -> None:
        """Records that the upstream refused a request as one too many, with a 429 or a 503."""
        self.note_ended(id, now, None)
        self._search.settle(max(1, self.in_flight + self._load.outside), now, is_sure=False)

    def note_load(self, load: UpstreamLoad, now: float) -> None:
        """Records what the upstream has just told of its load."""
        # Ollama lists a model as it starts to load it, and under only one of the model's names.
        was_unloaded = self._load.last.is_loaded and not load.is_loaded
        if was_unloaded or not self.in_flight:
            self.times.is_warm = load.is_loaded
        if was_unloaded:
            # This is the only sign of a restart that was too quick for any call to fail.
            self._timing = _TimingEvidence(self.times, self._search)
            self._search.retry_now(now)
        self._load.note_load(load, self._told, now)

    def limit(self, now: float) -> Limit:
        """Returns the limit for our own requests. It may change with any call, and with time."""
        search = self._search
        outside = self._load.outside
        overdue = 0 if self._load.is_told else self.times.overdue(now)
        if overdue:
            search.settle(max(1, self.in_flight - overdue), now, is_sure=True)
        if self._load.is_told and not self.in_flight and now > self.times.ended_at + _IDLE_S:
            search.keep_only_what_was_seen()
        if not search.is_settled:
            limit = Limit(self._told or self._next_trial(), "probing")
        elif now >= search.retry_at and self.in_flight + outside >= search.found:
            limit = Limit(search.found + 1 + search.found // 16, "probing")
        elif self._embeds and self.times.request_s < _BRIEF_EMBEDDING_S:
            # The upstream would idle between two such requests, so one is sent ahead.
            limit = Limit(search.found + 1, "measured")
        else:
            limit = Limit(search.found, "measured")
        if 0 < self._told <= limit.slots:
            limit = Limit(self._told, "told")
        fitting = self._load.requests_that_fit(now)
        if fitting < limit.slots:
            limit = Limit(fitting, "memory")
        slots = min(max(1, limit.slots - outside), MAX_UPSTREAM_SLOTS)
        return Limit(slots, "shared" if outside and limit.source != "probing" else limit.source)

    def _next_trial(self) -> int:
        """Returns how many requests to send, while no limit is known."""
        proven = self._search.proven
        # Limits are mostly powers of two, so one more than that leaves only one request waiting.
        slots = (1 << (proven - 1).bit_length()) + 1
        if self._search.found:
            # A limit that has just been passed is probably near, so the steps start small.
            return min(slots, 2 * proven - self._search.found)
        if self.is_ollama and self._streams and proven < 8:
            # Ollama has few slots, and a stream soon shows that it has one.
            return max(2, proven + 1)
        if not (self.is_ollama or self._streams or self._load.is_told):
            # Each trial then takes a whole answer, so the first is twice as large.
            return max(slots, 2 * _FIRST_TRIAL - 1)
        return max(slots, _FIRST_TRIAL)


class _Search:
    """What the trials have shown, and when the next is due. Its counts include other callers'."""

    def __init__(self, times: StepTimes) -> None:
        self.found = 0  # The last limit that was found. It holds until more than that is proven.
        self.proven = 0  # The most requests that the upstream has taken without a wait since then.
        self.retry_at = 0.0
        self.outputs_in_trial = 0  # Of requests that were sent beyond `proven`.
        self._times = times
        self._retry_s = 0.0
        self._most_running = 0  # The most that the upstream has ever been seen to run.

    @property
    def is_settled(self) -> bool:
        return self.found >= max(1, self.proven)

    def retry_now(self, now: float) -> None:
        self.retry_at = now
        self._retry_s = 0.0

    def keep_only_what_was_seen(self) -> None:
        """Forgets what short requests have proven in transit, which long ones would not repeat."""
        self.proven = min(self.proven, max(self.found, self._most_running))

    def note_running(self, slots: int) -> None:
        self.proven = max(self.proven, slots)
        self._most_running = max(self._most_running, slots)

    def settle(self, slots: int, now: float, is_sure: bool) -> None:
        """Records that a request waited while this many ran. `is_sure` blames a lack of slots."""
        if not self.is_settled or slots < self.found:
            self.found = self.proven = slots
            self._retry_s = 0.0
        elif now >= self.retry_at:
            self._retry_s *= 2
        elif not is_sure:
            return
        if is_sure:
            self._most_running = max(self._most_running, slots)
            least_s, most_s = _RETRY_AFTER_FALL_S if slots < self._most_running else _RETRY_S
        else:
            # A limit that comes from prefill or from memory changes with the traffic.
            least_s = 1 + 2 * self._times.request_s
            most_s = 16 + 8 * self._times.request_s
        self._retry_s = min(max(self._retry_s, least_s), most_s)
        self.retry_at = now + self._retry_s
        self.outputs_in_trial = 0


class _LoadEvidence:
    """Reads an upstream's other callers, its queue and its lack of memory from its polled load."""

    def __init__(self, times: StepTimes, search: _Search) -> None:
        self.last = UpstreamLoad()
        self.outside = 0  # The requests of other callers.
        self._times = times
        self._search = search
        self._outside_at_last_poll = 0
        self._answered_with = 0  # How many were in flight for an output since the last poll.
        self._running_with_queue: deque[int] = deque(maxlen=_POLLS_TO_LOWER)
        self._queue_seen_at = self._polled_at = self._preempted_at = -math.inf
        self._kv_each = 0.0  # The share of the KV cache that a request takes.

    @property
    def is_told(self) -> bool:
        return self.last.running is not None

    def requests_that_fit(self, now: float) -> int:
        """Returns how many requests the KV cache holds, if the upstream has lately preempted."""
        is_short = now < self._preempted_at + _MEMORY_LIMIT_S
        return int(_SAFE_KV_SHARE / max(self._kv_each, 1e-6)) if is_short else FOREVER

    def note_first_output(self, sent: SentRequest) -> None:
        if sent.sent_at > self._queue_seen_at:
            self._answered_with = int(sent.in_flight + 0.25)

    def note_load(self, load: UpstreamLoad, slots: int, now: float) -> None:
        """Takes in one poll. `slots` is the number that the upstream tells, or 0."""
        last = self.last
        self.last = load
        if load.running is None:
            self.outside = self._outside_at_last_poll = 0
            return
        self._count_outside(load.running, load.waiting, slots, now)
        self._search.note_running(load.running)
        if load.waiting == 0 == last.waiting:
            # Short requests spend much of their time outside the engine, without waiting. A queue
            # can have come and gone between two polls, so only those still in flight count.
            unqueued = min(self._answered_with, self._times.in_flight) + self.outside
            self._search.proven = max(self._search.proven, unqueued)
        self._answered_with = 0
        if load.waiting and load.running:
            self._follow_queue(load.running, load.kv_used, now)
        else:
            self._running_with_queue.clear()

        if last.running is not None and load.preemptions > last.preemptions:
            self._preempted_at = now
        # Requests grow as they run, so their largest size counts for about as long as they take.
        self._kv_each *= 0.5 ** ((now - self._polled_at) / (1 + 2 * self._times.request_s))
        self._kv_each = max(self._kv_each, load.kv_used / max(1, load.running))
        self._polled_at = now

    def _count_outside(self, running: int, waiting: int | None, slots: int, now: float) -> None:
        in_flight = self._times.in_flight
        outside = max(0, running + (waiting or 0) - in_flight)
        if waiting is None and running >= slots:
            # llama-server does not tell its queue, in which any of our silent requests may be.
            if overdue := self._times.overdue(now, is_full=True):
                self.outside = max(self.outside, running + overdue - in_flight)
            outside = max(outside, self.outside)
        # Requests start and end while a poll is under way, so a change must show in two polls.
        self.outside = median_low((self.outside, self._outside_at_last_poll, outside))
        self._outside_at_last_poll = outside

    def _follow_queue(self, running: int, kv_used: float, now: float) -> None:
        """Decides a trial by the upstream's own queue, which also shows when a limit has fallen."""
        # A queue also forms while prompts are prefilled, but then the running requests change.
        polls = self._running_with_queue
        polls.append(running)
        self._queue_seen_at = now
        most = max(polls)
        if (polls.count(most) > 1 and most >= self._search.proven) or len(polls) == _POLLS_TO_LOWER:
            self._search.settle(most, now, is_sure=polls.count(most) > 3 and kv_used < 0.5)


class _TimingEvidence:
    """Reads an upstream's slots from how many streams overlap, and from when answers come."""

    def __init__(self, times: StepTimes, search: _Search) -> None:
        self._times = times
        self._search = search
        self._fitter = SlotsFitter()
        self._overlaps: deque[int] = deque(maxlen=16)  # The streams at each of the latest starts.
        self._count_streams_at = math.inf
        self._late_streams = 0  # This counts those in a row whose first token was late.
        self._outputs_since_fit = 0

    def note_sent(self, sent: SentRequest) -> None:
        self._fitter.add(sent, self._times.in_flight)

    def count_streams(self, now: float, has_new_stream: bool, is_ollama: bool) -> None:
        """Counts the streams that run at once, at or soon after the first token of each."""
        streaming = self._times.streaming
        if has_new_stream:
            # A stream's first token can overtake the end of the one whose slot it has taken, and
            # one request too many matters among few.
            may_overtake = (is_ollama or self._search.found) and streaming < _FEW_SLOTS
            self._count_streams_at = now + _OVERLAP_S if may_overtake else now
        if now >= self._count_streams_at:
            self._count_streams_at = math.inf
            self._search.note_running(streaming)
            self._overlaps.append(streaming)

    def note_first_output(self, sent: SentRequest, now: float) -> None:
        """Takes in a first token or a whole answer, and now and then fits the slots again."""
        search = self._search
        if sent.streams and search.is_settled:
            self._follow_late_streams(sent, now)
        self._outputs_since_fit += 1
        if not sent.has_slot:
            search.outputs_in_trial += 1
        is_trial = not sent.has_slot and (not search.is_settled or now >= search.retry_at)
        overlap = max(self._overlaps, default=1) if sent.streams else 0
        if is_trial:
            is_due = self._outputs_since_fit >= search.proven // 8
        else:
            may_have_fallen = overlap < min(search.proven, self._times.in_flight + 1)
            is_due = may_have_fallen and self._outputs_since_fit >= max(8, search.proven)
        if is_due:
            self._outputs_since_fit = 0
            self._fit(overlap, is_trial, now)

    def _follow_late_streams(self, sent: SentRequest, now: float) -> None:
        """Lowers the limit if streams wait again and again, each too briefly to be overdue."""
        times = self._times
        found = self._search.found
        usual_s = times.first_token_s + times.cost.prompt_s(sent.prompt_tokens)
        self._late_streams = self._late_streams + 1 if now > sent.sent_at + 2 * usual_s else 0
        overlap = max(list(self._overlaps)[-_LATE_STREAMS_TO_LOWER:], default=found)
        runs_fewer = overlap < min(found, times.in_flight) and found < _FEW_SLOTS
        if runs_fewer and self._late_streams > _LATE_STREAMS_TO_LOWER:
            self._fitter = SlotsFitter()  # Its times are from before the change.
            self._search.settle(overlap, now, is_sure=False)

    def _fit(self, overlap: int, is_trial: bool, now: float) -> None:
        """Decides a trial, or lowers the limit. `overlap` is 0 if answers are not streamed."""
        times = self._times
        search = self._search
        fit = self._fitter.fit(search.proven)
        if fit is None:
            return
        # Streams show how many run, unless some are always before their first token.
        slots = overlap
        if not overlap or times.first_token_s * times.in_flight > times.request_s:
            # A stream also waits for others' prefill, which looks like a lack of slots.
            slots = max(fit.best, overlap)
            if is_trial and fit.fewest > search.proven:
                search.proven = fit.fewest
                search.outputs_in_trial = 0
        has_fallen = fit.most is not None and max(fit.most, overlap) < search.proven
        is_decided = fit.most is not None and fit.fewest <= slots
        is_too_long = search.outputs_in_trial > _LONGEST_TRIAL + 4 * search.proven
        if has_fallen or (is_trial and (is_decided or is_too_long)):
            search.proven = max(search.proven, slots)
            # A fit can be misled by noise, so it is trusted only once a later trial agrees.
            is_sure = fit.fewest == fit.most == search.found and not overlap
            search.settle(slots, now, is_sure)
