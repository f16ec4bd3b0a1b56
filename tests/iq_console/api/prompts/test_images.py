"""Images, through llama.cpp's multimodal library on tiny models."""

import base64
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import CHAT, client_of, events_of, http, live, stop_server, until, user
from PIL import Image
from samples.sample_images import encoded, picture, shown
from tiny_models.scripted_qwen import anthropic_of, ollama_of
from tiny_models.vision_server import vision_server

from benchmarks.synthetic_models.architectures import full_attention, write_random_model
from benchmarks.synthetic_models.vision_models import VISION_ARCHITECTURES, write_vision_model
from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.errors import InferQueueError
from scheduler.models import image_decoding
from scheduler.task import Caller, Task

pytestmark = [pytest.mark.model, pytest.mark.usefixtures("no_predictor")]
TOLERANCE = 0.005


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    yield from vision_server(tmp_path_factory)


def logprobs_and_usage(server, messages, tokens=4, **more):
    """Ask for an answer that always repeats one token, so two answers' logprobs are comparable."""
    body = {"messages": messages, "max_tokens": tokens, "logit_bias": {"100": 100}, **more}
    reply = http(server, "POST", CHAT, json=body | {"logprobs": True, "top_logprobs": 3})
    assert reply.status_code == 200, reply.text
    entries = reply.json()["choices"][0]["logprobs"]["content"]
    logprobs = [[one["logprob"] for one in (entry, *entry["top_logprobs"])] for entry in entries]
    return np.array(logprobs), reply.json()["usage"]


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("design", VISION_ARCHITECTURES)
def test_an_image_is_cached_by_its_content_and_reuse_changes_no_answer(
    servers, tmp_path, design, monkeypatch
):
    monkeypatch.setattr(CostFitter, "model", GPU_PRIOR)
    model, mmproj = write_vision_model(tmp_path, design)
    with_cache, without_cache = (
        servers(model=str(model), mmproj=mmproj, threads=1, kv_tokens=2048, reuse=reuse)
        for reuse in (True, False)
    )
    first = user(shown(picture(1)))
    other = user(shown(picture(2)))
    logprobs, usage = logprobs_and_usage(with_cache, first)
    assert np.abs(logprobs_and_usage(with_cache, other)[0] - logprobs).max() > 10 * TOLERANCE
    later = [*first, {"role": "assistant", "content": "Yes."}, *user(shown(picture(3), picture(1)))]
    for chat in (first, other, later, user(shown(picture(1), text="And this?"))):
        found, own = logprobs_and_usage(with_cache, chat)
        assert found == pytest.approx(logprobs_and_usage(without_cache, chat)[0], abs=TOLERANCE)
        if chat in (first, later):
            assert cached(own) > usage["prompt_tokens"] - 30
    assert events_of(with_cache.service, ev.Arrived)[0].image_tokens >= 16


@pytest.mark.parametrize("design", VISION_ARCHITECTURES)
@pytest.mark.parametrize("host_memory_bytes", [0, 1 << 30])
def test_an_image_survives_a_preemption(servers, tmp_path, design, host_memory_bytes, monkeypatch):
    monkeypatch.setattr(CostFitter, "model", GPU_PRIOR)
    model, mmproj = write_vision_model(tmp_path, design)
    options = {"threads": 1, "kv_tokens": 1024, "host_memory_bytes": host_memory_bytes}
    server = servers(model=str(model), mmproj=mmproj, slots=1, reuse=False, **options)
    chat = user(shown(picture(1), picture(2)))
    service = server.service
    alone, _ = logprobs_and_usage(server, chat, 600)
    with ThreadPoolExecutor(1) as pool:
        while not any(pause.generated for pause in events_of(service, ev.Paused)):
            preempted = pool.submit(logprobs_and_usage, server, chat, 600)
            until(
                lambda preempted=preempted: (
                    preempted.done() or any(r.first_token_s for r in live(server))
                )
            )
            rival = Task(tokens=[50] * 900, max_tokens=1, caller=Caller(cache_scope=None))
            service.move_to_front(*service.submit([rival]))
            assert preempted.result()[0] == pytest.approx(alone, abs=2 * TOLERANCE)


