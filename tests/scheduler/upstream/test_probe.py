"""A probe tells which server an upstream is, or why it cannot be used."""

import asyncio
import socket

import httpx
import pytest
from aiohttp import web

from scheduler.core.upstream.concurrency_limit import UpstreamLoad
from scheduler.upstream import probe_session
from scheduler.upstream.address import UpstreamAddress
from scheduler.upstream.probe import probe, probe_blocking
from scheduler.upstream.probe_load import read_load
from scheduler.upstream.probe_session import UpstreamError, open_session
from scheduler.upstream.server_info import UpstreamInfo, UpstreamModel

KEY = "the-upstreams-key"


async def describe(address, busy=(), previous=None):
    async with open_session(address) as session:
        info = await probe(session, address, previous)
        return info, await read_load(session, address, info, busy)


def describe_replies(replies, busy=(), asked=None, previous=None):
    """Probes a server with these replies by path. A reply is JSON, bytes, or a web response."""

    async def handle(request):
        if asked is not None:
            asked.append(request.path_qs)
        reply = replies.get(request.path, web.Response(status=404))
        if isinstance(reply, web.Response):
            return reply
        return web.Response(body=reply) if isinstance(reply, bytes) else web.json_response(reply)

    async def run():
        loop = asyncio.get_running_loop()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            async with await loop.create_server(web.Server(handle), sock=listener):
                return await describe(UpstreamAddress(url, KEY), busy, previous)

    return asyncio.run(run())


def listing(owner, **fields):
    return {"data": [{"id": "m", "owned_by": owner, **fields}]}


def test_llama_server_tells_its_slots_and_how_many_are_busy(llama_server):
    address = UpstreamAddress(llama_server.url)
    body = {"prompt": "a", "stream": True, "ignore_eos": True}
    with httpx.stream("POST", f"{address.url}/completion", json=body, trust_env=False) as answer:
        parts = answer.iter_bytes()
        next(parts)
        info, loads = asyncio.run(describe(address, ["tiny"]))
    assert info.kind == "llama-server"
    assert info.models == (
        UpstreamModel(name="tiny", context_tokens=8192, kv_tokens=16384, slots=2),
    )
    assert loads == {"tiny": UpstreamLoad(running=1)}


def test_ollama_tells_its_models_and_which_are_loaded(ollama_server):
    address = UpstreamAddress(ollama_server.url)
    httpx.post(f"{address.url}/api/generate", json={"model": "tiny"}, timeout=60).raise_for_status()
    info, loads = asyncio.run(describe(address))
    assert loads["tiny:latest"] == UpstreamLoad(is_loaded=True)
    assert (info.kind, info.version) == ("Ollama", "0.24.0")
    assert UpstreamModel(name="tiny:latest", context_tokens=8192) in info.models


@pytest.mark.parametrize(
    ("kind", "kv_tokens", "slots", "waiting"),
    [("vLLM", 4096, 0, 0), ("SGLang", 4096, 3, 0), ("other", 0, 0, None)],
)
def test_the_other_kinds_are_told_apart(stand_ins, monkeypatch, kind, kv_tokens, slots, waiting):
    server = stand_ins(kind, key=KEY, slots=3, kv_tokens=4096)
    proxy = stand_ins("other")
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.delenv("no_proxy", raising=False)
    info, loads = asyncio.run(describe(UpstreamAddress(server.url, KEY)))
    assert (info.kind, info.models[0].kv_tokens, info.models[0].slots) == (kind, kv_tokens, slots)
    assert loads["tiny"].waiting == waiting
    assert not server.posts
    assert not proxy.received


def test_an_older_vllms_engines_are_added_up():
    metrics = b"".join(
        b"""vllm:num_requests_running{engine="%d",model_name="a} b"} 3.0
vllm:num_requests_waiting{model_name="m"} 1.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 1.0
vllm:gpu_cache_usage_perc{model_name="m"} 2.5e-01
vllm:kv_cache_usage_perc{model_name="m"} NaN
vllm:num_preemptions_total{model_name="m"} 1.5e+06
vllm:num_preemptions_created{model_name="m"} 1.7e+09
vllm:cache_config_info{block_size="16",num_gpu_blocks="100",num_gpu_blocks_override="None"} 1.0
"""
        % engine
        for engine in range(2)
    )
    info, loads = describe_replies({"/v1/models": listing("vllm"), "/metrics": metrics})
    assert info.models[0].kv_tokens == 3200
    assert loads["m"] == UpstreamLoad(running=6, waiting=2, kv_used=0.25, preemptions=3_000_000)


