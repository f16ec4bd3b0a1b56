"""Requests for an upstream's model, on a server that has a local mock model too."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from helpers import CHAT, start_server, stop_server, until, user
from upstreams.stand_in_kinds import STAND_INS

from iq_console.config.config_file import hash_api_key, load_config

KEYS = {
    "ann": "",
    "bob": 'models = ["local"]',
    "cy": "concurrency = 2",
    "di": "tokens_per_minute = 6000",
    "ed": "tokens_per_day = 2000",
    "flo": "tokens_per_minute = 2000",
}


@pytest.fixture(scope="module")
def upstreams():
    both = STAND_INS["vLLM"](key="upstream-secret").start(), STAND_INS["other"]().start()
    yield both
    for upstream in both:
        upstream.stop()


@pytest.fixture(scope="module")
def server(upstreams, tmp_path_factory):
    vllm, other = upstreams
    path = tmp_path_factory.mktemp("forwarding") / "config.toml"
    text = f"""
        [models.far]
        upstream = "{vllm.url}"
        upstream_key = "upstream-secret"
        [models.plain]
        upstream = "{other.url}"
        [models.local]
        source = "mock"
    """
    for name, limits in KEYS.items():
        text += f'[[keys]]\ntenant = "{name}"\nsha256 = "{hash_api_key(f"iq-{name}")}"\n{limits}\n'
    path.write_text(text)
    server = start_server(
        None, config=load_config(path), config_file=path, state_dir=path.parent / "state"
    )
    until(lambda: server.service.health == "ok")
    yield server
    stop_server(server)


@pytest.fixture
def vllm(upstreams):
    upstreams[0].received.clear()
    return upstreams[0]


@pytest.fixture
def client(server):
    with httpx.Client(base_url=server.service.bus.header.url, trust_env=False, timeout=60) as http:
        http.headers["authorization"] = "Bearer iq-ann"
        yield http


def chat(text="Hi", **fields):
    return {"model": "far", "messages": user(text), **fields}


def events(text):
    lines = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
    return [json.loads(line) for line in lines]


def test_unknown_fields_go_on_and_the_clients_headers_do_not(client, vllm):
    headers = {"x-vllm-priority": "-9", "cookie": "a=b", "anthropic-beta": "tools"}
    reply = client.post(CHAT, json=chat(novel={"a": [1.5]}), headers=headers)
    (sent,) = vllm.posts
    assert (sent.body["model"], sent.body["novel"]) == ("tiny", {"a": [1.5]})
    assert {name.lower() for name in sent.headers} & set(headers) == {"anthropic-beta"}
    assert "iq-ann" not in repr(sent.headers)
    assert (reply.json()["model"], reply.json()["id"]) == ("far", reply.headers["x-request-id"])
    assert "x-wait-seconds" in reply.headers


def test_a_local_model_is_still_answered_here(client, vllm):
    assert client.post(CHAT, json=chat(model="local", max_tokens=2)).json()["inferqueue"]
    assert not vllm.posts


def test_a_local_handler_never_prepares_a_request_for_an_upstreams_model(client, server, vllm):
    # Such a handler does not read "Model", and so takes the first model, which is vLLM's.
    assert client.post(CHAT, json={"Model": "local", "messages": user("Hi")}).status_code == 400
    assert server.service.health == "ok" and not vllm.posts


def test_a_request_with_no_model_passes_over_upstreams_that_lack_its_route(client, upstreams):
    client.post("/completion", json={"prompt": "Hi"})
    assert upstreams[1].posts[-1].path == "/completion"


def test_the_flex_tier_is_the_batch_class(client):
    reply = client.post(CHAT, json=chat(service_tier="flex"))
    assert reply.headers["x-inferqueue-class"] == "batch"


@pytest.mark.parametrize(
    "body", ['{"model": "far"}', '{"model": "local", "model": "far"}', '{"Model": "far"}']
)
def test_a_keys_list_of_models_holds(client, vllm, body):
    reply = client.post(CHAT, content=body, headers={"authorization": "Bearer iq-bob"})
    assert reply.status_code == 404
    assert not vllm.posts


@pytest.mark.parametrize(
    ("path", "model"), [("/api/chat", "far"), ("/infill", "far"), ("/v1/messages", "plain")]
)
def test_a_route_that_the_upstream_lacks_is_named(client, path, model):
    reply = client.post(path, json=chat(model=model, max_tokens=2))
    assert reply.status_code == 404
    assert f"has no route {path}" in reply.text


def test_a_route_that_needs_no_queue_is_answered_while_the_queue_is_held(client, server, vllm):
    server.service.set_controls(held=True)
    try:
        reply = client.post("/tokenize", json={"model": "far", "prompt": "one two"})
    finally:
        server.service.set_controls(held=False)
    assert len(reply.json()["tokens"]) == 2
    assert client.post("/api/show", json={"model": "far"}).status_code == 200


def test_a_body_that_python_cannot_decode_is_tokenized_as_it_came(client, vllm):
    body = b'{"model":"far","prompt":"a","x":1e999}'
    client.post("/tokenize", content=body)
    assert vllm.posts[0].raw == body.replace(b"far", b"tiny")


def test_an_upstreams_refusal_of_a_stream_keeps_its_status(client):
    reply = client.post(CHAT, json=chat("word " * 9000, stream=True))
    assert reply.status_code == 400
    assert "8192" in reply.json()["error"]["message"]


def test_a_waiting_stream_is_told_its_place_and_gets_a_later_refusal_as_a_chunk(client, server):
    server.service.set_controls(held=True)
    try:
        with client.stream("POST", CHAT, json=chat("word " * 9000, stream=True)) as reply:
            lines = reply.iter_lines()
            assert json.loads(next(lines).removeprefix(": waiting"))["queue"]["position"] == 1
            server.service.set_controls(held=False)
            (error,) = events("\n".join(lines))
    finally:
        server.service.set_controls(held=False)
    assert "8192" in error["error"]["message"]


def test_a_stream_that_the_upstream_cuts_ends_in_an_error(client, vllm):
    vllm.fail_next("cut")
    *answer, last = events(client.post(CHAT, json=chat(stream=True)).text)
    assert answer[0]["model"] == "far"
    assert last["error"]["code"] == "upstream_lost"
    assert len(vllm.posts) == 1


def test_each_of_several_answers_counts_against_a_keys_concurrency(client, vllm):
    client.headers["authorization"] = "Bearer iq-cy"
    assert client.post(CHAT, json=chat(n=3)).status_code == 429
    assert client.post(CHAT, json=chat(n=17)).status_code == 400
    vllm.pause()
    with ThreadPoolExecutor() as pool:
        try:
            both = pool.submit(client.post, CHAT, json=chat(n=2))
            until(lambda: vllm.posts)
            assert client.post(CHAT, json=chat()).status_code == 429
        finally:
            vllm.resume()
        assert len(both.result().json()["choices"]) == 2
    assert client.post(CHAT, json=chat(n=2)).status_code == 200


@pytest.mark.parametrize("tenant", ["ed", "flo"])
def test_several_answers_must_fit_a_rate_limit_and_a_budget(client, vllm, tenant):
    client.headers["authorization"] = f"Bearer iq-{tenant}"
    client.post(CHAT, json=chat("say 300"))  # A rate limit that is wholly unused admits anything.
    assert client.post(CHAT, json=chat(n=16, max_tokens=500, ignore_eos=True)).status_code == 429
    assert len(vllm.posts) == 1


def test_the_rate_limit_is_charged_by_the_upstreams_count(client):
    client.headers["authorization"] = "Bearer iq-di"
    reply = client.post(CHAT, json=chat("x" * 8000))  # The stand-in counts this as one token.
    assert int(reply.headers["x-ratelimit-remaining-tokens"]) > 5900
