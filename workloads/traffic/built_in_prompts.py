"""The built-in prompts: model-written, and unseen by the shipped predictor."""

from __future__ import annotations

import random
from functools import cache
from pathlib import Path
from typing import Literal

from workloads.workload_row import WorkloadRow, user_turn

PromptMix = Literal["mixed", "short", "long"]
_FILE = Path(__file__).parents[1] / "data" / "prompts.txt"
_SHARES = {
    "mixed": {"short": 5, "medium": 3, "long": 2},
    "short": {"short": 1},
    "long": {"long": 1},
}


@cache
def by_answer_size() -> dict[str, list[WorkloadRow]]:
    """Under the size of answer that each asks for."""
    sections = (text.partition("]\n") for text in f"\n{_FILE.read_text('utf-8')}".split("\n[")[1:])
    return {
        size: [WorkloadRow(messages=user_turn(line)) for line in lines.splitlines() if line]
        for size, _, lines in sections
    }


def all_prompts() -> list[WorkloadRow]:
    return [row for rows in by_answer_size().values() for row in rows]


def draw(count: int, mix: PromptMix, generator: random.Random) -> list[WorkloadRow]:
    """In fixed shares and a random order, repeating no prompt until its size has run out."""
    sizes = [size for size, share in _SHARES[mix].items() for _ in range(share)]
    generator.shuffle(sizes)
    decks = {size: generator.sample(rows, len(rows)) for size, rows in by_answer_size().items()}
    rows = []
    for i in range(count):
        deck = decks[sizes[i % len(sizes)]]
        deck.insert(0, deck.pop())
        rows.append(deck[0])
    generator.shuffle(rows)
    return rows
