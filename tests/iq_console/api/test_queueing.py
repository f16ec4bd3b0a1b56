"""Queueing and keys over HTTP. The mock keeps the timing out of it."""

import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from helpers import (
    CHAT,
    FORMATS,
    LONG,
    SHORT,
    cli,
    client_of,
    events_of,
    http,
    live,
    phases,
    raw_request,
    stop_server,
    submit,
    totals,
    until,
    url_of,
    user,
)
from prometheus_client.parser import text_string_to_metric_families

from iq_console.config.config_file import load_config
from iq_console.screen.state.event_sources import LiveSource
from iq_console.server import commands
from scheduler.core.events import OUTCOMES, Sample
from scheduler.errors import InferQueueError


def test_of_six_at_once_two_are_accepted_and_four_told_when_to_retry(servers):
    server = servers(slots=1, settings={"max_queue": 1})
    with ThreadPoolExecutor(6) as pool:
        asked = [pool.submit(http, server, "POST", CHAT, json=LONG) for _ in range(6)]
        until(lambda: sum(future.done() for future in asked) == 4)
        for record in live(server):
            server.send(commands.Cancel(record.arrival.id))
    responses = [future.result() for future in asked]
    assert sorted(response.status_code for response in responses) == [410] * 2 + [429] * 4
    assert all(int(r.headers["retry-after"]) >= 1 for r in responses if r.status_code == 429)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["waiting", "prefill", "decode", "paused"])
def test_a_client_that_leaves_is_cancelled_and_its_memory_freed(servers, phase, stream):
    server = servers(slots=1, kv_tokens=100_000, reuse=False)
    if phase == "waiting":
        server.send(commands.Hold(True))
        until(lambda: server.service.bus.request_log.controls.held)
    prompt = {"messages": user("word " * 50_000)} if phase == "prefill" else {}
    with raw_request(server, LONG | prompt | {"stream": stream}):
        if phase == "paused":
            until(lambda: phases(server) == ["decode"])
            rival = submit(server.service, "Shorter.", 900, {"ignore_eos": True})
        until(lambda: phase in phases(server))
    until(lambda: totals(server)["cancelled"] == 1)
    if phase == "paused":
        server.service.cancel(rival.id, "test")
        rival.wait()
    stop_server(server)
    last = events_of(server.service, Sample)[-1]
    assert (last.kv_running, last.kv_idle, last.kv_paused) == (0, 0, 0)


def test_a_waiting_stream_gets_headers_then_comments_then_its_expiry(servers):
    server = servers(slots=1, settings={"policy": "fifo", "queue_timeout_s": 2.5})
    with raw_request(server, LONG):
        until(lambda: live(server))
        lines = http(server, "POST", CHAT, json=SHORT | {"stream": True}).text.split("\n\n")
    assert (
        lines[0].startswith(":") and json.loads(lines[-2][5:])["error"]["code"] == "queue_timeout"
    )
    assert totals(server)["timed_out"] == 1


def test_a_long_queue_keeps_its_order_on_the_screen_and_every_position_in_the_api(servers):
    server = servers(settings={"policy": "sejf"})
    server.send(commands.Hold(True))
    until(lambda: server.service.bus.request_log.controls.held)
    screen = LiveSource(server)
    feed = server.service.bus.subscribe()
    ids = [submit(server.service, "Go.", 900 - i, {"ignore_eos": True}).id for i in range(400)]

    def shown():
        screen.advance()
        return [record.arrival.id for record in screen.dashboard.queue()]

    until(lambda: shown() == ids[::-1])
    feed.take()
    ids += [submit(server.service, "Go.", 2, {"ignore_eos": True}).id]
    until(lambda: shown() == ids[::-1])
    assert any(getattr(event, "head_only", False) for event in feed.take())
    with raw_request(server, LONG):
        until(lambda: len(live(server)) == 402)
        until(lambda: http(server, "GET", "/v1/queue").json()["data"][0]["position"] == 402)


