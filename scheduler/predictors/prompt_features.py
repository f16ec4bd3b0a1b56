"""What the predictor reads of a request, and the plain cues in it."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

_KEPT_CHARS = 1200  # of each end: more than DistilBERT reads
_TEMPLATE_CHARS = 40


@dataclass(frozen=True, slots=True)
class PromptSummary:
    """`text` is the last user turn, cut down to its two ends."""

    text: str
    chars: int
    prompt_tokens: int = 0
    tenant: str = "local"
    turn: int = 1
    system: str = ""
    last_answer_chars: int = 0
    max_tokens: int | None = None
    structured: bool = False  # a schema or a forced tool call shapes the answer

    @classmethod
    def from_messages(cls, messages: Sequence[Mapping[str, Any]], **known: Any) -> PromptSummary:
        def texts(*roles: str) -> list[str]:
            return [str(m.get("content") or "") for m in messages if m.get("role") in roles]

        turns = texts("user") or texts("tool", "system") or [""]
        text = turns[-1]
        if len(text) > 2 * _KEPT_CHARS:
            text = f"{text[:_KEPT_CHARS]} {text[-_KEPT_CHARS:]}"
        return cls(
            text,
            len(turns[-1]),
            turn=len(turns),
            system="".join(texts("system")[:1])[:_KEPT_CHARS],
            last_answer_chars=len("".join(texts("assistant")[-1:])),
            **known,
        )

    def with_request(self, prompt_tokens: int, tenant: str) -> PromptSummary:
        return replace(self, prompt_tokens=prompt_tokens, tenant=tenant)

    @property
    def template(self) -> int:
        """Equal for requests that open alike, as those filled in from one template do."""
        return zlib.crc32(f"{self.system[:200]}|{self.text[:_TEMPLATE_CHARS]}".encode())


_NUMBERS = {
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
_NUMBER = rf"(\d{{1,5}}|{'|'.join(_NUMBERS)})"
_TOKENS_PER = {
    "word": 1.35,
    "character": 0.25,
    "sentence": 25,
    "line": 12,
    "bullet": 25,
    "paragraph": 100,
    "stanza": 40,
    "page": 500,
}
_AMOUNT = re.compile(rf"\b{_NUMBER}\+?[ -](?:short |or more |or less )?({'|'.join(_TOKENS_PER)})")
_ITEMS = re.compile(rf"\b(?:list(?: of)?|give(?: me)?|name|top|suggest|generate) {_NUMBER}\b")
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"\byes or no\b|\btrue or false\b|\byes/no\b",
        r"\b(?:brief|briefly|short|concise|concisely|succinct|tl;?dr|quick)\b",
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
_TYPICAL_LOG_TOKENS = 5.7


def _count(word: str) -> int:
    return max(1, _NUMBERS.get(word) or int(word))


def text_features(question: PromptSummary) -> list[float]:
    """Cues that the shipped head is fitted on."""
    text = question.text.lower()
    amounts = [_count(n) * _TOKENS_PER[unit] for n, unit in _AMOUNT.findall(text)]
    items = [_count(n) for n in _ITEMS.findall(text)]
    size = math.log1p(question.chars) - 5
    return [
        size / 2,
        size * size / 8,
        math.log1p(text.count("\n")) / 2,
        math.log1p(text.count("?")),
        float(bool(amounts)),
        math.log(min(4000, 2 + max(amounts))) - _TYPICAL_LOG_TOKENS if amounts else 0.0,
        math.log(min(50, max(items)) / 4) if items else 0.0,
        *(float(bool(pattern.search(text))) for pattern in _PATTERNS),
    ]


def request_features(question: PromptSummary) -> list[float]:
    """Cues that no public data set has, so their weights are learned while serving."""
    system = question.system.lower()
    previous = question.last_answer_chars
    return [
        math.log(question.turn),
        float(question.structured),
        float(question.max_tokens is not None),
        math.log(min(question.max_tokens or 512, 4096) / 512) / 2,
        math.log(previous / 1000) / 2 if previous else 0.0,
        float(bool(system)),
        float(bool(_PATTERNS[1].search(system))),
    ]
