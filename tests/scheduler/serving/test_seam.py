"""One dispatcher feeds two replicas, and nothing passes between them but bytes."""

from collections import Counter
from functools import partial

import architectures
import msgspec
import pytest
from helpers import events_of, submit, until

from scheduler.backends.engines import EngineOptions
from scheduler.core import events as ev
from scheduler.core.settings import Settings
from scheduler.serving.catalog import Wish
from scheduler.serving.library import Library
from scheduler.serving.listings import Listings
from scheduler.serving.messages import Errand, News
from scheduler.serving.replica import LocalReplica
from scheduler.serving.service import Service
from scheduler.serving.worker import Recipe


def over_the_wire(message, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind)


def listed(options):
    return Listings(Library(), [Wish(options)], None)


class Remote:
    """It shares nothing with the service, not even the codec."""

    def __init__(self, options, settings, name, tell):
        recipe = Recipe(listed(options).find, settings)
        self._replica = LocalReplica(recipe, name, lambda n: tell(over_the_wire(n, News)))

    def send(self, errand):
        self._replica.send(over_the_wire(errand, Errand))


@pytest.fixture
def pair():
    started = []

    def start(model, **settings):
        settings = Settings(slots=1, **settings)
        options = EngineOptions(model=str(model), slots=1, kv_tokens=4096, threads=1)
        started.append(Service(listed(options), partial(Remote, options, settings), replicas=2))
        return started[-1]

    yield start
    for service in started:
        service.close()


def test_both_serve_pause_and_cancel_under_one_set_of_shares(pair):
    service, forced = pair("mock"), {"ignore_eos": True}
    longs = [submit(service, f"Long {n}.", 3000, forced, tenant="jobs") for n in range(2)]
    until(lambda: all(one.text for one in longs))
    flood = [submit(service, f"More {n}.", 3000, forced, tenant="jobs") for n in range(30)]
    shorts = [submit(service, f"Hi {n}.", 3, forced, tenant="chat") for n in range(6)]
    assert {(one.wait().outcome, one.result.output_tokens) for one in shorts} == {("completed", 3)}
    assert not any(one.result for one in (*longs, *flood)) and events_of(service, ev.Paused)
    for one in (*longs, *flood):
        service.cancel(one.id, "test")
    assert {one.wait().outcome for one in (*longs, *flood)} == {"cancelled"}
    assert Counter(end.id for end in events_of(service, ev.Ended)) == Counter(range(1, 39))
    assert {start.replica for start in events_of(service, ev.Started)} == {"1", "2"}
    assert {arrival.model for arrival in events_of(service, ev.Arrived)} == {"mock"}


@pytest.mark.model
def test_real_replicas_give_what_one_alone_does(pair, services, tmp_path):
    path = architectures.write_random(tmp_path / "m.gguf", architectures.full())
    sampling = {
        "grammar": "start: /[a-z]{300}/",
        "top_logprobs": 2,
        "logit_bias": {5: -float("inf")},
    }
    answers = []
    for service in (two := pair(path, policy="fifo"), services(path, slots=1, threads=1)):
        until(lambda: len({sample.replica for sample in events_of(two, ev.Sample)}) == 2)
        asked = [submit(service, f"{n} abc", None, sampling, cache_scope=None) for n in range(6)]
        answers.append([(one.wait().reason, one.text) for one in asked])
    assert answers[0] == answers[1] and len(set(answers[0])) > 1
    assert {start.replica for start in events_of(two, ev.Started)} == {"1", "2"}
