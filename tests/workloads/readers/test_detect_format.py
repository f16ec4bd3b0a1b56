"""Every kind of workload file is recognised and read, however it was saved."""

import gzip
import json
import random
from dataclasses import replace

import pytest
from helpers import FORMATS, user

from scheduler.errors import InferQueueError
from workloads.analysis.load_recorded_run import RecordedRun
from workloads.readers import read_workload

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-03-14 23:59:59.5000000,1200,44\n2024-03-15 "
    "00:00:01.0000000,96,7\n"
)
TRACE = [(0.0, 1200, 44), (1.5, 96, 7)]
CHAT = [*user("Hello?"), {"role": "assistant", "content": "x" * 40}, *user("More?")]


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "workload"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_workload(path)

    return read


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,1200,44\n1.5,96,7\n",
        (
            "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log "
            "Type\n5,A,1200,44,1244,API log\n6.5,B,96,7,103,API log\n"
        ),
        (
            '{"timestamp": 0, "input_length": 1200, "output_length": 44, "hash_ids": [0]}\n'
            '{"timestamp": 1500, "input_length": 96, "output_length": 7}'
        ),
        (
            '[\n {"arrival_s": 0, "prompt_tokens": 1200,\n "output_tokens": 44},\n'
            ' {"Arrival S": "1.5", "prompt_tokens": 96, "output_tokens": 7.0}]'
        ),
        "Exported trace\n\n" + AZURE.lower().replace("\n2", "\n,,\n\n2"),
        (
            "sep=;\nTIMESTAMP;ContextTokens;GeneratedTokens;\n14.03.2024 "
            "23:59:59,5;1.200;44;\n15.03.2024 00:00:01;96;7;\n"
        ),
        (
            "TIMESTAMP\tContextTokens\tGeneratedTokens\n"
            '3/14/2024 11:59:59.5 PM\t"1,200"\t44\n3/15/2024 12:00:01 AM\t96\t7\n'
        ),
        "TIMESTAMP,ContextTokens,GeneratedTokens\n45365.5,1200,44\n45365.500017361111,96,7\n",
        "arrived_at;num_prefill_tokens;num_decode_tokens\n0,0;1 200;44\n1,5;96;7\n",
    ],
)
def test_each_spelling_of_a_trace_gives_the_same_rows(read, text):
    assert [(round(r.arrival_s, 4), r.prompt_tokens, r.output_tokens) for r in read(text)] == TRACE


@pytest.mark.parametrize(
    "clean",
    [
        AZURE,
        'prompt,tenant\n"Café, ""olé""\nsecond line",ann\n',
        "Café?\n\n[a] or {b}?\n",
        '{"prompt": "Café"}\n"Bare"\n',
    ],
)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r").encode("cp1252"),
        lambda text: gzip.compress(text.encode("utf-16")),
    ],
)
def test_each_encoding_gives_the_same_rows(read, clean, save):
    assert read(save(clean)) == read(clean)


def test_empty_cells_are_pointed_out(tmp_path):
    (tmp_path / "w").write_text("arrival_s,prompt_tokens,output_tokens\n0,5,5\nn/a,5,5\n2,,5\n")
    warnings = []
    assert len(read_workload(tmp_path / "w", warnings.append)) == 3
    assert "line 3: 1 rows have no time" in warnings[0] and "line 4" in warnings[1]


def test_chat_layouts(read):
    (batch,) = read(
        json.dumps(
            {
                "custom_id": "1",
                "url": "/v1/chat/completions",
                "body": {"messages": CHAT, "max_completion_tokens": 9},
            }
        )
    )
    assert (batch.messages, batch.max_tokens) == (CHAT, 9)
    turns = [*CHAT, {"role": "assistant", "content": "y" * 80}]
    chat = read(json.dumps({"messages": turns}))
    assert [(r.messages, r.output_tokens, r.is_follow_up) for r in chat] == [
        (CHAT[:1], 10, False),
        (CHAT, 20, True),
    ]
    shared = [
        {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]}
        for m in turns
    ]
    assert [
        replace(r, line=1) for r in read(json.dumps([{"conversations": shared}], indent=1))
    ] == chat
    bench = read('{"question_id": 1, "category": "x", "turns": ["Hello?", "More?"]}')
    assert [(r.prompt_summary.text, r.is_follow_up) for r in bench] == [
        ("Hello?", False),
        ("More?", True),
    ]


