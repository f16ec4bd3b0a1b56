"""Text for agents to send: made up to a size, or to the shape that a trace gives."""

from __future__ import annotations

import random
from dataclasses import dataclass

from workloads.workload_row import WorkloadRow, user_turn

# Each is one token in the usual vocabularies.
_WORDS = (  # noqa: SIM905
    "the of and to in is that for it with as on be at by this from or an are not have one all "
    "file code test line name value list call read write open run time data type case work use"
).split()
_TEMPLATE_TOKENS = 5  # around each message


def filler_text(seed: object, tokens: int) -> str:
    """A longer one of the same seed begins with the shorter."""
    return "".join(f" {word}" for word in random.Random(str(seed)).choices(_WORDS, k=tokens))


def text_for_blocks(row: WorkloadRow, salt: object) -> str:
    """About `prompt_tokens` long. Rows that share blocks begin alike, under the same `salt`."""
    assert row.blocks is not None
    parts = []
    start = 0
    for id, end in zip(row.blocks.ids.tolist(), row.blocks.ends.tolist(), strict=True):
        end = min(end, row.prompt_length)
        parts.append(filler_text((salt, row.cache_scope, id), end - start))
        start = end
    return "".join(parts) + filler_text(
        (salt, row.line, row.prompt_length), row.prompt_length - start
    )


@dataclass(frozen=True)
class SyntheticAgents:
    """Agents that share a system prompt. Each has a task, and gets a tool's result at each turn."""

    agents: int
    turns: int = 4
    system_tokens: int = 1000
    task_tokens: int = 600
    result_tokens: int = 120
    answer_tokens: int = 24
    think_s: float = 1.0

    def rows(self, seed: int) -> list[WorkloadRow]:
        """A later turn has only its newest message, since the rest depends on the answers."""

        def text(name: object, tokens: int) -> str:
            return filler_text((seed, name), max(1, tokens - _TEMPLATE_TOKENS)).strip()

        system = {"role": "system", "content": text("system", self.system_tokens)}
        return [
            WorkloadRow(
                messages=user_turn(text((agent, turn), self.result_tokens))
                if turn
                else [system, *user_turn(text(agent, self.task_tokens))],
                max_tokens=self.answer_tokens,
                is_follow_up=turn > 0,
                think_s=self.think_s,
            )
            for agent in range(self.agents)
            for turn in range(self.turns)
        ]
