"""Queueing, keys and faults over HTTP. The mock keeps the timing out of it."""

import json
import os
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from helpers import (
    FORMATS,
    cli,
    client_of,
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

from iq_console import commands
from iq_console.api import listener
from iq_console.config import load_config
from scheduler.core.events import OUTCOMES
from scheduler.errors import InferQueueError

CHAT = "/v1/chat/completions"
LONG = {"messages": user("Go on."), "max_tokens": 4000, "ignore_eos": True}
SHORT = {"messages": user("Hi."), "max_tokens": 2}


@pytest.fixture
def keyed(tmp_path, servers):
    def start(keys, extra="", **options):
        path = tmp_path / "config.toml"
        path.write_text(extra)
        secrets = [
            cli("key", tenant, "--config", path, *flags).out.strip() for tenant, *flags in keys
        ]
        return servers(config=load_config(path), **options), *secrets

    return start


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
    server = servers(slots=1, kv_tokens=100_000)
    if phase == "waiting":
        server.send(commands.Hold(True))
        until(lambda: server.runtime.hub.ledger.controls.held)
    prompt = {"messages": user("word " * 50_000)} if phase == "prefill" else {}
    with raw_request(server, LONG | prompt | {"stream": stream}):
        if phase == "paused":
            until(lambda: phases(server) == ["decode"])
            rival = submit(server.runtime, "Shorter.", 900, {"ignore_eos": True})
        until(lambda: phase in phases(server))
    until(lambda: totals(server)["cancelled"] == 1)
    if phase == "paused":
        server.runtime.cancel(rival.id, "test")
        rival.wait()
    pool = server.runtime.worker.scheduler.view.pool
    assert (pool.free, pool.host_cells) == (100_000, 0)


def test_a_waiting_stream_gets_headers_then_comments_then_its_expiry(servers):
    server = servers(slots=1, settings={"policy": "fifo", "queue_timeout_s": 2.5})
    with raw_request(server, LONG):
        until(lambda: live(server))
        lines = http(server, "POST", CHAT, json=SHORT | {"stream": True}).text.split("\n\n")
    assert (
        lines[0].startswith(":") and json.loads(lines[-2][5:])["error"]["code"] == "queue_timeout"
    )
    assert totals(server)["timed_out"] == 1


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
        server.runtime.hub.snapshot()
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
    feed = server.runtime.hub.subscribe()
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
    path, good = tmp_path / "c.toml", (FORMATS / "config-1.toml").read_text()
    path.write_bytes(good.replace("\n", "\r\n").encode("utf-16"))
    assert load_config(path) == config
    for old, new, named in (
        ("weight", "wieght", "wieght"),
        ("= 2", "= -2", "keys[0]"),
        ("version = 1", "version = 2", "Upgrade"),
        ("]]", "]", "line"),
    ):
        path.write_text(good.replace(old, new))
        ran = cli("serve", "--model", "mock", "--no-api", "--config", path)
        assert ran.status == 1 and named in ran.err


def test_metrics_parse_and_count_the_outcomes(servers):
    server = servers()
    http(server, "POST", CHAT, json=SHORT)
    http(server, "POST", CHAT, json={"messages": user("word " * 9000)})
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


def test_clients_that_stall_or_leave_hold_up_nobody_and_are_all_counted(servers, monkeypatch):
    monkeypatch.setattr(listener, "STALL_S", 1.0)
    server, draw = servers(settings={"max_queue": 20}), random.Random(0)
    host, port = server.runtime.hub.header.address.split(":")
    silent = socket.create_connection((host, int(port)), timeout=30)
    silent.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: local")
    stalled = [raw_request(server, LONG | {"stream": True}) for _ in range(4)]
    until(lambda: len(live(server)) == 4)
    assert http(server, "POST", CHAT, json=SHORT).status_code == 200
    crowd = [raw_request(server, LONG | {"stream": draw.random() < 0.5}) for _ in range(150)]
    until(lambda: totals(server)["rejected"] == 130)
    for connection in draw.sample(crowd + stalled, 154):
        connection.close()
    until(lambda: not live(server))
    assert totals(server)["offered"] == sum(totals(server)[outcome] for outcome in OUTCOMES) == 155
    with silent, pytest.raises((ConnectionResetError, EOFError)):
        raise EOFError if silent.recv(1) == b"" else AssertionError


def test_a_client_that_stops_reading_is_dropped(servers, monkeypatch):
    monkeypatch.setattr(listener, "STALL_S", 0.5)
    server = servers()
    monkeypatch.setattr(server.runtime.engine.codec, "pieces", [b"x" * 100_000] * 4096)
    with raw_request(server, LONG | {"stream": True}):
        until(lambda: totals(server)["cancelled"] == 1)


@pytest.mark.parametrize("fault", ["dead", "stuck"])
def test_a_lost_worker_turns_health_red_and_ends_every_client(servers, monkeypatch, fault):
    server, released = servers(slots=1), threading.Event()
    until(lambda: http(server, "GET", "/health").status_code == 200)

    def execute(plan):
        if fault == "stuck":
            released.wait(60)
        raise RuntimeError("injected")

    with ThreadPoolExecutor(2) as pool:
        asked = [pool.submit(http, server, "POST", CHAT, json=LONG) for _ in range(2)]
        until(lambda: len(live(server)) == 2)
        monkeypatch.setattr(server.runtime, "_stuck_after_s", 0.5)
        monkeypatch.setattr(server.runtime.engine, "execute", execute)
        assert [future.result().status_code for future in asked] == [500, 500]
    released.set()
    assert http(server, "GET", "/health").json()["status"] == "failed"
    assert http(server, "POST", CHAT, json=SHORT).status_code == 500
    assert totals(server)["offered"] == totals(server)["failed"] == 3


def test_a_dead_predictor_is_said_and_restarted_while_serving_goes_on(servers):
    server = servers()
    until(lambda: server.runtime.ready)
    statuses = server.runtime.hub.ledger.statuses
    os.kill(server.runtime.worker.predictor.pid, signal.SIGKILL)
    until(lambda: "prior" in statuses["predictor"].text and not statuses["predictor"].ok)
    assert http(server, "POST", CHAT, json=SHORT).status_code == 200
    until(lambda: statuses["predictor"].ok)


def test_a_slow_predictor_is_said_and_never_waited_for(servers, monkeypatch):
    monkeypatch.setattr("scheduler.predictors.link._SLOW_S", 0.2)
    server = servers()
    until(lambda: server.runtime.ready)
    statuses, pid = server.runtime.hub.ledger.statuses, server.runtime.worker.predictor.pid
    os.kill(pid, signal.SIGSTOP)
    assert http(server, "POST", CHAT, json=SHORT).status_code == 200
    until(lambda: "slow" in statuses["predictor"].text)
    os.kill(pid, signal.SIGCONT)
    until(lambda: statuses["predictor"].ok)


def test_a_full_disk_an_unwritable_state_and_a_clock_jump_do_not_stop_serving(
    servers, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    server = servers(state_dir=tmp_path / "file" / "state", record=type(tmp_path)("/dev/full"))
    monkeypatch.setattr("time.time", lambda: 1e9)
    reply = http(server, "POST", CHAT, json=SHORT).json()
    assert 0 <= reply["inferqueue"]["wait_s"] < 60
    statuses = server.runtime.hub.ledger.statuses
    assert (
        "No space left" in statuses["recording"].text
        and "Not a directory" in statuses["state"].text
    )


def test_a_stop_refuses_new_work_and_lets_the_rest_finish(servers):
    server = servers()
    running = submit(server.runtime, "Go on.", 150, {"ignore_eos": True})
    server.send(commands.Stop(60))
    until(lambda: server.runtime.hub.ledger.controls.draining)
    assert http(server, "POST", CHAT, json=SHORT).json()["error"]["code"] == "shutting_down"
    assert server.stopped.wait(60) and running.result.outcome == "completed"
    with pytest.raises(httpx.ConnectError):
        http(server, "GET", "/health")


def test_bench_counts_all_outcomes_and_compares_two_servers(servers):
    roomy, cramped = servers(), servers(slots=1, settings={"max_queue": 1})
    flags = ("--requests", 6, "--max-tokens", 60, "--ignore-eos", "--json")
    found = cli("bench", url_of(roomy), "--against", url_of(cramped), *flags).json
    (own,), (other,) = found["server"], found["against"]
    assert (found["source"], own["completed"], own["tokens"]) == ("mock", 6, 360)
    assert (other["completed"], other["rejected"], found["ratios"]["tokens"]["ratio"]) == (2, 4, 3)
    assert "ttft_mean" in cli("bench", url_of(roomy), "--requests", 2, "--max-tokens", 3).out
