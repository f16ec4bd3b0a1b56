"""Agents' traces, from the file to `compare` and `plan`."""

import json

import numpy as np
import pytest
from helpers import cli, write_rows

from scheduler.errors import InferQueueError
from workloads.readers import read_workload

POOL = ("--slots", 4, "--kv-tokens", 4096, "--policies", "fifo-lru,boost", "--json")


def turn(blocks, think_s=2.0, **fields):
    usual = {"in": 64 * blocks, "out": 20, "hash_ids": list(range(blocks)), "stop": "tool_use"}
    return usual | {"think_time": think_s} | fields


def trace(path, *turns):
    path.write_text(json.dumps({"id": "t", "block_size": 64, "requests": turns}))
    return path


@pytest.fixture
def traces(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    for number in range(8):
        trace(folder / f"{number}.json", *(turn(20 + step) for step in range(10)))
    return folder


def common(one, other):
    a, b = (row.blocks.tokens(row.prompt_length, -1 - n) for n, row in enumerate((one, other)))
    size = min(len(a), len(b))
    return int(np.cumprod(a[:size] == b[:size]).sum()) * (one.scope == other.scope)


def test_a_claude_code_file_is_one_conversation_and_shares_nothing_with_another(tmp_path):
    sub_agent = {"type": "subagent", "requests": [turn(3, hash_ids=[0, 8, 9])]}
    trace(tmp_path / "a.json", turn(4), sub_agent, turn(6, 9000, stop="end_turn"))
    trace(tmp_path / "b.json", turn(4))
    first, sub, last, other = rows = read_workload(tmp_path)
    assert [row.is_follow_up for row in rows] == [False, True, True, False]
    assert (last.think_s, first.calls_tool, last.calls_tool) == (300, True, False)
    assert sub.conversation != first.conversation == last.conversation
    assert [common(first, row) for row in (sub, last, other)] == [64, 256, 0]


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
    assert (common(first, second), common(first, other)) == (160, 80)


def test_mooncakes_blocks_are_simulated_and_not_taken_on_trust(tmp_path):
    rows = [
        {"timestamp": 60_000 * n, "input_length": 1100, "output_length": 5, "hash_ids": ids}
        for n, ids in enumerate([[0, 1, 2], [5, 6, 7], [0, 1, 3]])
    ]
    path = write_rows(tmp_path / "mooncake.jsonl", rows)

    def cached(*flags):
        found = cli("compare", path, "--policies", "boost", *flags, "--json").json
        return found["policies"]["boost"]["cached_tokens"]

    assert cached() == cached("--kv-tokens", 1120, "--host-tokens", 4000) == 1024
    assert cached("--kv-tokens", 1120, "--host-tokens", 0) < 32


@pytest.mark.parametrize(
    ("spoiled", "named"),
    [
        (turn(2, hash_ids="0 1"), "hash_ids"),
        ({"in": 5}, "`out`"),
        (turn(2, out=-1), "out"),
        ({"requests": 3}, "`requests`"),
    ],
)
def test_a_bad_turn_is_named(tmp_path, spoiled, named):
    with pytest.raises(InferQueueError, match=named):
        read_workload(trace(tmp_path / "a.json", turn(1), spoiled))


def test_an_agent_alone_reads_only_what_is_new_at_any_scale(traces):
    for scale in (1, 0.5):
        found = cli("compare", traces, "--agents", 1, "--scale", scale, *POOL).json["policies"]
        for summary in found.values():
            assert summary["completed"] == 80 and summary["wait"]["max"] == 0
            assert summary["prompt_tokens"] - summary["cached_tokens"] == 8 * 29 * 64 * scale


def test_host_memory_spares_reading_and_boost_thrashes_less_without_enough(traces):
    def read(host_tokens):
        flags = ("--agents", 8, "--host-tokens", host_tokens, *POOL)
        found = cli("compare", traces, *flags).json["policies"].values()
        return [one["prompt_tokens"] - one["cached_tokens"] for one in found]

    assert read(20_000) == [8 * 29 * 64] * 2
    lru, boost = read(4096)
    assert 8 * 29 * 64 < boost < 0.6 * lru


def test_plan_finds_more_agents_where_host_memory_keeps_them(traces, gguf):
    def agents(gib):
        flags = ("--model", gguf, "--gpu-memory", "1GiB", "--kv-tokens", 4096, "--agents", 40)
        goal = ("--objective", "p50 ttft < 0.4s", "--policies", "boost", "--host-memory", gib)
        found = cli("plan", traces, *flags, *goal, "--json").json["policies"]["boost"]
        assert found["gpus"] == -(-40 // found["agents"])
        return found["agents"]

    assert 1 <= agents(0) < agents(4)


def test_replicas_keep_agents_with_their_caches_where_a_round_robin_does_not(traces):
    def summary(placement):
        flags = ("--replicas", 4, "--agents", 7, "--placement", placement)
        return cli("compare", traces, *POOL, *flags).json["policies"]["boost"]

    soonest = summary("soonest")
    in_turn = summary("round-robin")
    assert soonest["completed"] == in_turn["completed"] == 80
    assert soonest["cached_tokens"] > 1.2 * in_turn["cached_tokens"]
    assert soonest["latency"]["mean"] < in_turn["latency"]["mean"]
