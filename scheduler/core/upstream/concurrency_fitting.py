"""Infers an upstream's slots from when its answers come, for answers that hide their start."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple


class FirstOutput(NamedTuple):
    """The time until a request's first token, or until its whole answer if it does not stream."""

    sent_at: float
    output_at: float
    ahead: int  # The slots that earlier requests took when it was sent.
    freed_at: list[float]  # The times at which those were freed, until its output.
    prompt_tokens: int
    steps: float  # The decode steps that the output took.
    batch: float  # The mean number of requests at the upstream meanwhile.
    is_cold: bool


class SlotsFitter:
    """Keeps the latest outputs."""

    def __init__(self) -> None:
        self._outputs: deque[FirstOutput] = deque(maxlen=48)

    def add(self, output: FirstOutput) -> None:
        self._outputs.append(output)
