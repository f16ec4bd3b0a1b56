"""An upstream's counts replace the estimates in every total, and what it did not tell is marked."""

import csv
import time
from datetime import date

import pytest
from helpers import cli
from msgspec.structs import replace
from samples.event_samples import new_bus
from scraped_metrics import Scraped

from iq_console.reports.log_lines import request_log_line
from scheduler.core import events as ev
from scheduler.core.settings import ModelSettings, Settings
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.prometheus_metrics import PrometheusMetrics
from scheduler.telemetry.recordings.recorder import Recorder, Retention
from scheduler.telemetry.recordings.request_index import RequestIndex
from scheduler.telemetry.request_log import RequestLog
from scheduler.telemetry.usage.live_writer import UsageWriter
from scheduler.telemetry.usage.token_meter import TokenMeter

# Each request is estimated at 100 prompt tokens, 50 of them cached, and 30 output tokens. It ends
# with 20 output tokens, and with its tenant's usage.
USAGES = {
    "told": ev.UpstreamUsage(60, 8),
    "no-cache": ev.UpstreamUsage(60),
    "untold": ev.UpstreamUsage(is_output_estimated=True),
    "cut": None,
    "refused": ev.UpstreamUsage(0, 0),
}
# These are each one's prompt, cached and estimated tokens, and which of its counts are estimates.
EXPECTED = {
    "told": (60, 8, 0, ""),
    "no-cache": (60, 30, 0, "cached"),
    "untold": (100, 50, 120, "prompt cached output"),
    "cut": (100, 50, 120, "prompt cached output"),
    "refused": (0, 0, 0, ""),
}


def upstream_bus(run="20260101T000000-abcdef"):
    models = tuple(ModelSettings(name=name, upstreams=("up:1",)) for name in ("a", "b"))
    return EventBus(replace(new_bus(run, time.time()).header, settings=Settings(models=models)))


def publish_starts(bus):
    for id, tenant in enumerate(USAGES, start=1):
        who = {"tenant": tenant, "model": "b", "request_id": f"chatcmpl-{id:024}"}
        bus.publish(
            [
                ev.Arrived(t=1, id=id, prompt_tokens=100, max_tokens=99, forwarded=True, **who),
                ev.Started(t=1, id=id, cached_tokens=50, replica="up:1"),
                ev.Progress(t=2, rows=(ev.ProgressRow(id, 130, 30),)),
            ]
        )


def publish_ends(bus):
    end = ev.Ended(t=3, id=0, outcome="completed", reason="stop", output_tokens=20, replica="up:1")
    bus.publish([replace(end, id=id, usage=one) for id, one in enumerate(USAGES.values(), start=1)])


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    """A state directory whose usage record has stored the estimates, and then the corrections."""
    state = tmp_path_factory.mktemp("state")
    bus = upstream_bus()
    writer = UsageWriter(state, print)
    writer.start(bus)
    recorder = Recorder(bus, None, state / "recordings", False, Retention())
    publish_starts(bus)
    writer.read_other_runs()  # This waits for a commit.
    assert cli("usage", "--state-dir", state, "--json").json["total"]["estimated_tokens"] == 650
    publish_ends(bus)
    writer.close()
    recorder.close()
    return state


def test_usage_and_the_report_have_the_true_counts_and_say_how_much_is_estimated(state):
    usage = cli("usage", "--state-dir", state, "--json").json
    report = cli("report", "--state-dir", state, "--json").json
    assert list(usage["models"]) == ["b"]
    for tenant, (prompt, cached, estimated, kinds) in EXPECTED.items():
        for totals in (usage["tenants"][tenant], report["tenants"][tenant]):
            names = ("prompt_tokens", "cached_tokens", "estimated_tokens", "cache_estimates")
            assert [totals[name] for name in names] == [prompt, cached, estimated, bool(kinds)]
    text = " ".join(cli("usage", "--state-dir", state).out.split())
    assert "told 1 0 0 60 13% 20" in text and "no-cache 1 0 0 60 ~50% 20" in text
    assert "untold 1 0 0 ~100 ~50% ~20" in text and "240 of the prompt and output" in text
    rows = csv.DictReader(cli("usage", "--state-dir", state, "--csv", "-").out.splitlines())
    assert sum(int(row["estimated_tokens"]) for row in rows) == 240


def test_each_request_names_its_estimates(state, tmp_path):
    cli("report", "--state-dir", state, "--csv", tmp_path / "requests.csv")
    rows = list(csv.DictReader((tmp_path / "requests.csv").read_text().splitlines()))
    index = RequestIndex(state / "recordings")
    index.refresh()
    for row, (tenant, (prompt, cached, _, kinds)) in zip(rows, EXPECTED.items(), strict=True):
        cells = (int(row["prompt_tokens"]), int(row["cached_tokens"]), row["estimated"])
        assert cells == (prompt, cached, kinds)
        (listed,) = index.requests_since(tenant, 0)
        assert listed.first.prompt_tokens == prompt
    assert cli("explain", 2, "--state-dir", state, "--json").json["estimated"] == ["cached"]
    assert "estimate" not in cli("explain", 1, "--state-dir", state).out
    assert "got an estimated 20" in " ".join(cli("explain", 3, "--state-dir", state).out.split())


def test_the_next_runs_budgets_read_the_true_counts_and_the_estimates(state):
    bus = upstream_bus("20260101T000001-abcdef")
    writer = UsageWriter(state, print)
    writer.start(bus)
    writer.close()
    day = date.fromisoformat(cli("usage", "--state-dir", state, "--json").json["data_since"][:10])
    for tenant, (prompt, _, estimated, _) in EXPECTED.items():
        assert writer.meter.used(tenant, day).month == prompt + 20
        assert writer.meter.used(tenant, day, only_estimates=True).month == estimated


def test_no_counter_keeps_an_estimate_that_was_too_high():
    bus = upstream_bus()
    metrics = PrometheusMetrics(bus)
    publish_starts(bus)
    metrics.update()
    publish_ends(bus)
    scraped = Scraped(metrics.render().decode())
    assert scraped.by("prompt_tokens_total", "source") == {"computed": 182, "pool": 138}
    assert scraped.sum("output_tokens_total") == 100
    estimated = {"prompt": 200, "cached": 130, "output": 40}
    assert scraped.by("estimated_tokens_total", "kind") == estimated


def test_the_log_line_keeps_its_numbers_plain_and_lists_the_estimates():
    bus = upstream_bus()
    subscription = bus.subscribe()
    publish_starts(bus)
    publish_ends(bus)
    log = RequestLog()
    for event in subscription.take():
        log.apply(event)
    told, no_cache, *_ = map(request_log_line, log.ended)
    assert "prompt=60 cached=8 output=20 " in told and "estimated" not in told
    assert "prompt=60 cached=30 output=20 " in no_cache and " estimated=cached" in no_cache


def test_a_request_that_no_upstream_started_has_used_no_tokens():
    bus = upstream_bus()
    meter = TokenMeter(bus)
    publish_starts(bus)
    retry = ev.Paused(t=2, id=1, reason="replica", kept="recompute", generated=0, cost_s=0)
    bus.publish([retry, ev.Ended(t=3, id=1, outcome="timed_out", reason="queue_timeout")])
    meter.catch_up()
    assert meter.used("told", meter.today()).month == 0
    assert meter.used("untold", meter.today()).month == 130
