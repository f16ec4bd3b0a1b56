"""One dispatcher feeds two replicas, and nothing passes between them but bytes."""

from collections import Counter
from dataclasses import replace

import architectures
import pytest
from helpers import events_of, submit, until
from remotes import Remotes

from scheduler.backends.engines import EngineOptions
from scheduler.core import events as ev
from scheduler.core.settings import Settings


@pytest.fixture
def pair():
    started = []

    def start(model, replicas=2, second=None, **settings):
        options = EngineOptions(model=str(model), slots=1, kv_tokens=4096, threads=1)
        other = replace(options, **second or {})
        started.append(Remotes(options, Settings(slots=1, **settings), r2=other).serve(replicas))
        until(lambda: started[-1].hub.ledger.serving == replicas and started[-1].has_replica)
        return started[-1]

    yield start
    for service in started:
        service.close()


def replicas_of(service, one):
    return [start.replica for start in events_of(service, ev.Started) if start.id == one.id]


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
        asked = [submit(service, f"{n} abc", None, sampling, cache_scope=None) for n in range(6)]
        answers.append([(one.wait().reason, one.text) for one in asked])
    assert answers[0] == answers[1] and len(set(answers[0])) > 1
    assert {start.replica for start in events_of(two, ev.Started)} == {"1", "2"}


def test_a_lost_replicas_answer_goes_on_elsewhere_and_nothing_that_it_still_says_is_heard(pair):
    service, forced = pair("mock"), {"ignore_eos": True}
    whole, broken = (submit(service, "Go on.", 150, forced) for _ in range(2))
    until(lambda: len(broken.text) > 50)
    service.remotes.named[replicas_of(service, broken)[0]].lose()
    assert broken.wait().output_tokens == whole.wait().output_tokens == 150
    assert broken.text == whole.text and len(replicas_of(service, broken)) > 1
    assert Counter(end.id for end in events_of(service, ev.Ended)) == {1: 1, 2: 1}


@pytest.mark.model
@pytest.mark.parametrize(
    ("design", "second", "with_state"),
    [
        ("full", {}, True),
        ("hybrid", {}, True),
        ("windowed", {}, True),
        ("full", {"kv_type": "q8_0"}, False),
    ],
)
def test_a_paused_answer_moves_with_its_state_only_between_like_replicas(
    pair, tmp_path, design, second, with_state
):
    path = architectures.write_random(tmp_path / "m.gguf", getattr(architectures, design)())
    service = pair(path, replicas=1, second=second)
    sampling = {"grammar": "start: /[a-z]{1500}/", "repeat_penalty": 1.3}
    alone = submit(service, "abc " * 100, None, sampling, cache_scope=None)
    alone.wait()
    moving = submit(service, "abc " * 100, None, sampling, cache_scope=None)
    until(lambda: moving.text)
    usurper = submit(service, "Go on.", 3000, {"ignore_eos": True})
    service.move_to_front(usurper.id)
    until(lambda: events_of(service, ev.Paused))
    service.steer(held=True)
    service.add_replica()
    until(lambda: service.hub.ledger.serving == 2)
    service.drain("1", True)
    until(lambda: service.hub.ledger.replicas["1"].state != "serving")
    service.steer(held=False)
    assert moving.wait().reason == "stop" and replicas_of(service, moving)[-1] == "2"
    (task,) = (e.tasks[moving.id] for e in service.remotes.named["2"].errands if e.tasks)
    assert task.written and (task.parcel is not None) == with_state
    assert len(moving.text) == 1500 and (moving.text == alone.text or not with_state)
    assert usurper.wait().output_tokens == 3000
    until(lambda: service.hub.ledger.replicas["1"].state == "drained")
