"""Writing, rotating, reading and seeking in recordings, and the reports that are made from them."""

import csv
import gzip
import json
import os
import random
import time

import pytest
from helpers import FORMATS, cli, stop_server, submit, until, write_rows
from samples.event_samples import new_bus, publish_traffic

import recordings
import scheduler
import workloads
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.server import operator_command_types
from scheduler.errors import InferQueueError
from scheduler.telemetry.recordings.recorder import Recorder, Retention, prune
from workloads.analysis.load_recorded_run import RecordedRun

FORMAT_1_RECORDING = FORMATS / "recording-1.jsonl"


def test_a_recording_of_format_1_opens_whole():
    ran = cli("report", FORMAT_1_RECORDING, "--json")
    total = ran.json["total"]
    assert (ran.err, ran.json["source"], total["offered"], total["completed"]) == ("", "real", 4, 4)
    replay = ReplaySource(FORMAT_1_RECORDING)
    replay.seek(replay.recording.end_s)
    assert [record.generated for record in replay.dashboard.request_log.ended] == [
        r.generated for r in RecordedRun.read(FORMAT_1_RECORDING).records
    ]
    assert all(record.answer and record.prediction for record in replay.dashboard.request_log.ended)


@pytest.mark.parametrize("path", recordings.bundled(), ids=lambda path: path.stem)
def test_the_bundled_recordings_are_real_and_captioned(path):
    found = cli("report", path.stem, "--json").json
    assert found["source"] == "real"
    assert found["total"]["completed"] > 5
    assert not found["total"]["failed"]
    assert sum(mark.kind == "caption" for mark in ReplaySource(path).recording.marks) >= 3
    queueing = found["queueing"]
    assert queueing["in_system_sampled"] == pytest.approx(queueing["in_system_by_little"], rel=0.15)


def test_a_report_counts_a_request_under_the_policy_that_started_it(servers):
    server = servers(slots=1, settings={"policy": "fifo"})
    first, second = (
        submit(server.service, "Hi", tokens, {"ignore_eos": True}) for tokens in (4000, 3)
    )
    until(lambda: first.text)
    for policy in ("adaptive", "sejf"):
        server.send(operator_command_types.SetPolicy(policy))
    server.send(operator_command_types.Cancel(first.id))
    second.wait()
    stop_server(server)
    found = cli("report", server.recorder.path, "--json").json
    counts = {
        name: (s["offered"], s["completed"], s["cancelled"])
        for name, s in found["policies"].items()
    }
    assert counts == {"fifo": (1, 0, 1), "adaptive": (0, 0, 0), "sejf": (1, 1, 0)}
    assert found["total"]["wait"]["mean"] == pytest.approx(second.result.wait_s, abs=1e-4)
    assert "MOCK" in cli("report", server.recorder.path).out


def test_the_python_api_gives_the_commands_report(tmp_path):
    assert (
        workloads.report_recording(str(FORMAT_1_RECORDING))
        == cli("report", FORMAT_1_RECORDING, "--json").json
    )
    with pytest.raises(scheduler.InferQueueError):
        workloads.report_recording(tmp_path / "missing")


def test_a_truncated_recording_is_read_up_to_the_cut(tmp_path):
    data = FORMAT_1_RECORDING.read_bytes()
    path = tmp_path / "torn.jsonl"
    path.write_bytes(data[: data.rindex(b'{"type":"ended"') + 30])
    ran = cli("report", path, "--json")
    assert "torn" in ran.err
    assert (ran.json["total"]["completed"], ran.json["total"]["unfinished"]) == (3, 1)
    assert "torn" in ReplaySource(path).recording.warning
    for content, named in (
        (b"", "empty"),
        (data[:50], "first line"),
        (data.replace(b'"format":1', b'"format":2'), "Upgrade"),
    ):
        path.write_bytes(content)
        assert named in cli("report", path).err and named in cli("replay", path).err


def test_a_gzipped_or_reencoded_recording_reads_the_same(tmp_path):
    path = tmp_path / "saved"
    for data in (
        gzip.compress(FORMAT_1_RECORDING.read_bytes(), mtime=0),
        FORMAT_1_RECORDING.read_text().replace("\n", "\r\n").encode("utf-16"),
    ):
        path.write_bytes(data)
        assert (
            cli("report", path, "--json").json == cli("report", FORMAT_1_RECORDING, "--json").json
        )
        assert (
            ReplaySource(path).recording.end_s == ReplaySource(FORMAT_1_RECORDING).recording.end_s
        )


