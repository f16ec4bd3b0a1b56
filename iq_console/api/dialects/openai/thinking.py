"""How much a request wants the model to think, in each server's spelling."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from iq_console.api.bodies import Common

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "default", "auto", ""]
BudgetTokens = Annotated[int, Meta(ge=-1)]  # -1 is no limit


class Reasoning(Struct):
    effort: Effort | None = None
    max_tokens: BudgetTokens | None = None
    enabled: bool | None = None


class Thinking(Common, kw_only=True):
    chat_template_kwargs: dict[str, bool | str] = {}
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | bool | Effort = True
    reasoning_budget_tokens: BudgetTokens | None = None
    thinking_budget_tokens: BudgetTokens | None = None
    thinking_token_budget: BudgetTokens | None = None

    @property
    def _options(self) -> Reasoning:
        if isinstance(self.reasoning, bool):
            return Reasoning(enabled=self.reasoning)
        return Reasoning(self.reasoning) if isinstance(self.reasoning, str) else self.reasoning

    @property
    def effort(self) -> str | None:
        """None leaves it to the model."""
        switch = self.chat_template_kwargs.get("enable_thinking", self._options.enabled)
        effort = self.reasoning_effort or self._options.effort
        if switch is False:
            return "none"
        overruled = effort == "none" and "enable_thinking" in self.chat_template_kwargs
        return None if overruled or effort in ("default", "auto", "") else effort

    @property
    def budget_tokens(self) -> int | None:
        """Not every template can turn thinking off, but any thought can be closed at once."""
        given = (
            0 if self.effort == "none" else None,
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            self.thinking_token_budget,
            self._options.max_tokens,
        )
        return min((tokens for tokens in given if tokens is not None and tokens >= 0), default=None)
