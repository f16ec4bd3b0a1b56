"""The usage record: its totals outlive recordings, kills and damage, and count nothing twice."""

import os
import random
import shutil
import sqlite3
import subprocess
from collections import defaultdict
from contextlib import closing
from datetime import datetime

import httpx
import pytest
from helpers import (
    CHAT,
    COMMAND,
    FORMATS,
    SHORT,
    cli,
    free_port,
    is_ready,
    stop_server,
    submit,
    until,
)

from scheduler.core import events as ev
from scheduler.core.cost_model import CPU_PRIOR
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.recordings.recorder import Recorder, Retention
from scheduler.telemetry.recordings.seekable_reader import SeekableRecording
from scheduler.telemetry.request_log import RequestLog
from scheduler.telemetry.usage.live_writer import UsageWriter
from scheduler.telemetry.usage.sqlite_store import USAGE_FILE_NAME
from scheduler.telemetry.usage.totals import UsageAccumulator, UsageCounts, UsageKey

BEGAN = datetime.fromisoformat("2025-01-31T12:00Z").timestamp()
TENANTS = ("ann", "web/zoë", "web/bob")


def new_hub(number=0):
    about = {"source": "mock", "model": ev.ModelInfo("a"), "settings": Settings()}
    run = f"2025013{number}T120000-abcdef"
    began = BEGAN + 86400 * number
    return EventBus(
        ev.RunStarted(t=0, run=run, format=1, started_at=began, cost=CPU_PRIOR, **about)
    )


def serve(bus, ids):
    """A request comes every five minutes. Every tenth is refused."""
    for id in ids:
        t = 300.0 * id + 1
        who = {"tenant": TENANTS[id % 3], "model": "ab"[id % 2]}
        bus.publish([ev.Arrived(t=t, id=id, prompt_tokens=10, max_tokens=9, **who)])
        if id % 10 == 9:
            bus.publish([ev.Ended(t=t, id=id, outcome="rejected", reason="rate_limit")])
            continue
        end = ev.Ended(t=t + id % 7 + 1, id=id, outcome="completed", reason="stop", output_tokens=3)
        bus.publish([ev.Started(t=t + id % 7, id=id, cached_tokens=4), end])


def record_run(state, number=0, requests=120):
    """As a release without a usage record left it."""
    bus = new_hub(number)
    recorder = Recorder(bus, None, state / "recordings", False, Retention(part_bytes=8000))
    serve(bus, range(requests))
    recorder.close()


def usage(state, *flags):
    return cli("usage", "--state-dir", state, *flags, "--json").json


def fill(state):
    said = []
    UsageWriter(state, said.append).close()
    return " ".join(said)


def test_the_first_start_counts_the_recordings_before_it_deletes_them(servers, tmp_path):
    record_run(tmp_path)
    old = list((tmp_path / "recordings").iterdir())
    month = ("--until", "2025-03-01T00:00Z")
    for part in old:
        os.utime(part, (BEGAN, BEGAN))
    before = usage(tmp_path, *month)
    assert before["total"]["requests"] == 120
    for _ in range(2):
        stop_server(servers(state_dir=tmp_path))
        assert not any(part.exists() for part in old) and usage(tmp_path, *month) == before
    assert (tmp_path / USAGE_FILE_NAME).stat().st_mode & 0o777 == 0o600


def test_no_recording_is_deleted_while_it_cannot_be_counted(servers, tmp_path):
    record_run(tmp_path, requests=5)
    os.utime(old := next((tmp_path / "recordings").iterdir()), (BEGAN, BEGAN))
    (tmp_path / USAGE_FILE_NAME).mkdir()
    server = servers(state_dir=tmp_path)
    statuses = server.service.bus.request_log.statuses
    submit(server.service, "Hi", 2).wait()
    until(lambda: "usage" in statuses and not statuses["usage"].ok)
    assert old.exists()
    (tmp_path / USAGE_FILE_NAME).rmdir()
    until(lambda: statuses["usage"].ok and not old.exists())
    assert usage(tmp_path)["total"]["requests"] == 6