def test_every_dialect_shows_the_model_the_same_image(vision):
    data = picture(5)
    greedy = {"model": "any", "temperature": 0}
    source = {"type": "base64", "media_type": "image/png", "data": data}
    url = f"data:image/png;base64,{data}"
    bare = {"prompt_string": "See <__media__> this.", "multimodal_data": [data]}
    before = len(events_of(vision.service, ev.Arrived))
    client_of(vision).chat.completions.create(messages=user(shown(data)), max_tokens=1, **greedy)
    part = {"type": "input_image", "image_url": url, "detail": "auto"}
    client_of(vision).responses.create(input=user([part]), max_output_tokens=1, **greedy)
    block = {"type": "image", "source": source}
    call = {"type": "tool_use", "id": "t", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [block]}
    for messages in (
        user([block]),
        [*user("Look."), {"role": "assistant", "content": [call]}, *user([result])],
    ):
        anthropic_of(vision).messages.create(model="any", messages=messages, max_tokens=1)
    ollama = ollama_of(vision)
    once = {"num_predict": 1}
    ollama.chat("any", [{"role": "user", "content": "Hi", "images": [data]}], options=once)
    assert min(ollama.generate("any", "Hi", images=[data], options=once).context) >= 0
    ollama.generate("any", "[img-0] Hi", images=[data], options=once, raw=True)
    assert http(vision, "POST", "/completion", json={"prompt": bare, "n_predict": 1}).is_success
    image_tokens = [
        arrival.image_tokens for arrival in events_of(vision.service, ev.Arrived)[before:]
    ]
    assert image_tokens == [24] * 8
    assert "vision" in ollama.show("any").capabilities
    assert http(vision, "GET", "/props").json()["modalities"]["vision"]
    written = http(vision, "POST", "/apply-template", json={"messages": user(shown(data))})
    assert "user\n<__media__>\nWhat is this?" in written.json()["prompt"]


def test_an_image_is_the_same_in_any_format_and_orientation(vision):
    plain = image_decoding.decode_image(base64.b64decode(picture(6)))
    exif = Image.Exif()
    exif[0x0112] = 6  # This is the orientation of a phone that is held upright.
    logprobs, _ = logprobs_and_usage(vision, user(shown(encoded(plain))))
    for data in (
        encoded(plain, "BMP"),
        encoded(plain.convert("RGBA"), "WEBP", lossless=True),
        encoded(plain.rotate(90, expand=True), exif=exif),
        base64.encodebytes(base64.b64decode(encoded(plain))).decode(),
        encoded(plain).rstrip("="),
    ):
        assert logprobs_and_usage(vision, user(shown(data)))[0] == pytest.approx(
            logprobs, abs=TOLERANCE
        )


def test_what_is_past_a_limit_or_is_no_image_is_refused_with_its_cause(vision, tmp_path):
    file = tmp_path / "a.png"
    file.write_bytes(base64.b64decode(picture(1)))
    with socket.create_server(("127.0.0.1", 0)) as own:
        own.setblocking(False)
        for pictures, status, cause in (
            ([f"http://127.0.0.1:{own.getsockname()[1]}/a.png"], 400, "fetches nothing"),
            ([f"file://{file}"], 400, "fetches nothing"),
            ([str(file)], 400, "image"),
            ([picture(1)[:80]], 400, "damaged"),
            (["é"], 400, "base64"),
            ([encoded(Image.new("1", (6000, 5000)))], 400, "25,000,000 pixels"),
            ([encoded(Image.new("1", (3000, 2)))], 400, "as long as wide"),
            ([picture(1)] * 65, 400, "over 64 images"),
            (["A" * (15 << 20)], 413, "over 10 MiB"),
            ([picture(n, (256, 256)) for n in range(40)], 400, "maximum context length"),
        ):
            reply = http(vision, "POST", CHAT, json={"messages": user(shown(*pictures))})
            assert reply.status_code == status and cause in reply.text, reply.text
        with pytest.raises(BlockingIOError):
            own.accept()
    vast = {"messages": user("Hi"), "padding": [[]] * (2 << 20)}
    assert http(vision, "POST", CHAT, json=vast).status_code == 413
    padded = base64.b64decode(picture(1)) + random.Random(0).randbytes(5 << 20)
    logprobs_and_usage(vision, user(shown(base64.b64encode(padded).decode())))


def test_an_image_is_never_recorded_and_goes_to_the_vision_model(servers, tmp_path):
    text_model = write_random_model(tmp_path / "chat.gguf", full_attention())
    model, mmproj = write_vision_model(tmp_path, "gemma3")
    server = servers(
        models=(f"eyes={model}", f"chat={text_model}"), mmproj=mmproj, record_text=True
    )
    data = picture(1)
    body = {"messages": user(shown(data)), "max_tokens": 1}
    assert http(server, "POST", CHAT, json=body | {"model": "gpt-4o"}).json()["model"] == "eyes"
    refusal = http(server, "POST", CHAT, json=body | {"model": "chat"})
    assert refusal.status_code == 400 and "chat reads only text" in refusal.text
    stop_server(server)
    recorded = server.recorder.path.read_text()
    assert '"[image]\\nWhat is this?"' in recorded and data[40:80] not in recorded


def test_a_projector_of_another_model_is_refused_at_the_start(servers, tmp_path, gguf):
    with pytest.raises(InferQueueError, match="--mmproj"):
        servers(model=str(gguf), mmproj=write_vision_model(tmp_path, "gemma3")[1])