def test_an_older_sglang_is_read_by_its_older_routes():
    info, loads = describe_replies(
        {
            "/v1/models": listing("sglang"),
            "/get_server_info": {"max_running_requests": 12, "api_key": KEY},
            "/get_load": [{"num_reqs": 5, "num_waiting_reqs": 2}],
        }
    )
    assert (info.models[0].slots, loads["m"]) == (12, UpstreamLoad(running=3, waiting=2))


def test_no_poll_loads_or_wakes_a_model_of_llama_servers_router():
    states = {"a": "loaded", "b": "unloaded", "c": "sleeping", "d": "loaded"}
    models = [
        {"id": name, "owned_by": "llamacpp", "status": {"value": state}}
        for name, state in states.items()
    ]
    replies = {"/v1/models": {"data": models}, "/slots": [{"is_processing": True}]}
    asked = []
    when_loaded = UpstreamModel(name="b", context_tokens=512, kv_tokens=1024, slots=2)
    previous = UpstreamInfo(kind="llama-server", models=(when_loaded,))
    info, loads = describe_replies(replies, "abc", asked, previous)
    assert info.models[1] == when_loaded
    assert [path for path in asked if "/slots" in path] == ["/slots?model=a&autoload=false"]
    assert not [path for path in asked if "model=b" in path]
    assert [name for name, load in loads.items() if load.is_loaded] == ["a", "d"]


def test_ollama_is_not_asked_about_a_cloud_model():
    tags = {"models": [{"name": "big:cloud", "remote_host": "elsewhere"}]}
    replies = {"/v1/models": {"data": None}, "/api/version": {"version": "1"}, "/api/tags": tags}
    asked = []
    info, loads = describe_replies(replies | {"/api/ps": {"models": []}}, asked=asked)
    assert (info.kind, len(info.models)) == ("Ollama", 1)
    assert not loads["big:cloud"].is_loaded
    assert "/api/show" not in asked


@pytest.mark.parametrize(
    ("reply", "fault", "cause"),
    [
        ({"status": 401}, "key", "refuses the API key"),
        ({"status": 503}, "loading", "is loading"),
        ({"status": 502}, "down", "fails"),
        ({"status": 508}, "unknown", "this InferQueue itself"),
        ({"status": 404}, "unknown", "no list of models"),
        ({"status": 307, "headers": {"Location": "/elsewhere"}}, "unknown", "redirects"),
        ({"body": b"<html>"}, "unknown", "no list of models"),
        ({"body": b'{"data": [{"id": "\xff"}]}'}, "unknown", "no list of models"),
        ({"body": b'{"a":' + b"[" * 90_000}, "unknown", "no list of models"),
        ({"body": b" " * 200_000}, "unknown", "sends over"),
    ],
)
def test_an_error_names_its_cause_and_never_quotes_the_reply(monkeypatch, reply, fault, cause):
    monkeypatch.setattr(probe_session, "_MAX_REPLY_BYTES", 100_000)
    asked = []
    with pytest.raises(UpstreamError, match=cause) as raised:
        describe_replies(
            {"/v1/models": web.Response(**{"body": KEY.encode()} | reply)}, asked=asked
        )
    assert raised.value.fault == fault
    assert KEY not in str(raised.value)
    assert asked == ["/v1/models"]


def test_a_closed_port_and_a_silent_server_are_told_apart(monkeypatch):
    monkeypatch.setattr(probe_session, "_REPLY_TIMEOUT_S", 0.05)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        address = UpstreamAddress(f"http://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(UpstreamError, match=r"cannot be reached \(connection refused\)"):
            probe_blocking(address)
        server.listen()
        with pytest.raises(UpstreamError, match="stray characters"):
            probe_blocking(UpstreamAddress(address.url, "two\nlines"))
        with pytest.raises(UpstreamError, match="does not reply"):
            probe_blocking(address)