def test_a_tenant_sees_and_cancels_only_its_own_requests(keyed):
    server, ann, bob = keyed([("ann",), ("bob",)], slots=1, settings={"policy": "fifo"})
    with raw_request(server, LONG, bob):
        until(lambda: live(server))
        with raw_request(server, LONG, ann):
            until(lambda: len(live(server)) == 2)
            (own,) = http(server, "GET", "/v1/queue", ann).json()["data"]
            assert (own["state"], own["position"], own["reason"]) == ("waiting", 1, "in turn")
            assert 0 < own["starts_in_s"][0] <= own["starts_in_s"][1]
            assert http(server, "DELETE", f"/v1/queue/{own['id']}", bob).status_code == 404
            assert http(server, "DELETE", f"/v1/queue/{own['id']}", ann).status_code == 200
            until(lambda: [record.arrival.tenant for record in live(server)] == ["bob"])


def test_keys_are_needed_and_never_stored_nor_is_a_clients_text(keyed, tmp_path):
    server, key = keyed([("ann", "--class", "interactive", "--weight", 2)])
    with pytest.raises(openai.AuthenticationError) as caught:
        client_of(server, "iq-wrong").models.list()
    assert "iq-wrong" not in str(caught.value)
    assert [http(server, "GET", path).status_code for path in ("/metrics", "/v1/queue")] == [
        401,
        401,
    ]
    with raw_request(server, LONG | {"messages": user("a secret plan")}, key):
        (record,) = until(lambda: [r for r in live(server) if r.answer])
        server.service.bus.publish_snapshot()
    assert (record.arrival.service_class, record.arrival.weight, record.arrival.text) == (
        "interactive",
        2,
        "a secret plan",
    )
    stop_server(server)
    stored = server.recorder.path.read_text() + (tmp_path / "config.toml").read_text()
    assert '"ann"' in stored and not any(text in stored for text in (key, "secret plan", "filler"))


def test_record_text_stores_it(servers):
    server = servers(record_text=True)
    http(server, "POST", CHAT, json=SHORT | {"messages": user("a public plan")})
    stop_server(server)
    assert all(text in server.recorder.path.read_text() for text in ("a public plan", "this is"))


def test_each_limit_gives_429_with_the_usual_headers(keyed):
    limits = [
        ("a", "--requests-per-minute", 2),
        ("b", "--tokens-per-minute", 30),
        ("c", "--concurrency", 1),
    ]
    server, by_requests, by_tokens, by_concurrency = keyed(limits)
    responses = [http(server, "POST", CHAT, by_requests, json=SHORT) for _ in range(3)]
    assert [(r.status_code, r.headers["x-ratelimit-remaining-requests"]) for r in responses] == [
        (200, "1"),
        (200, "0"),
        (429, "0"),
    ]
    assert 1 <= int(responses[-1].headers["retry-after"]) <= 30
    assert http(server, "POST", CHAT, by_tokens, json=LONG | {"max_tokens": 50}).status_code == 200
    with pytest.raises(openai.RateLimitError, match="30 tokens a minute"):
        client_of(server, by_tokens).chat.completions.create(model="m", **SHORT)
    with raw_request(server, LONG, by_concurrency):
        until(lambda: live(server))
        assert http(server, "POST", CHAT, by_concurrency, json=SHORT).status_code == 429
    until(lambda: totals(server)["rejected"] == 3)
    until(lambda: http(server, "POST", CHAT, by_concurrency, json=SHORT).status_code == 200)


@pytest.mark.parametrize("shared", [False, True])
def test_tenants_share_a_cache_only_when_configured(keyed, shared):
    server, ann, bob = keyed([("ann",), ("bob",)], f"share_cache = {str(shared).lower()}\n")
    body = SHORT | {"messages": user("the same long prompt " * 20)}
    usages = [http(server, "POST", CHAT, key, json=body).json()["usage"] for key in (ann, ann, bob)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [
        False,
        True,
        shared,
    ]


def test_user_headers_tell_people_apart_only_on_a_trusted_key(keyed):
    server, trusted, plain = keyed([("webui", "--trust-user-headers"), ("script",)])
    feed = server.service.bus.subscribe()
    for key in (trusted, plain):
        http(server, "POST", CHAT, key, {"X-OpenWebUI-User-Name": "Zo%C3%AB"}, json=SHORT)
    assert [event.tenant for event in feed.take() if hasattr(event, "tenant")] == [
        "webui/Zoë",
        "script",
    ]


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"host": "rebound.example"},
        {"sec-fetch-site": "cross-site"},
    ],
)
def test_a_web_page_cannot_use_a_keyless_server(servers, headers):
    server = servers()
    assert http(server, "POST", CHAT, headers=headers, json=SHORT).status_code == 403
    assert not totals(server)["offered"]


