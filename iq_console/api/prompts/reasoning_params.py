"""How much a request wants the model to think, in each server's spelling."""

from __future__ import annotations

from typing import Any

from iq_console.api.prompts.sampling_params import SamplingFields
from scheduler.models.chat.family_spec import REASONING_EFFORTS

_OFF = ("none", "off", "disable", "disabled", "false")


def reasoning_text(given: Any) -> str:
    """The text of a past thought, which a client may keep as a string or as a list of parts."""
    if isinstance(given, list):
        return "".join(map(reasoning_text, given))
    if isinstance(given, dict):
        return reasoning_text(given.get("text") or given.get("thinking"))
    return given if isinstance(given, str) else ""


class ReasoningFields(SamplingFields, kw_only=True):
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Any = None
    reasoning: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._options.get("exclude") is True:
            self.include_reasoning = False

    @property
    def _options(self) -> dict[str, Any]:
        return self.reasoning if isinstance(self.reasoning, dict) else {"effort": self.reasoning}

    @property
    def effort(self) -> str | None:
        """None leaves it to the model, as does any word that names no level."""
        switch = self.chat_template_kwargs.get("enable_thinking", self._options.get("enabled"))
        word = str(self.reasoning_effort or self._options.get("effort", "")).lower()
        asked = self.reasoning_effort or self._options.get("effort") is not None
        if switch is False or (asked and word in _OFF and not switch):
            return "none"
        return word if word in REASONING_EFFORTS else None

    @property
    def budget_tokens(self) -> int | None:
        """Not every template can turn thinking off, but any thought can be closed at once."""
        return 0 if self.effort == "none" else None

    @property
    def thinking_budgets(self) -> dict[str, int]:
        tokens = self._options.get("max_tokens")
        own = {"reasoning.max_tokens": tokens} if type(tokens) is int and tokens >= 0 else {}
        return super().thinking_budgets | own
