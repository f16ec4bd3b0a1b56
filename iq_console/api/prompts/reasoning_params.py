"""Reads the request fields that set a model's reasoning effort, in OpenAI's and others' forms."""

from __future__ import annotations

from typing import Any

from iq_console.api.prompts.sampling_params import SamplingFields
from scheduler.models.chat.family_spec import REASONING_EFFORTS

_EFFORTS_MEANING_OFF = ("none", "off", "disable", "disabled", "false")


class ReasoningFields(SamplingFields, kw_only=True):
    """The sampling fields, and the reasoning fields of the OpenAI-compatible endpoints."""

    chat_template_kwargs: dict[str, Any] = {}  # vLLM's clients put `enable_thinking` here.
    reasoning_effort: Any = None
    reasoning: Any = None  # This is an effort, or an object as in OpenRouter's and Responses' APIs.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._reasoning_options.get("exclude") is True:
            self.include_reasoning = False

    @property
    def _reasoning_options(self) -> dict[str, Any]:
        return self.reasoning if isinstance(self.reasoning, dict) else {"effort": self.reasoning}

    @property
    def effort(self) -> str | None:
        """The requested reasoning effort, or None if the request names no level that is known."""
        options = self._reasoning_options
        enabled = self.chat_template_kwargs.get("enable_thinking", options.get("enabled"))
        given = self.reasoning_effort or options.get("effort")
        effort = "" if given is None else str(given).lower()
        if enabled is False or (effort in _EFFORTS_MEANING_OFF and not enabled):
            return "none"
        return effort if effort in REASONING_EFFORTS else None

    @property
    def budget_for_effort(self) -> int | None:
        """The limit on reasoning tokens: 0 if the requested effort is "none", otherwise no limit.

        No limit is given as None. The 0 is needed because not every chat template can turn
        reasoning off.
        """
        return 0 if self.effort == "none" else None

    @property
    def reasoning_budgets(self) -> dict[str, int]:
        budgets = super().reasoning_budgets
        tokens = self._reasoning_options.get("max_tokens")
        if type(tokens) is int and tokens >= 0:  # `isinstance` would accept a bool.
            budgets["reasoning.max_tokens"] = tokens
        return budgets


def reasoning_text(reasoning: Any) -> str:
    """Returns the text of an earlier answer's reasoning, sent as a string or as a list of parts."""
    if isinstance(reasoning, list):
        return "".join(map(reasoning_text, reasoning))
    if isinstance(reasoning, dict):
        return reasoning_text(reasoning.get("text") or reasoning.get("thinking"))
    return reasoning if isinstance(reasoning, str) else ""
