"""Recordings: writing, rotating, reading, seeking, and the reports made from them."""

import csv
import gzip
import json
import os
import random
import time

import pytest
from helpers import FORMATS, cli, stop_server, submit, until, write_rows

import recordings
import scheduler
import workloads
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.server import commands
from scheduler.core import events as ev
from scheduler.core.cost_model import CPU_PRIOR, MeasuredSteps, StepWork
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.telemetry import event_bus as hub_module
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.recordings.recorder import Recorder, Retention, prune
from scheduler.telemetry.request_log import RequestLog
from scheduler.telemetry.stats.bottleneck_diagnosis import detect_slowdown, diagnose
from workloads.analysis.recorded_run import RecordedRun

V1 = FORMATS / "recording-1.jsonl"


def header():
    model = ev.ModelInfo("mock")
    return ev.RunStarted(
        t=0,
        run="20260101T000000-abcdef",
        format=1,
        source="mock",
        started_at=0,
        model=model,
        settings=Settings(),
        cost=CPU_PRIOR,
    )


def traffic(bus, first, count):
    """Each request is in flight for 25 s, so some span every snapshot."""
    for id in range(first, first + count):
        t = 10.0 * id
        bus.publish([ev.Arrived(t=t, id=id, prompt_tokens=5, max_tokens=9), ev.Started(t=t, id=id)])
        if id > 1:
            bus.publish(
                [ev.Ended(t=t + 5, id=id - 2, outcome="completed", reason="stop", output_tokens=3)]
            )


def test_a_recording_of_format_1_opens_whole():
    ran = cli("report", V1, "--json")
    total = ran.json["total"]
    assert (ran.err, ran.json["source"], total["offered"], total["completed"]) == ("", "real", 4, 4)
    player = ReplaySource(V1)
    player.seek(player.recording.end_s)
    assert [record.generated for record in player.dashboard.request_log.ended] == [
        r.generated for r in RecordedRun.read(V1).records
    ]
    assert all(record.answer and record.prediction for record in player.dashboard.request_log.ended)


@pytest.mark.parametrize("path", recordings.bundled(), ids=lambda path: path.stem)
def test_the_bundled_recordings_are_real_and_captioned(path):
    found = cli("report", path.stem, "--json").json
    assert (
        found["source"] == "real"
        and found["total"]["completed"] > 5
        and not found["total"]["failed"]
    )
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
        server.send(commands.SetPolicy(policy))
    server.send(commands.Cancel(first.id))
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
    assert workloads.report_recording(str(V1)) == cli("report", V1, "--json").json
    with pytest.raises(scheduler.InferQueueError):
        workloads.report_recording(tmp_path / "missing")


def test_what_came_before_a_tear_is_read(tmp_path):
    data = V1.read_bytes()
    path = tmp_path / "torn.jsonl"
    path.write_bytes(data[: data.rindex(b'{"type":"ended"') + 30])
    ran = cli("report", path, "--json")
    assert "torn" in ran.err and (
        ran.json["total"]["completed"],
        ran.json["total"]["unfinished"],
    ) == (3, 1)
    assert "torn" in ReplaySource(path).recording.warning
    for content, named in (
        (b"", "empty"),
        (data[:50], "first line"),
        (data.replace(b'"format":1', b'"format":2'), "Upgrade"),
    ):
        path.write_bytes(content)
        assert named in cli("report", path).err and named in cli("replay", path).err


def test_a_recording_saved_another_way_reads_the_same(tmp_path):
    path = tmp_path / "saved"
    for data in (
        gzip.compress(V1.read_bytes(), mtime=0),
        V1.read_text().replace("\n", "\r\n").encode("utf-16"),
    ):
        path.write_bytes(data)
        assert cli("report", path, "--json").json == cli("report", V1, "--json").json
        assert ReplaySource(path).recording.end_s == ReplaySource(V1).recording.end_s


@pytest.mark.slow
def test_damage_at_random_gives_a_report_or_a_message(tmp_path):
    draw = random.Random(0)
    data = V1.read_bytes()
    path = tmp_path / "fuzzed"
    statuses = set()
    for _ in range(120):
        damaged = bytearray(data)
        for _ in range(6):
            at = draw.randrange(len(damaged))
            damaged[at : at + draw.randint(0, 3)] = draw.choice(
                [b"0", b"9e9", b"-", b"\n", b"\xff", b"", b"99999"]
            )
        path.write_bytes(damaged)
        statuses.add(status := cli("report", path, "--json").status)
        if not status:
            ReplaySource(path).seek(1e9)
    assert statuses == {0, 1}


def test_an_existing_file_is_never_overwritten(servers, tmp_path):
    (tmp_path / "mine.jsonl").write_text("precious")
    with pytest.raises(InferQueueError, match="exists"):
        servers(record=tmp_path / "mine.jsonl")
    assert (tmp_path / "mine.jsonl").read_text() == "precious"


def test_rotated_parts_read_as_one_run_and_alone_and_can_be_entered_anywhere(tmp_path):
    bus = EventBus(header())
    recorder = Recorder(bus, None, tmp_path, False, Retention(part_bytes=20_000))
    traffic(bus, 0, 400)
    recorder.close()
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 3 and len(RecordedRun.read(parts[2]).records) == 400
    player = ReplaySource(parts[0])
    for id in (390, 3, 222):
        player.seek(10 * id + 1)
        assert list(player.dashboard.request_log.live) == [id - 2, id - 1, id]
        assert player.dashboard.request_log.totals["completed"] == id - 2
    parts[0].unlink()
    warnings = []
    rest = RecordedRun.read(parts[1], warnings.append)
    assert (
        rest.request_log.totals == bus.request_log.totals
        and len(rest.records) < 400
        and "missing" in warnings[0]
    )


