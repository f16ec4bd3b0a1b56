"""What clients and the operator see when an upstream refuses, breaks, hangs or is replaced."""

import json
import math
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from helpers import CHAT, events_of, http, phases, raw_request, totals, until, user
from upstreams.real_servers import start_llama_server

from scheduler.core import events as ev
from scheduler.serving.requests import upstream_call
from scheduler.serving.upstream import upstream_replica
from scheduler.upstream import probe_session

KEY = "sk-of-the-upstream"


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch, no_predictor):
    monkeypatch.setattr(upstream_call, "_FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(upstream_call, "_LONGEST_PAUSE_S", 0.001)
    monkeypatch.setattr(upstream_replica, "_PROBE_INTERVAL_S", 0.1)
    monkeypatch.setattr(upstream_replica, "_PROBE_INTERVAL_WHILE_DOWN_S", 0.02)


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


def entry(*upstreams, name="tiny"):
    return f"[models.{name}]\nupstream = {json.dumps([one.url for one in upstreams])}\n"


def body(text="say 3", stream=False, model="tiny"):
    return {"model": model, "messages": user(text), "stream": stream}


def ask(server, *what, **fields):
    return http(server, "POST", CHAT, json=body(*what, **fields))


def is_whole(reply, tokens=3):
    return (
        reply.status_code == 200 and f"w{tokens - 1}" in reply.text and '"error"' not in reply.text
    )


def health(server):
    return http(server, "GET", "/health").json()


def ends(server):
    return events_of(server.service, ev.Ended)


def test_only_a_request_that_cannot_have_started_is_sent_again(
    stand_ins, start_with_models, monkeypatch
):
    monkeypatch.setattr(upstream_call, "_MAX_REFUSALS", 2)
    up = stand_ins("vLLM", key="stand-in")  # Its errors thus repeat its key.
    server = start_with_models(entry(up) + f"upstream_key = '{up.key}'\n")
    # Each row has the faults, whether it streams, and then the status and the number of sends.
    cases = [
        ((503, 429), False, 200, 3),
        ((503, 503, 503), True, 503, 3),
        (("disconnect",), True, 502, 1),
        (("disconnect",), False, 502, 1),
        ((502,), True, 502, 1),
        (("cut",), False, 502, 1),
        (("not_json",), False, 502, 1),
        (("redirect",), False, 502, 1),
        ((401,), True, 502, 1),
        ((400,), True, 400, 1),
        ((500,), False, 500, 1),
    ]
    monkeypatch.setattr(upstream_call, "_AT_ONCE_S", 0.0)
    for faults, stream, status, sends in cases:
        up.received.clear()
        up.fail_next(*faults)
        reply = ask(server, stream=stream)
        assert (reply.status_code, len(up.posts)) == (status, sends), (faults, reply.text)
        assert is_whole(reply) if status == 200 else reply.json()["error"]["message"]
        assert up.key not in reply.text
    assert ends(server)[-2].usage.prompt_tokens == 0

    for fault in ("cut", "end_early", "stream_error"):
        up.received.clear()
        up.fail_next(fault)
        text = ask(server, "say 5", stream=True).text
        assert (text.count("w0"), text.count('"error"'), len(up.posts)) == (1, 1, 1), text
        assert (ends(server)[-1].outcome, ends(server)[-1].output_tokens) == ("failed", 2)

    # What closes a connection at once, and still listens, is taken for a proxy with no server.
    monkeypatch.setattr(upstream_call, "_AT_ONCE_S", 90.0)
    for fault in ("disconnect", 502):
        up.fail_next(fault)
        assert is_whole(ask(server))
    up.fail_next(502, "disconnect")
    assert ask(server).status_code == 502
    assert len(ends(server)) == len(cases) + 6 and health(server)["status"] == "ok"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_kills_one_upstream_is_not_sent_to_the_other(
    stand_ins, start_with_models, monkeypatch, stream
):
    monkeypatch.setattr(upstream_call, "_AT_ONCE_S", 90.0)
    ups = [stand_ins("vLLM"), stand_ins("vLLM")]
    server = start_with_models(entry(*ups))
    for up in ups:
        up.kills_on = "poison"
    assert ask(server, "poison", stream=stream).status_code == 502
    assert is_whole(ask(server)) and [len(up.posts) for up in ups] == [1, 1]


@pytest.mark.model
def test_llama_server_is_sent_again_what_it_never_read_and_may_exit_on_sigterm(
    start_with_models, pool, monkeypatch, tmp_path, request
):
    monkeypatch.setattr(upstream_replica, "_HUNG_AFTER_S", math.inf)
    up = start_llama_server(tmp_path)
    request.addfinalizer(up.stop)
    server = start_with_models(entry(up))
    up.send_signal(signal.SIGSTOP)
    answer = pool.submit(http, server, "POST", CHAT, json=body() | {"max_tokens": 8000})
    until(lambda: phases(server) == ["prefill"])
    up.stop()
    up.start()
    with httpx.Client(base_url=up.url, trust_env=False) as direct:
        until(lambda: any(slot["is_processing"] for slot in direct.get("/slots").json()))
    up.send_signal(signal.SIGTERM)
    assert "upstream_lost" in answer.result().text


def test_requests_wait_for_an_upstream_that_is_down_and_then_loading(
    stand_ins, start_with_models, pool
):
    up = stand_ins("SGLang", slots=1)
    server = start_with_models(entry(up), slots=1)
    up.pause(after_steps=2)
    started = pool.submit(ask, server, "say 50", stream=True)
    until(lambda: phases(server) == ["decode"])
    waiting = [pool.submit(ask, server, stream=stream) for stream in (False, True)]
    until(lambda: len(phases(server)) == 3)

    up.stop()
    assert "upstream_lost" in started.result().text
    until(lambda: "connection refused" in health(server).get("reason", ""))
    assert http(server, "GET", "/health").status_code == 503
    assert not server.service.bus.request_log.statuses["upstream"].ok
    up.loading = True
    up.resume()
    up.start()
    until(lambda: health(server)["status"] == "loading")
    assert len(up.posts) == 1 and not any(one.done() for one in waiting)

    up.loading = False
    assert all(is_whole(one.result()) for one in waiting)
    assert len(up.posts) == 3 and health(server) == {"status": "ok", "source": "real"}
    assert server.service.bus.request_log.statuses["upstream"].ok


def test_a_client_that_leaves_cancels_its_request_upstream(stand_ins, start_with_models):
    up = stand_ins("vLLM")
    server = start_with_models(entry(up))
    for stream in (True, False):  # The first is timed, which gives the second its estimate.
        with raw_request(server, body("say 8000", stream)):
            until(lambda: up.engine.running)
            until(lambda: any(one.cost for one in events_of(server.service, ev.Sample)))
            until(lambda: up.engine.running[0].generated > 100)
        until(lambda: up.posts[-1].outcome == "cancelled" and not phases(server))
        end = ends(server)[-1]
        assert end.outcome == "cancelled" and end.output_tokens and end.usage.is_output_estimated


def test_an_upstream_that_hangs_is_given_up_and_the_other_takes_over(
    stand_ins, start_with_models, pool, monkeypatch
):
    monkeypatch.setattr(upstream_replica, "_HUNG_AFTER_S", 0.0)
    ups = [stand_ins("vLLM"), stand_ins("vLLM")]
    server = start_with_models(entry(*ups))
    for up in ups:
        up.pause(after_steps=2)
    started = pool.submit(ask, server, "say 50", stream=True)
    until(lambda: phases(server) == ["decode"])
    hung, other = sorted(ups, key=lambda up: not up.posts)
    other.resume()
    hung.freeze()
    with monkeypatch.context() as patch:
        patch.setattr(probe_session, "_REPLY_TIMEOUT_S", 0.3)
        hung.close_connections()
        assert "stopped replying" in started.result().text
    until(lambda: health(server)["status"] == "degraded")
    assert f"{hung.port} does not reply" in health(server)["reason"]
    assert is_whole(ask(server)) and len(other.posts) == 1
    hung.thaw()
    until(lambda: health(server)["status"] == "ok" and hung.posts[0].outcome == "cancelled")


def test_upstreams_come_and_go_beside_a_local_model(stand_ins, start, config, pool):
    old, new = stand_ins("vLLM"), stand_ins("SGLang")
    local = "[models.local]\nsource = 'mock'\n"
    config.write_text(local)
    server = start(model=None)
    log = server.service.bus.request_log
    config.write_text(local + entry(old))
    until(lambda: server.service.catalog.has_model("tiny"))
    old.pause(after_steps=1)
    running = pool.submit(ask, server, stream=True)
    until(lambda: old.engine.running)

    config.write_text(local + entry(new))
    until(lambda: server.service.upstream_info(f"127.0.0.1:{new.port}"))
    assert is_whole(ask(server)) and len(new.posts) == 1
    old.resume()
    assert is_whole(running.result())
    until(lambda: f"127.0.0.1:{old.port}" not in log.replicas)

    new.stop()
    until(lambda: health(server)["status"] == "degraded")
    stranded = pool.submit(ask, server)
    until(lambda: phases(server))
    assert http(server, "POST", CHAT, json=body(model="local") | {"max_tokens": 2}).is_success
    config.write_text(local + entry(new, name="other") + "[models.tiny]\nsource = 'mock'\n")
    assert "was changed" in stranded.result().text
    assert http(server, "POST", CHAT, json=body() | {"max_tokens": 2}).is_success
    stranded = pool.submit(ask, server, model="other")
    until(lambda: phases(server))
    config.write_text(local)
    assert stranded.result().status_code == 404
    until(lambda: health(server) == {"status": "ok", "source": "mock"})
    assert totals(server)["completed"] == 4


def test_requests_wait_until_the_config_has_the_upstreams_new_key(stand_ins, start, config, pool):
    up = stand_ins("vLLM", key=KEY)
    config.write_text(entry(up) + "upstream_key = 'an-older-one'\n")
    server = start(model=None)
    until(lambda: "refuses the API key" in health(server).get("reason", ""))
    waiting = pool.submit(ask, server)
    until(lambda: phases(server))
    config.write_text(entry(up) + f"upstream_key = '{KEY}'\n")
    assert is_whole(waiting.result()) and len(up.posts) == 1
    assert KEY not in repr(server.service.bus.subscribe().take())