@pytest.mark.slow
def test_an_answer_that_was_received_is_on_record_after_sigkill_with_no_recording(tmp_path):
    port = free_port()
    flags = ["--model", "mock", "--predictor", "prompt-length", "--record", os.devnull]
    flags += ["--state-dir", str(tmp_path), "--port", str(port)]
    with subprocess.Popen([*COMMAND, "serve", *flags], stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: is_ready(port))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
                told = [client.post(CHAT, json=SHORT, timeout=60).json()["usage"] for _ in range(5)]
        finally:
            process.kill()
    for _ in range(2):
        total = usage(tmp_path)["total"]
        assert (total["completed"], total["unfinished"]) == (5, 0)
        assert total["output_tokens"] == sum(one["completion_tokens"] for one in told)
        assert total["prompt_tokens"] == sum(one["prompt_tokens"] for one in told)
        fill(tmp_path)


@pytest.mark.parametrize(("counted", "recorded"), [(20, 70), (70, 20), (70, 70)])
def test_after_a_kill_whichever_got_further_counts_and_only_once(tmp_path, counted, recorded):
    bus = new_hub()
    writer = UsageWriter(tmp_path, print)
    writer.start(bus)
    recorder = Recorder(bus, None, tmp_path / "recordings", False, Retention(part_bytes=3000))
    bus.publish(
        [ev.Arrived(t=0, id=999, prompt_tokens=1000, max_tokens=99), ev.Started(t=0, id=999)]
    )
    first, last = (writer, recorder) if counted < recorded else (recorder, writer)
    serve(bus, range(min(counted, recorded)))
    first.close()
    serve(bus, range(min(counted, recorded), 70))
    bus.publish([ev.Progress(t=21000, rows=(ev.ProgressRow(999, 1000, 50),))])
    last.close()
    for _ in range(3):
        total = usage(tmp_path)["total"]
        assert (total["requests"], total["unfinished"]) == (70, 1)
        assert (total["prompt_tokens"], total["output_tokens"]) == (1630, 63 * 3 + 50)
        fill(tmp_path)


@pytest.mark.parametrize("seed", range(20))
def test_the_totals_do_not_depend_on_where_the_events_are_cut(seed):
    draw = random.Random(seed)
    bus = new_hub()
    generated = {}
    feed = bus.subscribe()
    for step in range(1, 150):
        t = 30.0 * step
        id = draw.choice([*generated, step])
        if id not in generated:
            generated[id] = 0
            bus.publish([ev.Arrived(t=t, id=id, prompt_tokens=id, max_tokens=999)])
            continue
        tokens = generated[id] = generated[id] + draw.randrange(5)
        ended = ev.Ended(
            t=t, id=id, outcome=draw.choice(ev.OUTCOMES), reason="stop", output_tokens=tokens
        )
        started = ev.Started(t=t, id=id)
        progress = (ev.ProgressRow(id, id, tokens),)
        bus.publish([event := draw.choice([started, ev.Progress(t=t, rows=progress), ended])])
        if event is ended:
            del generated[id]
    events = feed.take()
    request_log = RequestLog()
    right = defaultdict(UsageCounts)
    found = defaultdict(UsageCounts)
    for event in events:
        request_log.apply(event)
    for record in request_log.records():
        right[UsageKey.for_request(record.arrival, bus.header)].add_request(record)
    seq = 0
    for cut in (*sorted(draw.sample(range(len(events)), 4)), len(events)):
        fold = UsageAccumulator(bus.header, seq)
        for event in events[:cut]:
            fold.apply(event)
            if draw.random() < 0.1:
                fold.changes()
        for key, change in fold.changes().items():
            found[key].add(change)
        seq = fold.seq
    assert found == right


