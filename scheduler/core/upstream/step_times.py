"""Times the requests at an upstream, and fits a cost model to the steps that they must have taken.

The steps cannot be seen, but each gives every stream one token. So the streams' tokens count them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from msgspec.structs import replace

from scheduler.core.cost_model import BATCH_SIZES, CostModel, MeasuredSteps, StepWork
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.core.upstream.concurrency_fitting import TimedRequest

# A stream with no token is overdue once the others have had this many tokens each, and one more
# for each chunk of its prompt,
_OVERDUE_STEPS = 8
_PREFILL_CHUNK_TOKENS = 128
# and it has taken this much longer than a first token can be expected to.
_OVERDUE_S = 0.3
_DECODE_SAMPLE_S = 0.25
# Each further request in a batch is taken to add at most this share of a step of one. Otherwise a
# batch size that was timed in a slow moment would never be chosen, and so never be timed again.
_MOST_ROW_SHARE = 0.8


@dataclass(slots=True, eq=False, kw_only=True)
class SentRequest(TimedRequest):
    """A request that has been sent, with what is needed to time it."""

    streams: bool
    has_slot: bool  # The upstream was known to have a slot for it.
    slot_seconds: float  # `StepTimes._slot_seconds` when it was sent.
    # The time and the step count at which it was sent, or another request last started or ended.
    still_since: tuple[float, float]
    generated: int = 0


class StepTimes:
    """Follows one model's requests at one upstream. Each count of requests is in slots."""

    def __init__(self, prior: CostModel) -> None:
        self.in_flight = 0
        self.streaming = 0
        self.is_warm = False  # The model is known to be ready to run requests.
        self.load_s = 0.0  # How long the model last took to load.
        self.first_token_s = 0.0  # The longest recent time to a first token, without a wait.
        self.request_s = 0.0  # A moving mean of the time from sending a request to its end.
        self.ended_at = -math.inf  # When a request last ended.
        self._fitter = CostFitter(prior)
        self._sent: dict[int, SentRequest] = {}  # These are in the order of sending.
        self._silent: dict[int, SentRequest] = {}  # Those of them that have had no output.
        self._steps = 0.0
        self._slot_seconds = 0.0  # The integral of `in_flight` over time, until `_changed_at`.
        self._changed_at = 0.0
        self._sampled = (0.0, 0.0)  # The time and the step count of the last sample of decoding.
        self._output_at = -math.inf  # When a request last had its first output.

    @property
    def cost(self) -> CostModel:
        """The cost model at the upstream's current speed."""
        cost = self._fitter.model
        most_s = (cost.decode_s[0] * (1 + _MOST_ROW_SHARE * (rows - 1)) for rows in BATCH_SIZES)
        return replace(cost, decode_s=tuple(map(min, cost.decode_s, most_s)))

    def close_period(self) -> tuple[MeasuredSteps, ...]:
        """Returns the steps timed since the last call, and refits the cost model if that is due."""
        return self._fitter.close_period()

    def add(
        self, id: int, now: float, prompt_tokens: int, streams: bool, answers: int, has_slot: bool
    ) -> SentRequest:
        """Starts to follow a request as it is sent."""
        self._before_change(now)
        self.in_flight += answers
        self._sent[id] = self._silent[id] = SentRequest(
            sent_at=now,
            prompt_tokens=prompt_tokens,
            answers=answers,
            is_cold=not self.is_warm,
            streams=streams,
            has_slot=has_slot,
            slot_seconds=self._slot_seconds,
            still_since=(now, self._steps),
        )
        return self._sent[id]

    def note_tokens(self, id: int, now: float, generated: int) -> SentRequest | None:
        """Records a stream's tokens so far, and returns the request if they are its first."""
        sent = self._sent[id]
        earlier = sent.generated
        if generated <= earlier or not sent.streams:
            return None
        sent.generated = generated
        if earlier:
            self._steps += (generated - earlier) / self.streaming
            if now >= self._sampled[0] + _DECODE_SAMPLE_S and self._steps >= self._sampled[1] + 2:
                self._sample_decode(now)
            return None
        self._before_change(now)
        self.streaming += sent.answers
        self._note_output(self._silent.pop(id), now, self.streaming)
        return sent

    def end(self, id: int, now: float, output_tokens: int | None, slots: int) -> SentRequest | None:
        """Records a request's end, and returns the request if that was its first output.

        `slots` is the most requests that the upstream is known to run at once.
        """
        self._before_change(now)
        sent = self._sent.pop(id)
        sent.ended_at = now
        is_silent = self._silent.pop(id, None) is not None
        if not is_silent:
            self.streaming -= sent.answers
        if output_tokens is not None:
            seconds = now - sent.sent_at
            self.request_s = (seconds + 3 * (self.request_s or seconds)) / 4
            if is_silent:
                sent.streams = False  # A proxy may have buffered the stream.
                sent.steps = output_tokens / sent.answers
                self._note_output(sent, now, slots)
        self.in_flight -= sent.answers
        self.ended_at = now
        self._reset_waits(now)
        return sent if is_silent and output_tokens is not None else None

    def overdue(self, now: float, is_full: bool = False) -> int:
        """Returns how many requests evidently wait for a slot, since others stream meanwhile.

        If the upstream says that it `is_full`, slow first tokens in the past are no excuse.
        """
        allowed_s = _OVERDUE_S if is_full else _OVERDUE_S + 1.5 * self.first_token_s
        overdue = 0
        prompt_tokens = 0
        for sent in self._silent.values():
            prompt_tokens += sent.prompt_tokens
            since, steps = sent.still_since
            if overdue or (
                sent.streams
                and self._steps - steps > _OVERDUE_STEPS + prompt_tokens / _PREFILL_CHUNK_TOKENS
                and now - since > allowed_s
                and now - since > 2 * self.cost.prompt_s(prompt_tokens)
            ):
                overdue += sent.answers
        return overdue

    def _note_output(self, sent: SentRequest, now: float, slots: int) -> None:
        """Times a request's first token, or its whole answer if it has `steps`."""
        seconds = max(now - sent.sent_at, 1e-6)
        sent.output_at = now
        sent.in_flight = (self._slot_seconds - sent.slot_seconds) / seconds
        prompt = max(1, sent.prompt_tokens)
        may_have_waited = self.ended_at > sent.sent_at
        if not self.is_warm:
            self.load_s = max(0.0, seconds - sent.steps * self.cost.batch_s(1))
        elif not sent.is_cold and (sent.has_slot or not may_have_waited):
            if sent.steps:
                # The others in its batch are taken to be like it, so it has its share of the time.
                batch = max(1, round(min(sent.in_flight, slots)))
                context = batch * (prompt + round(sent.steps / 2))
                work = StepWork(batch, context, prefill=round(batch * prompt / sent.steps))
                self._observe(work, sent.steps / batch, seconds / batch)
            else:
                if seconds < self.first_token_s or not may_have_waited:
                    self.first_token_s = max(seconds, 0.8 * self.first_token_s)
                # Prompts that arrive together are prefilled one after another.
                work = StepWork(prefill=prompt, pairs=prompt * prompt // 2)
                self._observe(work, 1, min(seconds, now - self._output_at))
        self.is_warm = True
        self._output_at = now
        self._reset_waits(now)

    def _reset_waits(self, now: float) -> None:
        for sent in self._silent.values():
            sent.still_since = (now, self._steps)

    def _before_change(self, now: float) -> None:
        self._sample_decode(now)
        self._slot_seconds += self.in_flight * (now - self._changed_at)
        self._changed_at = now

    def _sample_decode(self, now: float) -> None:
        """Times the steps since the last sample, unless a prefill may have slowed them."""
        since, steps = self._sampled
        self._sampled = (now, self._steps)
        # Tokens arrive unevenly, so a part of a step tells nothing of its time.
        if self._steps - steps < 1:
            return
        overdue = self.overdue(now)
        if sum(sent.answers for sent in self._silent.values() if sent.streams) <= overdue:
            context = sum(sent.prompt_tokens + sent.generated for sent in self._sent.values())
            work = StepWork(self.in_flight - overdue, context)
            self._observe(work, self._steps - steps, now - since)

    def _observe(self, work: StepWork, steps: float, seconds: float) -> None:
        if steps > 0 and seconds > 0:
            whole = max(1, round(steps))
            self._fitter.observe(work, seconds * whole / steps, whole)
