"""Rate limits and quotas: a key's use counts from its first byte, and harms no other key."""

import random
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import openai
import pytest
from helpers import (
    CHAT,
    LONG,
    SHORT,
    client_of,
    http,
    live,
    raw_request,
    stop_server,
    totals,
    until,
    url_of,
    user,
)
from msgspec.structs import replace

from benchmarks.harness.misbehaving_client import FLOODS, MisbehavingClient, chat_body, misbehaving
from benchmarks.synthetic_models import architectures
from iq_console.api import http_server
from iq_console.api.access import rate_limits, tenant_threads
from scheduler.errors import RequestError
from workloads.analysis.load_recorded_run import RecordedRun

pytestmark = pytest.mark.usefixtures("no_predictor")


def send_partial_body(server, key, sent, length=4_000_000, person=""):
    """Return a socket that has declared a body of `length` bytes, and has sent only `sent`."""
    host, port = server.service.bus.header.address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=60)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n"
    if person:
        head += f"X-OpenWebUI-User-Name: {person}\r\n"
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode() + sent)
    return connection


def add_endless_request(add_request, request_id, task):
    """Wrap the engine's `add_request`, so that answers never end and the API does not know it."""
    add_request(request_id, replace(task, sampling=replace(task.sampling, ignore_eos=True)))


@pytest.mark.model
@pytest.mark.slow
def test_a_key_gets_its_fair_share_while_another_floods_the_server_in_every_way(keyed, tmp_path):
    path = architectures.write_random_model(tmp_path / "m.gguf", architectures.full_attention())
    keys = [("rogue", "--trust-user-headers", "--tokens-per-minute", 10**7), ("own",)]
    server, bad, own = keyed(keys, model=str(path), threads=1, settings={"max_queue": 32})
    rogue = MisbehavingClient(url_of(server), bad, random.Random(0))

    requests = 40
    tokens_each = 60

    def ask(number):
        body = chat_body(f"{number} Hi.", tokens_each, ignore_eos=True)
        return http(server, "POST", CHAT, own, json=body).status_code

    with misbehaving(rogue, *FLOODS), ThreadPoolExecutor(4) as pool:
        until(lambda: rogue.statuses[429] and rogue.statuses[400])
        assert Counter(pool.map(ask, range(requests))) == {200: requests}
    stop_server(server)
    run = RecordedRun.read(server.recorder.path)
    ours = [record for record in run.records if record.arrival.tenant == "own"]
    began_s = ours[0].arrival.t
    ended_s = max(record.end.t for record in ours)
    meanwhile = sum(r.generated for r in run.records if began_s < r.end.t <= ended_s)
    # A key's fair share is a fifth, against a trusted key that has four people or more.
    own_tokens = requests * tokens_each
    assert own_tokens / meanwhile > 0.18 and meanwhile > own_tokens


def test_a_burst_exceeds_the_token_rate_limit_by_about_one_request(keyed):
    server, key = keyed([("a", "--tokens-per-minute", 500)])
    body = LONG | {"max_tokens": 250}
    with ThreadPoolExecutor(60) as pool:
        replies = list(pool.map(lambda _: http(server, "POST", CHAT, key, json=body), range(60)))
    served = sum(reply.json()["usage"]["total_tokens"] for reply in replies if reply.is_success)
    assert 500 <= served <= 500 + 260 and {r.status_code for r in replies} == {200, 429}


def test_max_tokens_that_go_unused_cause_no_rejections(keyed):
    server, key = keyed([("a", "--tokens-per-minute", 4000)])
    body = {"messages": user("Hi."), "stop": "filler"}
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda _: http(server, "POST", CHAT, key, json=body), range(6))
        assert {reply.status_code for reply in replies} == {200}


def test_one_persons_long_answer_and_unfinished_bodies_hold_up_no_other(keyed):
    server, key = keyed([("web", "--trust-user-headers", "--tokens-per-minute", 4000)])
    bob = {"X-OpenWebUI-User-Name": "bob"}
    large = SHORT | {"padding": "x" * 100_000}
    with ExitStack() as held:
        for _ in range(20):
            held.enter_context(send_partial_body(server, key, b" " * 100_000, person="ann"))
        server.engine.add_request = partial(add_endless_request, server.engine.add_request)
        held.enter_context(raw_request(server, {"messages": user("Go on.")}, key))
        until(lambda: live(server))
        assert http(server, "POST", CHAT, key, bob, json=large).status_code == 200
        assert len(live(server)) == 1


def test_many_answers_to_one_request_must_fit_the_limit_too(keyed):
    server, key = keyed([("a", "--tokens-per-minute", 1000)])
    assert http(server, "POST", CHAT, key, json=LONG | {"max_tokens": 50}).status_code == 200
    body = LONG | {"max_tokens": 100, "n": 16}
    assert http(server, "POST", CHAT, key, json=body).status_code == 429


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_answer_is_charged_as_it_grows(keyed, stream):
    server, key = keyed([("a", "--tokens-per-minute", 60)])
    server.engine.add_request = partial(add_endless_request, server.engine.add_request)
    with raw_request(server, {"messages": user("Go on."), "stream": stream}, key):
        until(lambda: any(record.generated > 150 for record in live(server)))
        refusal = http(server, "POST", CHAT, key, json=SHORT)
        assert "60 tokens a minute" in refusal.text and int(refusal.headers["retry-after"]) > 30


def test_the_open_connections_of_rejected_requests_shut_nobody_out(keyed, monkeypatch):
    monkeypatch.setattr(http_server, "_MAX_CONNECTIONS", 40)
    server, ann, bob = keyed([("ann", "--concurrency", 1), ("bob",)])
    with ExitStack() as held:
        held.enter_context(send_partial_body(server, ann, b"{"))
        until(lambda: http(server, "POST", CHAT, ann, json=SHORT).status_code == 429)
        for _ in range(60):
            assert b" 429 " in held.enter_context(send_partial_body(server, ann, b"{")).recv(100)
        assert http(server, "POST", CHAT, bob, json=SHORT).status_code == 200


