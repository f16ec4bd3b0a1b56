"""The files of other benchmarking tools, and files that are too much or in another encoding."""

import gzip

import pytest
from helpers import cli, write_rows

from scheduler.errors import InferQueueError
from workloads.readers import read_workload


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        said = []
        return read_workload(write_rows(tmp_path / "w.jsonl", rows), said.append), " ".join(said)

    return read


def texts(row):
    return [message["content"] for message in row.messages]


@pytest.mark.parametrize(
    ("fields", "seconds", "doubted"),
    [
        ({"text": "Hi"}, 1.5, True),
        ({"text": "Hi", "output_length": 9}, 1.5, False),
        ({"text_input": "Hi"}, 1.5, False),
        ({"texts": [{"name": "a", "contents": ["Hi"]}]}, 1.5, False),
        ({"payload": {"prompt": "Hi", "max_tokens": 5}}, 1.5, False),
        ({"text": "Hi", "tenant": "ann"}, 1500, True),
        ({"prompt": "Hi"}, 1500, False),
    ],
)
def test_aiperf_counts_milliseconds_and_what_could_be_either_is_said(
    read, fields, seconds, doubted
):
    (_, row), said = read({"timestamp": 0} | fields, {"timestamp": 1500} | fields)
    assert (row.arrival_s, texts(row), "milliseconds" in said) == (seconds, ["Hi"], doubted)


def test_turns_of_objects_and_interleaved_sessions_are_conversations(read):
    turns = [{"text": "One"}, {"text": "Two", "delay": 2500, "output_length": 7, "image": "a.png"}]
    (_, second), said = read({"session_id": "s", "turns": turns})
    assert (texts(second), second.is_follow_up, second.think_s) == (["One", "", "Two"], True, 2.5)
    assert second.max_tokens == 7 and "images" in said
    sizes = {"input_length": 600, "output_length": 10}
    rows, _ = read(*({"session_id": s, "delay": 1000, **sizes} for s in "abab"))
    assert [(row.is_follow_up, row.prompt_tokens) for row in rows] == [
        (False, 600),
        (True, 1210),
    ] * 2


def test_sessions_without_text_are_simulated_with_their_history_cached(tmp_path):
    rows = [
        {"session_id": "s", "input_length": 600, "output_length": 10, "hash_ids": [n, n + 9]}
        for n in range(3)
    ]
    found = cli("compare", write_rows(tmp_path / "w.jsonl", rows), "--json").json["policies"][
        "fifo"
    ]
    assert found["prompt_tokens"] == 600 + 1210 + 1820 and found["cached_tokens"] >= 600 + 1210


def test_guidellms_counts_are_used_and_an_empty_chat_is_skipped(read):
    (row,), _ = read({"prompt": "Hi", "prompt_tokens_count": 70, "output_tokens_count": 9})
    assert (row.prompt_tokens, row.output_tokens) == (70, 9)
    rows, said = read({"conversations": []}, {"conversations": [{"from": "human", "value": "Hi"}]})
    assert len(rows) == 1 and "line 1: an empty chat" in said


@pytest.mark.parametrize("piece", [b"\n" * 2**20, b'{"prompt": "%s"}\n' % (b"whereas " * 2**17)])
def test_a_gzip_that_expands_too_far_is_refused(tmp_path, piece):
    (path := tmp_path / "w.gz").write_bytes(gzip.compress(piece) * 1000)
    with pytest.raises(InferQueueError, match="expands to over the limit of 256 MiB"):
        read_workload(path)
