"""Makes up coding agents' conversations, and filler text for traces that have only token counts."""

from __future__ import annotations

import random
from dataclasses import dataclass

from workloads.workload_row import TEMPLATE_TOKENS_PER_MESSAGE, WorkloadRow, user_turn

# Each of these words is one token in the usual vocabularies.
_WORDS = (  # noqa: SIM905
    "the of and to in is that for it with as on be at by this from or an are not have one all "
    "file code test line name value list call read write open run time data type case work use"
).split()


def filler_text(seed: object, tokens: int) -> str:
    """Returns random words of so many tokens. For one seed, a longer text extends a shorter one."""
    return "".join(f" {word}" for word in random.Random(str(seed)).choices(_WORDS, k=tokens))


def text_for_blocks(row: WorkloadRow, salt: object) -> str:
    """Makes up the text of a prompt for which a trace gives only hashes of its blocks.

    Prompts that share their first blocks get texts that begin alike, as long as `salt` is the same.
    So a real server finds the prefix cache hits that the trace describes.
    """
    assert row.blocks is not None
    length = row.prompt_length
    parts = []
    start = 0
    for block_id, block_end in zip(row.blocks.ids.tolist(), row.blocks.ends.tolist(), strict=True):
        end = min(block_end, length)
        parts.append(filler_text((salt, row.cache_scope, block_id), end - start))
        start = end
    parts.append(filler_text((salt, row.line, length), length - start))
    return "".join(parts)


@dataclass(frozen=True)
class SyntheticAgents:
    """A made-up workload of coding agents that share a system prompt.

    Each begins with a task of its own, and sends a tool's result at every later turn.
    """

    agents: int
    turns: int = 4
    system_tokens: int = 1000
    task_tokens: int = 600
    result_tokens: int = 120
    answer_tokens: int = 24
    think_s: float = 1.0

    def rows(self, seed: int) -> list[WorkloadRow]:
        """Returns every agent's requests in order. A follow-up holds only its newest message."""

        def text(name: object, tokens: int) -> str:
            return filler_text((seed, name), max(1, tokens - TEMPLATE_TOKENS_PER_MESSAGE)).strip()

        system = {"role": "system", "content": text("system", self.system_tokens)}
        rows = []
        for agent in range(self.agents):
            for turn in range(self.turns):
                if turn == 0:
                    messages = [system, *user_turn(text(agent, self.task_tokens))]
                else:
                    messages = user_turn(text((agent, turn), self.result_tokens))
                row = WorkloadRow(
                    messages=messages,
                    max_tokens=self.answer_tokens,
                    is_follow_up=turn > 0,
                    think_s=self.think_s,
                )
                rows.append(row)
        return rows
