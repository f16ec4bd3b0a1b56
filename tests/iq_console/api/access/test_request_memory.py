"""A request's memory is freed as it ends, and each key's requests hold only so much at once."""

import base64
import gc
import json
import random
import sys
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest
from helpers import CHAT, LONG, SHORT, http, live, until, user
from samples.sample_images import picture, shown
from tiny_models.vision_server import vision_server

from iq_console.api import send_response
from iq_console.api.access import resource_quotas, tenant_threads
from iq_console.api.http import chunked_json
from iq_console.api.submit_and_receive import Generation
from scheduler.models.chat.parse.output_parser import OutputParser
from scheduler.task import Task

LARGE = 200_000
IMAGE = base64.b64encode(base64.b64decode(picture(1)) + random.Random(0).randbytes(LARGE)).decode()
DAMAGED = base64.b64encode(bytes(LARGE)).decode()
TEXT = "word " * (LARGE // 5)


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    yield from vision_server(tmp_path_factory)


def send(server, path, body):
    """POST through the standard library, since httpx keeps its own bodies in reference cycles."""
    connection = HTTPConnection(server.service.bus.header.address, timeout=60)
    connection.request("POST", path, json.dumps(body))
    return closing(connection)


def status_of(server, path, body):
    with send(server, path, body) as connection, connection.getresponse() as response:
        response.read()
        return response.status


@contextmanager
def leaving_no_large_garbage(server):
    """Fail if the block leaves a large object that only the cyclic garbage collector can free."""
    gc.collect()
    gc.disable()
    try:
        yield
        until(lambda: not server.service.in_flight)
        assert status_of(server, CHAT, SHORT) == 200  # The threads then drop their last work.
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        found = gc.get_referents(*gc.garbage)
        for _ in range(3):  # The collector does not list tuples and dicts that hold only data.
            found += gc.get_referents(*(one for one in found if not gc.is_tracked(one)))
        data = (one for one in found if isinstance(one, bytes | bytearray | str | array))
        assert max(map(sys.getsizeof, data), default=0) < LARGE // 2
        assert not any(isinstance(one, Generation | OutputParser | Task) for one in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def in_each_dialect(image, text="Hi", tokens=2):
    """Return a request body with an image for each route that takes one."""
    source = {"type": "base64", "media_type": "image/png", "data": image}
    block = {"type": "image", "source": source}
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{image}"}
    ollama = {"model": "any", "options": {"num_predict": tokens}}
    prompt = {"prompt_string": f"<__media__> {text}", "multimodal_data": [image]}
    return {
        CHAT: {"messages": user(shown(image, text=text)), "max_tokens": tokens},
        "/v1/responses": {"input": user(text) + user([part]), "max_output_tokens": tokens},
        "/v1/messages": {"messages": user(text) + user([block]), "max_tokens": tokens},
        "/api/chat": ollama | {"messages": [user(text)[0] | {"images": [image]}]},
        "/api/generate": ollama | {"prompt": text, "images": [image]},
        "/completion": {"prompt": prompt, "n_predict": tokens},
    }


@pytest.mark.model
def test_an_answered_or_refused_request_is_freed_without_a_collection(vision):
    nested = json.loads("[" * 70 + "1" + "]" * 70)
    with leaving_no_large_garbage(vision):
        for status, bodies, more in (
            (200, in_each_dialect(IMAGE), {"stream": False}),
            (200, in_each_dialect(IMAGE), {"stream": True}),
            (400, in_each_dialect(DAMAGED), {}),
            (400, in_each_dialect(IMAGE, "too long " * 300), {}),
            (400, in_each_dialect(IMAGE), {"nested": nested}),
        ):
            for path, body in bodies.items():
                assert status_of(vision, path, body | more) == status, (path, more)
        old = user(shown(base64.b64encode(bytes(LARGE + 1)).decode())) + user("Well?")
        assert status_of(vision, CHAT, SHORT | {"messages": old}) == 200
        chat = in_each_dialect(IMAGE)[CHAT]
        assert status_of(vision, CHAT, chat | {"grammar": "root ::= missing"}) == 400
        assert status_of(vision, CHAT, chat | {"json_schema": {"pattern": "(?=a"}}) in (200, 400)
        logprobs = {"logprobs": True, "top_logprobs": 20, "max_tokens": 250, "ignore_eos": True}
        assert status_of(vision, CHAT, chat | logprobs) == 200
        schema = {"type": "object", "x-unused": TEXT}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        assert status_of(vision, CHAT, SHORT | {"tools": tools, "stop": "x"}) in (200, 400)
        assert status_of(vision, CHAT, in_each_dialect(picture(2, (256, 256)))[CHAT]) == 200
        assert status_of(vision, "/v1/chat/completions/input_tokens", chat) == 200
        assert status_of(vision, "/v1/completions", {"prompt": TEXT}) == 400
        assert status_of(vision, "/v1/embeddings", {"input": TEXT}) in (400, 404)


@pytest.mark.model
@pytest.mark.parametrize("stream", [False, True])
def test_a_cancelled_or_failed_request_is_freed_without_a_collection(vision, stream, monkeypatch):
    body = in_each_dialect(IMAGE, tokens=1500)[CHAT] | {"ignore_eos": True, "stream": stream}
    with leaving_no_large_garbage(vision):
        vision.service.set_controls(held=True)
        try:
            with send(vision, CHAT, body):
                until(lambda: live(vision))
            until(lambda: not live(vision))
            with send(vision, CHAT, body) as connection:
                vision.service.cancel(until(lambda: live(vision))[0].arrival.id, "operator")
                assert b"cancelled" in connection.getresponse().read()
        finally:
            vision.service.set_controls(held=False)
        with monkeypatch.context() as patch:
            patch.setattr(Generation, "token_counts", None)
            with send(vision, CHAT, body | {"max_tokens": 1}) as connection:
                assert connection.getresponse().status == (200 if stream else 500)
                until(lambda: not live(vision))
            patch.setattr(vision.engine.codec, "encode_image", None)
            assert status_of(vision, CHAT, body) == 500


@pytest.mark.model
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": user("Hi"), "logprobs": True, "top_logprobs": 20, "n": 2}),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 20}),
        ("/v1/responses", {"input": "Hi", "top_logprobs": 20}),
        ("/completion", {"prompt": "Hi", "n_probs": 100, "post_sampling_probs": True}),
        ("/api/generate", {"prompt": "Hi", "logprobs": True, "top_logprobs": 20, "stream": False}),
    ],
)
def test_a_large_response_is_written_off_the_event_loop(vision, monkeypatch, path, body):
    length = {"n_predict": 150, "num_predict": 150, "ignore_eos": True}
    monkeypatch.setattr(send_response, "_LARGE_RESPONSE_BYTES", 20_000)
    monkeypatch.setattr(chunked_json, "_CHUNK_BYTES", 1000)
    deltas = Generation.deltas
    threads = set()

    def recording_deltas(generation):
        threads.add(threading.current_thread().name)
        return deltas(generation)

    monkeypatch.setattr(Generation, "deltas", recording_deltas)
    response = http(vision, "POST", path, json=body | length | {"options": length})
    assert response.json()["inferqueue"]["request_id"] == response.headers["x-request-id"]
    assert response.headers["transfer-encoding"] == "chunked" and "http" not in threads