def test_rows_survive_the_edges_of_chunks(read):
    rows = [{"prompt": "é\\" * (i % 97) + "x", "output_tokens": i + 1} for i in range(3000)]
    found = read("\n".join(map(json.dumps, rows)))
    assert [(r.line, r.prompt_summary.text) for r in found] == [
        (i + 1, row["prompt"]) for i, row in enumerate(rows)
    ]


def test_our_own_formats_of_version_1_are_workloads():
    run = RecordedRun.read(FORMATS / "recording-1.jsonl")
    rows = read_workload(FORMATS / "recording-1.jsonl")
    assert [(r.prompt_summary.text, r.output_tokens) for r in rows] == [
        (r.arrival.text, r.generated) for r in run.records
    ]
    labels = read_workload(FORMATS / "labels-1.jsonl")
    assert len(labels) == 4 and {row.censored for row in labels} == {True, False}


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (AZURE + "2024-03-15 00:00:02,many,7\n", "line 4.*'many'"),
        (AZURE + "2024-03-15 00:00:02,5\n", "line 4.*2 cells"),
        (AZURE + "59:59.5,5,5\n", "line 4.*59:59"),
        ("timestamp,prompt_tokens\n01/02/2024 10:00,5\n01/03/2024 10:00,5\n", "day or the month"),
        ('arrival_s,prompt_tokens\n"1,234",5\n', "thousands or decimals"),
        ('{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}\n', "line 2.*not JSON"),
        ('{"prompt": "a"}\n\n{"promt": "b"}\n', "line 3.*promt"),
        ('{"prompt": "a", "output_tokens": -1}', "line 1.*negative"),
        ('{"prompt": "a", "class": "gold"}', "interactive"),
        ('[{"prompt": "a"},', "cut short"),
        ('{"prompt": ' + "[" * 100_000, "too deeply"),
        ("x" * (5 << 20), "line 1.*over"),
        ("a,b\n1,2\n3,4\n", "header"),
        (" \n", "no requests"),
        (b"PK\x03\x04", "workbook"),
        (gzip.compress(AZURE.encode(), mtime=0)[:-12], "gzip"),
        (bytes(range(32)) * 50, "not a text file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(read, data, named):
    with pytest.raises(InferQueueError, match=named):
        read(data)


@pytest.mark.slow
def test_damage_at_random_gives_rows_or_a_message(read):
    draw = random.Random(0)
    seeds = [
        AZURE,
        json.dumps({"messages": CHAT, "arrival_s": 1, "lengths": {"a": [1]}}),
        (FORMATS / "labels-1.jsonl").read_text(),
        (FORMATS / "recording-1.jsonl").read_text()[:4000],
    ]
    splices = [
        '"',
        ",",
        "\n",
        "[",
        "]",
        "{",
        "}",
        "null",
        "1e999",
        "-",
        "\\ud800",
        "\0",
        "true",
        "9" * 5000,
        "",
        ":",
        "[]",
        "{}",
    ]
    refused = 0
    for _ in range(1500):
        text = draw.choice(seeds)
        at = draw.randrange(len(text))
        try:
            for row in read(text[:at] + draw.choice(splices) + text[at + draw.randint(0, 6) :]):
                assert row.prompt_length > 0 and row.prompt_summary.template >= 0
        except InferQueueError:
            refused += 1
    assert 300 < refused < 1500


@pytest.mark.parametrize("piece", [b"\n" * 2**20, b'{"prompt": "%s"}\n' % (b"whereas " * 2**17)])
def test_a_gzip_that_expands_too_far_is_refused(tmp_path, piece):
    path = tmp_path / "w.gz"
    path.write_bytes(gzip.compress(piece) * 1000)
    with pytest.raises(InferQueueError, match="expands to over the limit of 256 MiB"):
        read_workload(path)
