"""The input files of aiperf, genai-perf and guidellm are read as those tools mean them."""

import pytest
from helpers import write_rows

from workloads.readers import read_workload


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        warnings = []
        return read_workload(write_rows(tmp_path / "w.jsonl", rows), warnings.append), " ".join(
            warnings
        )

    return read


def texts(row):
    return [message["content"] for message in row.messages]


@pytest.mark.parametrize(
    ("fields", "seconds", "warns"),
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
def test_aiperf_counts_milliseconds_and_an_ambiguous_unit_gets_a_warning(
    read, fields, seconds, warns
):
    (_, row), warnings = read({"timestamp": 0} | fields, {"timestamp": 1500} | fields)
    assert (row.arrival_s, texts(row), "milliseconds" in warnings) == (seconds, ["Hi"], warns)


def test_turns_of_objects_and_interleaved_sessions_are_conversations(read):
    turns = [{"text": "One"}, {"text": "Two", "delay": 2500, "output_length": 7, "image": "a.png"}]
    (_, second), warnings = read({"session_id": "s", "turns": turns})
    assert (texts(second), second.is_follow_up, second.think_s) == (["One", "", "Two"], True, 2.5)
    assert second.max_tokens == 7 and "images" in warnings
    sizes = {"input_length": 600, "output_length": 10}
    rows, _ = read(*({"session_id": s, "delay": 1000, **sizes} for s in "abab"))
    assert [(row.is_follow_up, row.prompt_tokens) for row in rows] == [
        (False, 600),
        (True, 1210),
    ] * 2


def test_guidellms_counts_are_used_and_an_empty_chat_is_skipped(read):
    (row,), _ = read({"prompt": "Hi", "prompt_tokens_count": 70, "output_tokens_count": 9})
    assert (row.prompt_tokens, row.output_tokens) == (70, 9)
    rows, warnings = read(
        {"conversations": []}, {"conversations": [{"from": "human", "value": "Hi"}]}
    )
    assert len(rows) == 1 and "line 1: an empty chat" in warnings