def test_a_body_counts_from_its_first_byte_and_its_time_as_waiting(keyed):
    server, key = keyed([("a", "--concurrency", 1, "--requests-per-minute", 100)])
    body = b'{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}'
    with send_partial_body(server, key, body[:9], len(body)) as slow:
        until(lambda: http(server, "POST", CHAT, key, content=b"?").status_code == 429)
        first_s = server.service.bus.now()
        until(lambda: server.service.bus.now() > first_s + 0.3)
        slow.sendall(body[9:])
        assert b" 200 " in slow.recv(100)
    until(lambda: totals(server)["completed"])
    left = [http(server, "POST", CHAT, key, content=b"?").status_code for _ in range(150)]
    assert left[:80] == [400] * 80 and 429 in left[80:]
    stop_server(server)
    (record,) = (r for r in RecordedRun.read(server.recorder.path).records if r.generated)
    assert record.wait_s > 0.3


def test_a_keys_large_bodies_wait_for_their_turn_and_small_ones_do_not(keyed, monkeypatch):
    monkeypatch.setattr(tenant_threads, "_LARGE_BODY_WAIT_S", 0.3)
    server, ann, bob = keyed([("ann",), ("bob",)])
    large = SHORT | {"padding": "x" * 100_000}
    with ExitStack() as held:
        for _ in range(tenant_threads.MAX_LARGE_BODIES):
            held.enter_context(send_partial_body(server, ann, b" " * 100_000))
        until(lambda: http(server, "POST", CHAT, ann, json=large).status_code == 429)
        assert http(server, "POST", CHAT, ann, json=SHORT).status_code == 200
        assert http(server, "POST", CHAT, bob, json=large).status_code == 200
    until(lambda: http(server, "POST", CHAT, ann, json=large).status_code == 200)


def test_nobody_waits_for_another_keys_tokenizing(keyed, monkeypatch):
    server, ann, bob = keyed([("ann",), ("bob",)])
    codec = server.engine.codec
    stuck = threading.Event()
    released = threading.Event()
    encode = codec.encode

    def slow(text):
        if "slow" in text:
            stuck.set()
            released.wait(60)
        return encode(text)

    monkeypatch.setattr(codec, "encode", slow)
    with ThreadPoolExecutor(8) as pool:
        body = SHORT | {"messages": user("slow")}
        asked = [pool.submit(http, server, "POST", CHAT, ann, json=body) for _ in range(8)]
        assert stuck.wait(60) and http(server, "POST", CHAT, bob, json=SHORT).status_code == 200
        assert not live(server) and not any(future.done() for future in asked)
        released.set()
        assert {future.result().status_code for future in asked} == {200}


def test_a_flood_of_rejections_is_delayed_only_while_others_are_busy(monkeypatch):
    monkeypatch.setattr(rate_limits.time, "monotonic", lambda: 0.0)
    limiter = rate_limits.RateLimiter(None)
    assert not any(limiter.rejection_delay_s(others_busy=False) for _ in range(2000))
    delays = [limiter.rejection_delay_s(others_busy=True) for _ in range(600)]
    assert delays == pytest.approx([n / 10 for n in range(1, 501)] + [0] * 100)


def test_a_request_that_the_service_refuses_at_the_last_moment_holds_no_limit(keyed, monkeypatch):
    def refuse(*_):
        raise RequestError("The model has just been replaced.", "model")

    server, key = keyed([("a", "--concurrency", 2, "--tokens-per-minute", 600)])
    body = LONG | {"max_tokens": 250, "n": 2}
    with monkeypatch.context() as patch:
        patch.setattr(server.service, "submit", refuse)
        assert http(server, "POST", CHAT, key, json=body).status_code == 400
    assert http(server, "POST", CHAT, key, json=SHORT | {"n": 2}).status_code == 200


def test_each_limit_gives_429_with_the_usual_headers(keyed):
    limits = [
        ("a", "--requests-per-minute", 2),
        ("b", "--tokens-per-minute", 30),
        ("c", "--concurrency", 1),
    ]
    server, by_requests, by_tokens, by_concurrency = keyed(limits)
    responses = [http(server, "POST", CHAT, by_requests, json=SHORT) for _ in range(3)]
    remaining = [(r.status_code, r.headers["x-ratelimit-remaining-requests"]) for r in responses]
    assert remaining == [(200, "1"), (200, "0"), (429, "0")]
    assert 1 <= int(responses[-1].headers["retry-after"]) <= 30
    assert http(server, "POST", CHAT, by_tokens, json=LONG | {"max_tokens": 50}).status_code == 200
    with pytest.raises(openai.RateLimitError, match="30 tokens a minute"):
        client_of(server, by_tokens).chat.completions.create(model="m", **SHORT)
    with raw_request(server, LONG, by_concurrency):
        until(lambda: live(server))
        assert http(server, "POST", CHAT, by_concurrency, json=SHORT).status_code == 429
    until(lambda: totals(server)["rejected"] == 3)
    until(lambda: http(server, "POST", CHAT, by_concurrency, json=SHORT).status_code == 200)


def test_an_answer_with_a_high_limit_reserves_only_a_typical_answers_tokens(keyed):
    server, key = keyed([("a", "--tokens-per-minute", 1500)])
    body = {"messages": user("Hi"), "max_tokens": 32_000, "n": 3, "stop": "mock"}
    assert http(server, "POST", CHAT, key, json=body).status_code == 200