def test_listening_beyond_loopback_without_keys_is_refused(servers):
    with pytest.raises(InferQueueError, match="--allow-keyless"):
        servers(host="0.0.0.0")


def test_config_version_1_loads_and_mistakes_are_named(tmp_path):
    config = load_config(FORMATS / "config-1.toml")
    assert (config.keys[0].tenant, config.keys[0].concurrency, config.share_cache) == (
        "ide",
        2,
        True,
    )
    assert config.service_classes()["interactive"].first_token_s == 1.5
    path = tmp_path / "c.toml"
    good = (FORMATS / "config-1.toml").read_text()
    path.write_bytes(good.replace("\n", "\r\n").encode("utf-16"))
    assert load_config(path) == config
    for old, new, named in (
        ("weight", "wieght", "wieght"),
        ("= 2", "= -2", '`weight` in the [[keys]] entry "ide"'),
        ("version = 1", "version = 2", "Upgrade"),
        ("]]", "]", "line"),
    ):
        path.write_text(good.replace(old, new))
        ran = cli("serve", "--model", "mock", "--no-api", "--config", path)
        assert ran.status == 1 and named in ran.err


@pytest.mark.slow
def test_a_config_damaged_at_random_loads_or_gives_a_message(tmp_path):
    draw = random.Random(0)
    path = tmp_path / "c.toml"
    good = (FORMATS / "config-1.toml").read_bytes()
    values = [b"nan", b"inf", b"-1", b"0", b"1e999", b"true", b'""', b"[]", b"{}", b"1979-05-27"]
    values += [b"9" * 5000, b"[" * 5000, b"{a=" * 5000, b'"\\ud800"', b"\0", b"\xff", b"\n[keys]"]
    loaded = 0
    for _ in range(1500):
        at = draw.choice([found.end() for found in re.finditer(rb"= ", good)])
        at, end = draw.choice(
            [(at, good.index(b"\n", at)), sorted(draw.sample(range(len(good)), 2))]
        )
        path.write_bytes(good[:at] + draw.choice([*values, b"", draw.randbytes(3)]) + good[end:])
        try:
            config = load_config(path)
        except InferQueueError as error:
            assert str(path) in str(error) and len(str(error)) < 600
        else:
            loaded += 1
            assert config.version == 1
            assert all(0 < one.weight < math.inf for one in config.service_classes().values())
    assert 0 < loaded < 1500


def test_metrics_parse_and_count_the_outcomes(servers):
    server = servers()
    http(server, "POST", CHAT, json=SHORT)
    http(server, "POST", CHAT, json={"messages": user("word " * 17000)})
    until(lambda: totals(server)["rejected"])
    families = text_string_to_metric_families(http(server, "GET", "/metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert [samples["inferqueue_requests_total", outcome] for outcome in OUTCOMES] == [
        1,
        1,
        0,
        0,
        0,
    ]
    assert samples[("inferqueue_latency_seconds_count",)] == 1


def test_a_stop_refuses_new_work_and_lets_the_rest_finish(servers):
    server = servers()
    running = submit(server.service, "Go on.", 150, {"ignore_eos": True})
    server.send(commands.Stop(60))
    until(lambda: server.service.bus.request_log.controls.draining)
    assert http(server, "POST", CHAT, json=SHORT).json()["error"]["code"] == "shutting_down"
    assert server.stopped.wait(60) and running.result.outcome == "completed"
    with pytest.raises(httpx.ConnectError):
        http(server, "GET", "/health")


def test_bench_counts_all_outcomes_and_compares_two_servers(servers):
    roomy = servers()
    cramped = servers(slots=1, settings={"max_queue": 1})
    flags = ("--requests", 6, "--max-tokens", 60, "--ignore-eos", "--json")
    found = cli("bench", url_of(roomy), "--against", url_of(cramped), *flags).json
    (own,), (other,) = found["server"], found["against"]
    assert (found["source"], own["completed"], own["tokens"]) == ("mock", 6, 360)
    assert (other["completed"], other["rejected"], found["ratios"]["tokens"]["ratio"]) == (2, 4, 3)
    assert "ttft_mean" in cli("bench", url_of(roomy), "--requests", 2, "--max-tokens", 3).out
