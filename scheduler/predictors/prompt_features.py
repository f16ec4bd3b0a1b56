"""Summarizes a request for the length predictor, and extracts simple numeric features from it.

A saved regression head has a weight for each text feature, so changing those needs a new format.
"""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

# A summary keeps this much of each end of a long text, which is more than DistilBERT reads.
_KEPT_CHARS = 1200
# Prompts are taken to come from one template if this much of their user text agrees.
_TEMPLATE_CHARS = 40


@dataclass(frozen=True, slots=True)
class PromptSummary:
    """The parts of a request that the length predictor reads, small enough to send to it."""

    text: str  # The last user message, cut down to its two ends.
    chars: int  # The length of that message before it was cut.
    prompt_tokens: int = 0
    tenant: str = "local"
    turn: int = 1  # The number of user messages in the chat.
    system: str = ""  # The start of the system prompt.
    last_answer_chars: int = 0  # The length of the assistant's previous message.
    max_tokens: int | None = None
    structured: bool = False  # A schema or a forced tool call shapes the answer.

    @classmethod
    def from_messages(cls, messages: Sequence[Mapping[str, Any]], **known: Any) -> PromptSummary:
        """Returns the parts of a chat's messages that the output length predictor reads.

        Keyword arguments set the summary's other fields, such as `max_tokens`.
        """

        def texts_of(*roles: str) -> list[str]:
            return [str(m.get("content") or "") for m in messages if m.get("role") in roles]

        turns = texts_of("user") or texts_of("tool", "system") or [""]
        system_prompts = texts_of("system")
        answers = texts_of("assistant")
        text = turns[-1]
        if len(text) > 2 * _KEPT_CHARS:
            text = f"{text[:_KEPT_CHARS]} {text[-_KEPT_CHARS:]}"
        return cls(
            text,
            len(turns[-1]),
            turn=len(turns),
            system=system_prompts[0][:_KEPT_CHARS] if system_prompts else "",
            last_answer_chars=len(answers[-1]) if answers else 0,
            **known,
        )

    def with_request(self, prompt_tokens: int, tenant: str) -> PromptSummary:
        """Returns a copy with the prompt's token count and its tenant, which are known later."""
        return replace(self, prompt_tokens=prompt_tokens, tenant=tenant)

    @property
    def template(self) -> int:
        """A hash of the prompt's opening, which recognizes a client's recurring stock prompts."""
        return zlib.crc32(f"{self.system[:200]}|{self.text[:_TEMPLATE_CHARS]}".encode())


