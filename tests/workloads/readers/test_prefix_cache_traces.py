"""Agents' traces are read with the blocks of tokens that their prompts share."""

import numpy as np
import pytest
from helpers import write_rows
from samples.workload_files import agent_turn, write_agent_trace

from scheduler.errors import InferQueueError
from workloads.readers import read_workload


def shared_tokens(row, other):
    """Count the tokens at the start of two rows' prompts that a prefix cache could share."""
    if row.cache_scope != other.cache_scope:
        return 0
    tokens = row.blocks.tokens(row.prompt_length, -1)
    other_tokens = other.blocks.tokens(other.prompt_length, -2)
    length = min(len(tokens), len(other_tokens))
    return int(np.cumprod(tokens[:length] == other_tokens[:length]).sum())


def test_a_claude_code_file_is_one_conversation_and_shares_nothing_with_another(tmp_path):
    sub_agent = {"type": "subagent", "requests": [agent_turn(3, hash_ids=[0, 8, 9])]}
    write_agent_trace(
        tmp_path / "a.json", agent_turn(4), sub_agent, agent_turn(6, 9000, stop="end_turn")
    )
    write_agent_trace(tmp_path / "b.json", agent_turn(4))
    first, sub, last, other = rows = read_workload(tmp_path)
    assert [row.is_follow_up for row in rows] == [False, True, True, False]
    assert (last.think_s, first.calls_tool, last.calls_tool) == (300, True, False)
    assert sub.conversation != first.conversation == last.conversation
    assert [shared_tokens(first, row) for row in (sub, last, other)] == [64, 256, 0]


def test_logged_calls_share_what_their_texts_share(tmp_path):
    calls = [("a", 1, "x" * 640), ("a", 4, "x" * 640 + "y" * 64), ("b", 5, "x" * 320 + "z" * 320)]
    rows = [
        {"session_id": id, "timestamp": 1.7e15 + at_s * 1e6, "input": text, "output": "Done."}
        for id, at_s, text in calls
    ]
    first, second, other = read_workload(write_rows(tmp_path / "calls.jsonl", rows))
    assert (second.is_follow_up, second.think_s, other.is_follow_up, other.arrival_s) == (
        True,
        3,
        False,
        4,
    )
    assert (shared_tokens(first, second), shared_tokens(first, other)) == (160, 80)


@pytest.mark.parametrize(
    ("spoiled", "named"),
    [
        (agent_turn(2, hash_ids="0 1"), "hash_ids"),
        ({"in": 5}, "`out`"),
        (agent_turn(2, out=-1), "out"),
        ({"requests": 3}, "`requests`"),
    ],
)
def test_a_bad_turn_is_named(tmp_path, spoiled, named):
    with pytest.raises(InferQueueError, match=named):
        read_workload(write_agent_trace(tmp_path / "a.json", agent_turn(1), spoiled))
