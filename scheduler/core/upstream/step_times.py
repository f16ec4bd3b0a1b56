"""Fits a cost model to the times of an upstream's tokens, since its steps cannot be seen."""

from __future__ import annotations

from scheduler.core.cost_model import CostModel, MeasuredSteps, StepWork
from scheduler.core.estimate.cost_fitting import CostFitter


class StepTimes:
    """Turns measured parts of requests into the steps that they must have taken."""

    def __init__(self, prior: CostModel) -> None:
        self._fitter = CostFitter(prior)

    @property
    def cost(self) -> CostModel:
        """The cost model at the upstream's current speed."""
        return self._fitter.model

    def close_period(self) -> tuple[MeasuredSteps, ...]:
        """Returns the steps timed since the last call, and refits the cost model if that is due."""
        return self._fitter.close_period()

    def add_prefill(self, prompt_tokens: int, seconds: float) -> None:
        """Records the time that a prompt took, without any wait."""
        if seconds > 0:
            tokens = max(1, prompt_tokens)
            self._fitter.observe(StepWork(prefill=tokens, pairs=tokens * tokens // 2), seconds)

    def add_decode(
        self, batch: int, context: int, steps: float, seconds: float, prompt_tokens: int = 0
    ) -> None:
        """Records the time of some steps, which may also have prefilled `prompt_tokens` in all."""
        if steps > 0 and seconds > 0:
            whole = max(1, round(steps))
            work = StepWork(batch, context, prefill=round(prompt_tokens / steps))
            self._fitter.observe(work, seconds * whole / steps, whole)

    def add_whole_answer(
        self, batch: int, prompt_tokens: int, steps: float, seconds: float
    ) -> None:
        """Records the time of a request that did not stream, and ran in a batch of this size.

        The others in the batch are taken to be like it, and it accounts for its share of the steps.
        """
        context = batch * (prompt_tokens + round(steps / 2))
        self.add_decode(batch, context, steps / batch, seconds / batch, prompt_tokens)