def test_retention_deletes_only_our_oldest_parts(tmp_path):
    names = [f"2026010{day}T000000-abcdef.0001.jsonl" for day in range(1, 6)]
    for name, days_old in zip([*names, "named.jsonl"], (40, 3, 2, 1, 0, 400), strict=True):
        (tmp_path / name).write_bytes(b"x" * 100)
        os.utime(tmp_path / name, (time.time() - days_old * 86400,) * 2)
    prune(tmp_path, Retention(), tmp_path / names[-1])
    assert sorted(path.name for path in tmp_path.iterdir()) == [*names[1:], "named.jsonl"]
    prune(tmp_path, Retention(part_bytes=100, total_bytes=300), tmp_path / names[-1])
    assert sorted(path.name for path in tmp_path.iterdir()) == [*names[3:], "named.jsonl"]


def test_nothing_is_lost_over_a_spell_of_full_disk(tmp_path, monkeypatch):
    bus = EventBus(header())
    write = os.write
    room = [500]
    recorder = Recorder(bus, tmp_path / "run", tmp_path, False, Retention())

    def nearly_full(descriptor, data):
        if descriptor != recorder._descriptor:
            return write(descriptor, data)
        if room:
            return write(descriptor, data[: room.pop()])
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", nearly_full)
        traffic(bus, 0, 30)
        until(lambda: not bus.request_log.statuses["recording"].ok)
    until(lambda: bus.request_log.statuses["recording"].ok)
    recorder.close()
    assert len(RecordedRun.read(tmp_path / "run", pytest.fail).records) == 30


def test_a_reader_that_falls_behind_skips_ahead_and_is_right_again(monkeypatch):
    monkeypatch.setattr(hub_module, "_MAX_BACKLOG", 50)
    bus = EventBus(header())
    request_log = RequestLog()
    feed = bus.subscribe()
    traffic(bus, 0, 100)
    events = feed.take()
    for event in events:
        request_log.apply(event)
    assert len(events) == 2 and (request_log.live, request_log.totals) == (
        bus.request_log.live,
        bus.request_log.totals,
    )


def test_exports_keep_text_as_text(servers, tmp_path):
    server = servers()
    submit(server.service, "@SUM(A1)\x1b[2J", 2, tenant="=<script>alert(1)</script>").wait()
    stop_server(server)
    ran = cli(
        "report", server.recorder.path, "--csv", tmp_path / "r.csv", "--html", tmp_path / "r.html"
    )
    (row,) = csv.DictReader((tmp_path / "r.csv").read_text("utf-8-sig").splitlines())
    assert (row["tenant"][:2], row["prompt_text"], row["output_tokens"]) == (
        "'=",
        "'@SUM(A1)·[2J",
        "2",
    )
    page = (tmp_path / "r.html").read_text()
    assert (
        "&lt;script&gt;" in page
        and "<script" not in page
        and "<polyline" in page
        and "http" not in page.replace("http-equiv", "")
    )
    assert "Little's law" in ran.out and "M/G/1" in ran.out


@pytest.mark.parametrize(
    ("name", "wait_s", "pause_s", "prefill", "gauges"),
    [
        ("healthy", 0.0, 0.0, 0, {"running": 2}),
        ("queue-bound", 1.0, 0.0, 0, {"running": 4, "waiting": 9}),
        ("prefill-bound", 1.0, 0.0, 900, {"running": 4, "waiting": 9}),
        ("memory-bound", 1.0, 0.0, 0, {"running": 2, "waiting": 9, "kv_running": 8000}),
        ("thrashing", 1.0, 0.5, 0, {"running": 2, "waiting": 9, "kv_running": 8000}),
    ],
)
def test_each_diagnosis(name, wait_s, pause_s, prefill, gauges):
    step = MeasuredSteps(StepWork(2, 100, prefill), 10, 1.0)
    samples = [
        ev.Sample(t=t, steps=(step,), generated=20, cost=CPU_PRIOR, **gauges) for t in range(10)
    ]
    records = [
        ev.RequestRecord(
            ev.Arrived(t=i, id=i, prompt_tokens=1, max_tokens=1),
            [(i, "waiting")],
            "fifo",
            end=ev.Ended(t=i + 1, id=i, outcome="completed", reason="stop"),
            started_s=i,
            wait_s=wait_s * i,
            service_s=1.0,
            pauses=1,
            pause_cost_s=pause_s,
        )
        for i in range(10)
    ]
    assert diagnose(records, samples, Settings(), 10).name == name
    assert detect_slowdown(samples) is None
    assert (
        detect_slowdown([ev.Sample(t=0, steps=(step,), prefill_slowdown=5)] * 3).name
        == "prefill slowed"
    )


@pytest.mark.parametrize("wrong", [{"seq": 10**9}, {"seq": 0}, {"seq": 30}, {"run": "other"}])
def test_one_wrong_number_or_name_costs_no_more_than_its_line(tmp_path, wrong):
    lines = [json.loads(line) for line in V1.read_text().splitlines()]
    kind = "sample" if "run" in wrong else "arrived"
    next(line for line in lines if line["type"] == kind).update(wrong)
    ran = cli("report", write_rows(tmp_path / "r.jsonl", lines), "--json")
    assert ran.json["total"] == cli("report", V1, "--json").json["total"]
    assert len(ran.err.splitlines()) == 1 and "line" in ran.err
