"""One request's images and costly samplers do not stall other requests, or change any answer."""

import base64
import threading
from types import SimpleNamespace

import pytest
from helpers import events_of, until
from samples.sample_images import picture
from tiny_models.comparable_answers import ask, assert_same_logprobs
from tiny_models.vision_server import vision_server

from scheduler.backends.llama import engine
from scheduler.backends.llama.multimodal import image_prefill
from scheduler.backends.llama.multimodal.projector import EncodedTile
from scheduler.backends.llama.sampling.sampler import Sampler
from scheduler.core import events as ev
from scheduler.models import image_decoding
from scheduler.task import Caller, ImageInput, SamplingParams

pytestmark = pytest.mark.model

ENDLESS = SamplingParams(temperature=0, ignore_eos=True)
OTHER_TENANT = Caller(tenant="other", cache_scope=None)


@pytest.fixture(scope="module", params=["qwen2vl", "qwen35"])
def server(request, tmp_path_factory):
    """The second model has a recurrent state, which cannot be rewound."""
    yield from vision_server(tmp_path_factory, request.param, 1024, speculates=False)


on_one_model = pytest.mark.parametrize("server", ["qwen2vl"], indirect=True)


def ask_about_image(server, cache_scope=None):
    """Submit a prompt with an image of 256 KV cells."""
    data = base64.b64decode(picture(1, (256, 256)))
    image_tokens = server.engine.codec.encode_image(image_decoding.validate_image(data, ""))
    return ask(
        server.service,
        [70, 71, *image_tokens, 72],
        max_tokens=3,
        caller=Caller(cache_scope=cache_scope),
        images=(ImageInput(2, data),),
        image_tokens=256,
    )


def block_in_background(monkeypatch, owner, name):
    """Make a function wait for the event `released` whenever a background job calls it."""
    gate = SimpleNamespace(entered=threading.Event(), released=threading.Event())
    original = getattr(owner, name)

    def blocked(*arguments):
        if threading.current_thread().name == "background":
            gate.entered.set()
            assert gate.released.wait(60)
        return original(*arguments)

    monkeypatch.setattr(owner, name, blocked)
    return gate


@on_one_model
def test_others_are_served_while_an_image_is_decoded(server, monkeypatch):
    gate = block_in_background(monkeypatch, image_decoding, "decode_image")
    with_image = ask_about_image(server)
    assert gate.entered.wait(60)
    other = ask(server.service, [50] * 400, 20, ENDLESS, caller=OTHER_TENANT)
    assert other.wait().output_tokens == 20
    assert with_image.result is None
    gate.released.set()
    with_image.wait()


@pytest.mark.parametrize("interruption", [None, "preempt", "cancel"])
def test_an_image_prefilled_in_pieces_gives_the_same_answer(server, monkeypatch, interruption):
    service = server.service
    with monkeypatch.context() as patch:
        patch.setattr(image_prefill, "_MIN_PIECE_CELLS", 256)
        in_one_piece = ask_about_image(server)
        in_one_piece.wait()

    real_prefill = EncodedTile.prefill
    pieces = []

    def recording_prefill(tile, cells, *arguments):
        pieces.append(cells)
        if interruption and len(pieces) == 3:
            image_prefill._IMAGE_BUDGET_S = -1  # No step has time for a further piece.
        return real_prefill(tile, cells, *arguments)

    monkeypatch.setattr(image_prefill, "_IMAGE_BUDGET_S", 0)
    monkeypatch.setattr(EncodedTile, "prefill", recording_prefill)
    cache_scope = f"scope {interruption}"
    in_pieces = ask_about_image(server, cache_scope)
    until(lambda: len(pieces) >= 3)
    if interruption == "cancel":
        service.cancel(in_pieces.id, "client")
    if interruption:  # The intruder fits only if the image's cells have been removed.
        intruder = ask(service, [50] * 1000, 1, ENDLESS, caller=OTHER_TENANT)
        service.move_to_front(intruder.id)
        intruder.wait()
        assert not any(event.id == intruder.id for event in events_of(service, ev.Paused))
        image_prefill._IMAGE_BUDGET_S = 0
    if interruption == "cancel":
        in_pieces = ask_about_image(server, cache_scope)
    assert_same_logprobs(in_pieces, in_one_piece)
    attempts = [cells.start for cells in pieces].count(0)
    assert max(map(len, pieces)) <= 32 and (attempts > 1) == bool(interruption)


@on_one_model
def test_others_are_served_while_a_slow_grammar_mask_is_computed(server, monkeypatch):
    sampling = SamplingParams(temperature=0, grammar="start: /[a-z]{12}/")
    usual = ask(server.service, [50], 20, sampling)
    usual.wait()
    monkeypatch.setattr(engine, "_SLOW_MASK_S", 0)
    gate = block_in_background(monkeypatch, Sampler, "compute_mask")
    slow = ask(server.service, [50], 20, sampling)
    assert gate.entered.wait(60)
    assert ask(server.service, [51], 20, ENDLESS, caller=OTHER_TENANT).wait().output_tokens == 20
    gate.released.set()
    assert slow.wait() and slow.tokens == usual.tokens


@on_one_model
def test_one_keys_costly_samplers_take_turns_and_are_charged_to_it(server, monkeypatch):
    service = server.service
    alone = ask(service, [50], 40)
    alone.wait()
    real_execute = server.engine.execute
    steps = []

    def recording_execute(plan):
        result = real_execute(plan)
        steps.append({id: (out.generated, out.extra_s) for id, out in result.requests.items()})
        return result

    monkeypatch.setattr(engine, "_SAMPLING_BUDGET_PER_KEY_S", 1e-9)
    monkeypatch.setattr(server.engine, "execute", recording_execute)
    service.set_controls(held=True)
    same_key = [ask(service, [50], 40) for _ in range(3)]
    other = ask(service, [51], 100, caller=OTHER_TENANT)
    service.set_controls(held=False)
    for answer in same_key:
        assert_same_logprobs(answer, alone)
    other.wait()
    shared = [step for step in steps if len(step) == 4]
    assert shared and all(step[other.id][0] == 1 for step in shared)
    assert {sum(step[answer.id][0] for answer in same_key) for step in shared} == {1}
    assert all(any(step[answer.id][1] > 0 for step in shared) for answer in same_key)