_NUMBER_WORDS = {
    "a single": 1,
    "one": 1,
    "two": 2,
    "three": 3,
    "four": 4,
    "five": 5,
    "six": 6,
    "seven": 7,
    "eight": 8,
    "nine": 9,
    "ten": 10,
    "twelve": 12,
    "twenty": 20,
}
_NUMBER = rf"(\d{{1,5}}|{'|'.join(_NUMBER_WORDS)})"
_TOKENS_PER_UNIT = {
    "word": 1.35,
    "character": 0.25,
    "sentence": 25,
    "line": 12,
    "bullet": 25,
    "paragraph": 100,
    "stanza": 40,
    "page": 500,
}
# Matches a requested length, such as "300 words" or "two short paragraphs".
_REQUESTED_LENGTH = re.compile(
    rf"\b{_NUMBER}\+?[ -](?:short |or more |or less )?({'|'.join(_TOKENS_PER_UNIT)})"
)
# Matches a requested number of items, such as "list five".
_REQUESTED_ITEMS = re.compile(
    rf"\b(?:list(?: of)?|give(?: me)?|name|top|suggest|generate) {_NUMBER}\b"
)
_ASKS_FOR_BREVITY = r"\b(?:brief|briefly|short|concise|concisely|succinct|tl;?dr|quick)\b"
# Each pattern gives one feature, which is 1 if the text matches it.
_KEYWORD_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"\byes or no\b|\btrue or false\b|\byes/no\b",
        _ASKS_FOR_BREVITY,
        r"\b(?:only|just) (?:the|with|output|answer|give|return)\b|no explanation|nothing else",
        r"\b(?:in detail|detailed|comprehensive|thorough|in.depth|elaborate|complete|full)\b",
        r"step.by.step|\bsteps\b|\bguide\b|\btutorial\b",
        r"\b(?:essay|article|blog|story|report|chapter|screenplay|speech|proposal)\b",
        r"\b(?:plan|itinerary|syllabus|curriculum|schedule|outline|strategy|recipe)\b",
        r"\b(?:implement|code|script|program|function|class|app|python|javascript|sql)\b",
        r"\b(?:tweet|slogan|headline|title|caption|haiku|joke|limerick|tagline|riddle)\b",
        r"\b(?:classify|categori[sz]e|sentiment|label|extract|decide|identify|choose)\b",
        r"\b(?:rewrite|rephrase|paraphrase|translate|correct|proofread|convert|reword)\b",
        r"\b(?:summari[sz]e|summary)\b",
        r"\b(?:e-?mail|letter|poem|song|review)\b",
        r"\b(?:explain|describe|compare|difference|differences|discuss|why)\b",
        r"\bhow (?:do|can|to|would|should|does|did)\b",
        r"\b(?:list|ideas|tips|ways|suggest|recommend|what are some)\b",
        r"^\W*(?:who|when|where|which|how (?:many|much|old|long|far|tall))\b",
        r"^\W*(?:is|are|does|do|did|was|has)\b",
        r"^\W*(?:hi|hello|hey|thanks|thank you|good (?:morning|evening))\b",
        r"```",
        r"\?\s*$",
    )
]
# The log of about 300 tokens. Subtracting it centers the feature for a requested length on zero.
_TYPICAL_LOG_TOKENS = 5.7


def _parse_number(word: str) -> int:
    return max(1, _NUMBER_WORDS.get(word) or int(word))


def text_features(prompt: PromptSummary) -> list[float]:
    """Returns the rule-based features of a prompt's text that hint at its answer's length.

    They are its size, any length or number of items that it asks for, and its keywords. Each is
    scaled to lie near zero.
    """
    text = prompt.text.lower()
    requested_tokens = [
        _parse_number(number) * _TOKENS_PER_UNIT[unit]
        for number, unit in _REQUESTED_LENGTH.findall(text)
    ]
    requested_items = [_parse_number(number) for number in _REQUESTED_ITEMS.findall(text)]
    log_chars = math.log1p(prompt.chars) - 5
    log_requested_tokens = 0.0
    if requested_tokens:
        log_requested_tokens = math.log(min(4000, 2 + max(requested_tokens))) - _TYPICAL_LOG_TOKENS
    return [
        log_chars / 2,
        log_chars * log_chars / 8,
        math.log1p(text.count("\n")) / 2,
        math.log1p(text.count("?")),
        1.0 if requested_tokens else 0.0,
        log_requested_tokens,
        math.log(min(50, max(requested_items)) / 4) if requested_items else 0.0,
        *(1.0 if pattern.search(text) else 0.0 for pattern in _KEYWORD_PATTERNS),
    ]


def request_features(prompt: PromptSummary) -> list[float]:
    """Returns the request's features that predict its answer's length.

    Examples are `max_tokens`, chat depth, and whether the system prompt asks for brevity.

    No public data set has these features, so their weights are learned while serving.
    """
    system = prompt.system.lower()
    return [
        math.log(prompt.turn),
        1.0 if prompt.structured else 0.0,
        0.0 if prompt.max_tokens is None else 1.0,
        math.log(min(prompt.max_tokens or 512, 4096) / 512) / 2,
        math.log(prompt.last_answer_chars / 1000) / 2 if prompt.last_answer_chars else 0.0,
        1.0 if system else 0.0,
        1.0 if re.search(_ASKS_FOR_BREVITY, system) else 0.0,
    ]
