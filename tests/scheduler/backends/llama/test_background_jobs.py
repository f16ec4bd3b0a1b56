"""One request's images and samplers do not stop the others, and change no answer."""

import base64
import threading
from types import SimpleNamespace

import pytest
from comparable_answers import Asked
from helpers import events_of, until
from sample_images import picture
from vision_server import vision_server

from scheduler.backends.llama import engine
from scheduler.backends.llama.multimodal import image_prefill, projector
from scheduler.backends.llama.sampling import sampler
from scheduler.core import events as ev
from scheduler.models import image_decoding
from scheduler.task import Caller, ImageInput, SamplingParams

pytestmark = pytest.mark.model
ENDLESS = SamplingParams(temperature=0, ignore_eos=True)
OTHER = Caller(tenant="other", cache_scope=None)


@pytest.fixture(scope="module", params=["qwen2vl", "qwen35"])
def seer(request, tmp_path_factory):
    """The second model has a recurrent state, which cannot be taken back."""
    yield from vision_server(tmp_path_factory, request.param, 1024, speculates=False)


one_model = pytest.mark.parametrize("seer", ["qwen2vl"], indirect=True)


def show(server, scope=None):
    """Asks about an image of 256 cells."""
    data = base64.b64decode(picture(1, (256, 256)))
    tokens = [
        70,
        71,
        *server.engine.codec.encode_image(image_decoding.validate_image(data, "")),
        72,
    ]
    task = {"pictures": (ImageInput(2, data),), "image_tokens": 256}
    return Asked(server.service, tokens, 3, caller=Caller(cache_scope=scope), **task)


def block(monkeypatch, owner, name):
    """Makes a function wait, off the worker's thread, until `released` is set."""
    gate = SimpleNamespace(entered=threading.Event(), released=threading.Event())
    original = getattr(owner, name)

    def blocked(*arguments):
        if threading.current_thread().name == "background":
            gate.entered.set()
            assert gate.released.wait(60)
        return original(*arguments)

    monkeypatch.setattr(owner, name, blocked)
    return gate


@one_model
def test_others_are_served_while_an_image_is_decoded(seer, monkeypatch):
    gate = block(monkeypatch, image_decoding, "decoded")
    shown = show(seer)
    assert gate.entered.wait(60)
    assert Asked(seer.service, [50] * 400, 20, ENDLESS, caller=OTHER).ended().output_tokens == 20
    assert shown.result is None
    gate.released.set()
    shown.ended()


@pytest.mark.parametrize("interruption", [None, "pause", "cancel"])
def test_an_image_read_in_pieces_gives_the_same_answer(seer, monkeypatch, interruption):
    service = seer.service
    read = projector.Tile.read
    pieces = []
    with monkeypatch.context() as patch:
        patch.setattr(image_prefill, "_FEWEST_CELLS", 256)
        whole = show(seer).logprobs()
    monkeypatch.setattr(image_prefill, "_PIECE_S", 0)

    def reading(tile, cells, *where):
        pieces.append(cells)
        if interruption and len(pieces) == 3:
            image_prefill._PIECE_S = -1  # No step has time for a further piece.
        return read(tile, cells, *where)

    monkeypatch.setattr(projector.Tile, "read", reading)
    shown = show(seer, scope := f"scope {interruption}")
    until(lambda: len(pieces) >= 3)
    if interruption == "cancel":
        service.cancel(shown.id, "client")
    if interruption:  # It fits only if the cells that were read have been taken back.
        stranger = Asked(service, [50] * 1000, 1, ENDLESS, caller=OTHER)
        service.move_to_front(stranger.id)
        stranger.ended()
        assert not any(pause.id == stranger.id for pause in events_of(service, ev.Paused))
        image_prefill._PIECE_S = 0
    shown = show(seer, scope) if interruption == "cancel" else shown
    assert shown.logprobs() == pytest.approx(whole, abs=0.005)
    starts = [cells.start for cells in pieces]
    assert max(map(len, pieces)) <= 32 and (starts.count(0) > 1) == bool(interruption)


@one_model
def test_others_are_served_while_a_slow_grammar_is_applied(seer, monkeypatch):
    sampling = SamplingParams(temperature=0, grammar="start: /[a-z]{12}/")
    usual = Asked(seer.service, [50], 20, sampling)
    usual.ended()
    monkeypatch.setattr(engine, "_SLOW_MASK_S", 0)
    gate = block(monkeypatch, sampler.Sampler, "compute_mask")
    slow = Asked(seer.service, [50], 20, sampling)
    assert gate.entered.wait(60)
    assert Asked(seer.service, [51], 20, sampling=ENDLESS, caller=OTHER).ended().output_tokens == 20
    gate.released.set()
    assert slow.ended() and slow.tokens == usual.tokens


@one_model
def test_a_keys_costly_rows_take_turns_and_are_charged_to_it(seer, monkeypatch):
    alone = Asked(seer.service, [50], 40).logprobs()
    monkeypatch.setattr(engine, "_SAMPLING_S_A_KEY", 1e-9)
    execute = seer.engine.execute
    steps = []

    def recording(plan):
        result = execute(plan)
        steps.append({id: (one.generated, one.own_s) for id, one in result.requests.items()})
        return result

    monkeypatch.setattr(seer.engine, "execute", recording)
    seer.service.set_controls(held=True)
    own = [Asked(seer.service, [50], 40) for _ in range(3)]
    other = Asked(seer.service, [51], 100, caller=OTHER)
    seer.service.set_controls(held=False)
    for one in own:
        assert one.logprobs() == pytest.approx(alone, abs=0.005)
    other.ended()
    shared = [step for step in steps if len(step) == 4]
    assert shared and all(step[other.id][0] == 1 for step in shared)
    assert {sum(step[one.id][0] for one in own) for step in shared} == {1}
    assert all(any(step[one.id][1] > 0 for step in shared) for one in own)