def test_a_keys_waiting_requests_hold_only_so_many_bytes(keyed, no_predictor, monkeypatch):
    monkeypatch.setattr(resource_quotas, "MAX_REQUEST_BYTES", 1 << 20)
    server, ann, bob = keyed([("ann",), ("bob",)])
    large = SHORT | {"padding": "x" * 300_000}
    server.service.set_controls(held=True)
    with ThreadPoolExecutor(8) as pool:

        def post(key, body):
            return pool.submit(http, server, "POST", CHAT, key, json=body)

        accepted = [post(ann, large) for _ in range(3)]
        until(lambda: len(live(server)) == 3)
        with monkeypatch.context() as patch:
            patch.setattr(tenant_threads, "_LARGE_BODY_WAIT_S", 0.1)
            refusal = post(ann, large).result()
        assert refusal.status_code == 429 and "1 MiB at once" in refusal.text
        accepted += [post(ann, large), post(ann, SHORT), post(bob, large)]
        until(lambda: len(live(server)) == 5)
        server.service.set_controls(held=False)  # The body that was left unread is now read.
        assert [future.result().status_code for future in accepted] == [200] * 6


def test_an_answer_that_would_outgrow_its_keys_memory_fails_unless_it_is_streamed(
    keyed, no_predictor, monkeypatch
):
    monkeypatch.setattr(resource_quotas, "MAX_RESPONSE_BYTES", 1 << 20)
    monkeypatch.setattr("iq_console.api.submit_and_receive._TOKEN_BYTES", 10_000)
    server, key = keyed([("ann",)])
    refusal = http(server, "POST", CHAT, key, json=LONG)
    assert refusal.json()["error"]["code"] == "response_too_large" and "1 MiB" in refusal.text
    until(lambda: not live(server))
    stream = http(server, "POST", CHAT, key, json=LONG | {"max_tokens": 120, "stream": True})
    assert stream.text.endswith("[DONE]\n\n")
    whole = http(server, "POST", CHAT, key, json=LONG | {"max_tokens": 40})
    assert whole.json()["usage"]["completion_tokens"] == 40