def test_a_day_of_any_zone_is_exact_and_each_command_says_from_when_it_has_data(tmp_path):
    record_run(tmp_path)
    fill(tmp_path)
    in_minutes = ("--since", "2025-01-31T12:07Z", "--until", "2025-01-31T12:38Z")
    assert usage(tmp_path, *in_minutes)["total"]["requests"] == 6
    first, second, *_ = sorted((tmp_path / "recordings").iterdir())
    first.unlink()
    # Midnight in Kathmandu is at 18:15 UTC, which is 75 requests into the run.
    assert usage(tmp_path, "--until", "2025-02-01T00:00+05:45")["total"]["requests"] == 75
    assert usage(tmp_path, "--since", "2025-02-01T00:00+05:45")["total"]["requests"] == 45
    rounded = cli("usage", "--state-dir", tmp_path, *in_minutes, "--json")
    assert rounded.json["total"]["requests"] == 9 and "quarter hour" in rounded.err
    early = cli("usage", "--state-dir", tmp_path, "--since", "2024-12-01")
    since = usage(tmp_path)["data_since"]
    assert datetime.fromisoformat(since).timestamp() == BEGAN
    assert since in early.out and since in early.err
    before = cli("usage", "--state-dir", tmp_path, "--since", "2024-11-01", "--until", "2024-12-01")
    assert "since 2024-11-01, until 2024-12-01, in 0 runs" in before.out and since in before.err
    assert since in cli("usage", "--state-dir", tmp_path, "--until", "2024-12-01").err
    since = cli("report", tmp_path, "--json").json["data_since"]
    assert datetime.fromisoformat(since).timestamp() > BEGAN + 1800
    assert since in SeekableRecording(second).warning
    for words in (
        ("report", tmp_path, "--since", "2025-01-01"),
        ("report", tmp_path, "--until", "2025-01-31T12:30Z"),
        ("report", second),
        ("explain", "#1", "--state-dir", tmp_path),
        ("compare", second, "--policies", "fifo"),
    ):
        assert since in cli(*words).err, words


def test_a_report_knows_of_a_run_that_expired_after_one_that_is_kept(tmp_path):
    for number in range(3):
        record_run(tmp_path, number, requests=5)
    fill(tmp_path)
    sorted((tmp_path / "recordings").iterdir())[1].unlink()
    since = cli("report", tmp_path, "--json").json["data_since"]
    assert datetime.fromisoformat(since).timestamp() > BEGAN + 86400


def test_a_record_that_is_removed_while_serving_is_written_again(tmp_path):
    record_run(state := tmp_path / "state", requests=5)
    bus = new_hub(1)
    writer = UsageWriter(state, print)
    writer.start(bus)
    serve(bus, range(3))
    state.rename(tmp_path / "gone")
    shutil.rmtree(tmp_path / "gone")
    serve(bus, range(3, 6))
    writer.close()
    assert usage(state)["total"]["requests"] == 11


def test_a_damaged_record_is_set_aside_and_a_newer_one_is_refused(tmp_path):
    record_run(tmp_path, requests=5)
    (path := tmp_path / USAGE_FILE_NAME).write_bytes(b"not a database" * 100)
    assert "Cannot read" in cli("usage", "--state-dir", tmp_path).err
    assert "damaged" in fill(tmp_path) and len(list(tmp_path.glob("*.damaged-*"))) == 1
    assert usage(tmp_path)["total"]["requests"] == 5
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    assert "Upgrade" in cli("usage", "--state-dir", tmp_path).err
    with pytest.raises(InferQueueError, match="Upgrade"):
        fill(tmp_path)


def test_version_1_opens_whole_and_can_be_added_to(tmp_path):
    shutil.copy(FORMATS / "usage-1.sqlite3", tmp_path / USAGE_FILE_NAME)
    found = usage(tmp_path)
    assert {name: use["requests"] for name, use in found["tenants"].items()} == dict.fromkeys(
        TENANTS, 10
    )
    assert {name: use["completed"] for name, use in found["models"].items()} == {"a": 15, "b": 12}
    total = found["total"]
    tokens = [total[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")]
    assert (tokens, total["service_s"]) == ([270, 108, 81], 27)
    assert total["refusals"] == {"rate_limit": 3}
    assert total["wait"] == pytest.approx({"mean": 77 / 27, "p50": 3, "p95": 6, "p99": 6, "max": 6})
    record_run(tmp_path, number=1, requests=5)
    fill(tmp_path)
    shutil.rmtree(tmp_path / "recordings")
    assert usage(tmp_path)["total"]["requests"] == 35


def test_a_named_recording_still_counts_after_it_is_moved_away(tmp_path):
    bus = new_hub()
    named = tmp_path / "named.jsonl"
    recorder = Recorder(bus, named, tmp_path / "recordings", False, Retention())
    serve(bus, range(5))
    recorder.close()
    fill(tmp_path)
    named.unlink()
    ran = cli("usage", "--state-dir", tmp_path, "--json")
    assert (ran.json["total"]["requests"], ran.err, fill(tmp_path)) == (5, "", "")