@pytest.mark.slow
def test_random_damage_gives_a_report_or_an_error_message(tmp_path):
    rng = random.Random(0)
    data = FORMAT_1_RECORDING.read_bytes()
    path = tmp_path / "fuzzed"
    statuses = set()
    for _ in range(120):
        damaged = bytearray(data)
        for _ in range(6):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randint(0, 3)] = rng.choice(
                [b"0", b"9e9", b"-", b"\n", b"\xff", b"", b"99999"]
            )
        path.write_bytes(damaged)
        status = cli("report", path, "--json").status
        statuses.add(status)
        if status == 0:
            ReplaySource(path).seek(1e9)
    assert statuses == {0, 1}


def test_an_existing_file_is_never_overwritten(servers, tmp_path):
    (tmp_path / "mine.jsonl").write_text("precious")
    with pytest.raises(InferQueueError, match="exists"):
        servers(record=tmp_path / "mine.jsonl")
    assert (tmp_path / "mine.jsonl").read_text() == "precious"


def test_rotated_parts_read_as_one_run_and_can_be_seeked_or_read_alone(tmp_path):
    bus = new_bus()
    recorder = Recorder(bus, None, tmp_path, False, Retention(part_bytes=20_000))
    publish_traffic(bus, 400)
    recorder.close()
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 3 and len(RecordedRun.read(parts[2]).records) == 400
    replay = ReplaySource(parts[0])
    for id in (390, 3, 222):
        replay.seek(10 * id + 1)
        assert list(replay.dashboard.request_log.live) == [id - 2, id - 1, id]
        assert replay.dashboard.request_log.totals["completed"] == id - 2
    parts[0].unlink()
    warnings = []
    rest = RecordedRun.read(parts[1], warnings.append)
    assert rest.request_log.totals == bus.request_log.totals
    assert len(rest.records) < 400
    assert "missing" in warnings[0]


def test_retention_deletes_only_our_oldest_parts(tmp_path):
    names = [f"2026010{day}T000000-abcdef.0001.jsonl" for day in range(1, 6)]
    for name, days_old in zip([*names, "named.jsonl"], (40, 3, 2, 1, 0, 400), strict=True):
        (tmp_path / name).write_bytes(b"x" * 100)
        modified = time.time() - days_old * 86400
        os.utime(tmp_path / name, (modified, modified))
    prune(tmp_path, Retention(), tmp_path / names[-1])
    assert sorted(path.name for path in tmp_path.iterdir()) == [*names[1:], "named.jsonl"]
    prune(tmp_path, Retention(part_bytes=100, total_bytes=300), tmp_path / names[-1])
    assert sorted(path.name for path in tmp_path.iterdir()) == [*names[3:], "named.jsonl"]


def test_no_event_is_lost_while_the_disk_is_full(tmp_path, monkeypatch):
    bus = new_bus()
    write = os.write
    bytes_left = [500]
    recorder = Recorder(bus, tmp_path / "run", tmp_path, False, Retention())

    def nearly_full(descriptor, data):
        if descriptor != recorder._descriptor:
            return write(descriptor, data)
        if bytes_left:
            return write(descriptor, data[: bytes_left.pop()])
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", nearly_full)
        publish_traffic(bus, 30)
        until(lambda: not bus.request_log.statuses["recording"].ok)
    until(lambda: bus.request_log.statuses["recording"].ok)
    recorder.close()
    assert len(RecordedRun.read(tmp_path / "run", pytest.fail).records) == 30


def test_csv_and_html_exports_escape_a_clients_text(servers, tmp_path):
    server = servers()
    submit(server.service, "@SUM(A1)\x1b[2J", 2, tenant="=<script>alert(1)</script>").wait()
    stop_server(server)
    ran = cli(
        "report", server.recorder.path, "--csv", tmp_path / "r.csv", "--html", tmp_path / "r.html"
    )
    (row,) = csv.DictReader((tmp_path / "r.csv").read_text("utf-8-sig").splitlines())
    assert row["tenant"].startswith("'=")
    assert row["prompt_text"] == "'@SUM(A1)·[2J"
    assert row["output_tokens"] == "2"
    page = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "<polyline" in page
    assert "http" not in page.replace("http-equiv", "")
    assert "Little's law" in ran.out and "M/G/1" in ran.out


@pytest.mark.parametrize("wrong", [{"seq": 10**9}, {"seq": 0}, {"seq": 30}, {"run": "other"}])
def test_a_wrong_seq_or_run_id_costs_no_more_than_its_line(tmp_path, wrong):
    lines = [json.loads(line) for line in FORMAT_1_RECORDING.read_text().splitlines()]
    kind = "sample" if "run" in wrong else "arrived"
    next(line for line in lines if line["type"] == kind).update(wrong)
    ran = cli("report", write_rows(tmp_path / "r.jsonl", lines), "--json")
    assert ran.json["total"] == cli("report", FORMAT_1_RECORDING, "--json").json["total"]
    assert len(ran.err.splitlines()) == 1 and "line" in ran.err
