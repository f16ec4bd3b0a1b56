"""One dispatcher feeds two replicas, and nothing passes between them but bytes."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest
from helpers import events_of, submit, until
from pickled_replicas import Remotes

from benchmarks.synthetic_models import architectures
from scheduler.backends.engine_factory import EngineOptions
from scheduler.core import events as ev
from scheduler.core.dispatch import queue_timeouts
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.serving.replica_messages import ReplicaPlaced, ReplicaStopped
from scheduler.serving.replicas.supervisor import FromReplica, ReplicaSupervisor


@pytest.fixture
def pair():
    started = []

    def start(model, replicas=2, second=None, **settings):
        options = EngineOptions(model=str(model), slots=1, kv_tokens=4096, threads=1)
        other = replace(options, **second or {})
        started.append(Remotes(options, Settings(slots=1, **settings), r2=other).serve(replicas))
        until(
            lambda: (
                started[-1].hub.request_log.serving_replicas == replicas and started[-1].has_replica
            )
        )
        return started[-1]

    yield start
    for service in started:
        service.close()


def replicas_of(service, one):
    return [start.replica for start in events_of(service, ev.Started) if start.id == one.id]


def test_both_serve_pause_and_cancel_under_one_set_of_shares(pair):
    service = pair("mock")
    forced = {"ignore_eos": True}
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
    path = architectures.write_random_model(tmp_path / "m.gguf", architectures.full_attention())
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


@pytest.mark.slow
def test_a_lost_replicas_answer_goes_on_elsewhere_and_nothing_that_it_still_says_is_heard(pair):
    service = pair("mock")
    forced = {"ignore_eos": True}
    whole, broken = (submit(service, "Go on.", 150, forced) for _ in range(2))
    until(lambda: len(broken.text) > 50)
    service.remotes.named[replicas_of(service, broken)[0]].lose()
    assert broken.wait().output_tokens == whole.wait().output_tokens == 150
    assert broken.text == whole.text and len(replicas_of(service, broken)) > 1
    assert Counter(end.id for end in events_of(service, ev.Ended)) == {1: 1, 2: 1}


@pytest.mark.model
def test_one_replica_that_cannot_load_does_not_stop_the_start(tmp_path):
    path = architectures.write_random_model(tmp_path / "m.gguf", architectures.full_attention())
    good = EngineOptions(model=str(path), threads=1)
    bad = replace(good, model=str(tmp_path / "missing.gguf"))
    with closing(Remotes(good, Settings(), r1=bad).serve(2)) as service:
        assert submit(service, "abc", 2).wait().outcome == "completed"
        assert "missing.gguf" in service.bus.request_log.replicas["1"].why
    with pytest.raises(InferQueueError, match=r"missing\.gguf"):
        Remotes(good, Settings(), r1=bad, r2=bad).serve(2)


@pytest.mark.slow
def test_a_request_too_long_for_the_pools_that_are_left_holds_up_nobody_and_then_fails(
    pair, monkeypatch
):
    service = pair("mock", replicas=1, second={"kv_tokens": 256})
    service.add_replica()
    until(lambda: service.bus.request_log.serving_replicas == 2)
    service.drain("1", True)
    until(lambda: service.bus.request_log.replicas["1"].state == "drained")
    longs = [submit(service, "word " * 300, 1) for _ in range(6)]
    shorts = [submit(service, "Hi.", 9, {"ignore_eos": True}) for _ in range(20)]
    assert {one.wait().outcome for one in shorts} == {"completed"} and not longs[0].result
    monkeypatch.setattr(queue_timeouts, "OVERSIZED_WAIT_S", 0.0)
    assert all("hold only 256 tokens" in one.wait().reason for one in longs)


def test_only_a_replica_that_found_a_place_can_be_given_up(monkeypatch):
    clock = mock.Mock(monotonic=lambda: clock.now, now=0.0)
    monkeypatch.setattr("scheduler.serving.replicas.supervisor.time", clock)
    fleet = ReplicaSupervisor(1, lambda *_: mock.Mock(), print, clustered=True)
    (member,) = fleet.members.values()
    for news in [[ReplicaStopped("no head")]] * 20 + [
        [ReplicaPlaced("box"), ReplicaStopped("it crashed")]
    ] * 3:
        assert member.state == "waiting" and not fleet.hopeless
        for one in news:
            fleet.believe(FromReplica("1", member.life, one))
        clock.now += 20
        fleet.watch()
    fleet.close(0.0)
    assert fleet.hopeless and member.state == "lost"


def test_a_box_that_replaces_another_gets_a_replica_and_the_last_hope_is_not_drained():
    fleet = ReplicaSupervisor(2, lambda *_: mock.Mock(), print, clustered=True)
    with pytest.raises(InferQueueError, match="No replica but 1 serves"):
        fleet.drain("1", True)
    fleet.members["1"].state = "serving"
    for places in (1, 2):  # the second box goes and comes back, and its replica has waited
        fleet.follow(places)
    fleet.drain("2", True)
    for places in (2, 1, 2, 2):
        fleet.follow(places)
    assert [one.state for one in fleet.members.values()] == ["serving", "drained", "waiting"]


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
    """Only the drain moves it. `soonest` would go by measured times, and may rather read again."""
    path = architectures.write_random_model(tmp_path / "m.gguf", getattr(architectures, design)())
    service = pair(path, replicas=1, second=second, placement="sticky")
    sampling = {"grammar": "start: /[a-z]{1500}/", "repeat_penalty": 1.3}
    alone = submit(service, "abc " * 100, None, sampling, cache_scope=None)
    alone.wait()
    moving = submit(service, "abc " * 100, None, sampling, cache_scope=None)
    until(lambda: moving.text)
    usurper = submit(service, "Go on.", 3000, {"ignore_eos": True})
    service.move_to_front(usurper.id)
    until(lambda: events_of(service, ev.Paused))
    service.set_controls(held=True)
    service.add_replica()
    until(lambda: service.bus.request_log.serving_replicas == 2)
    service.drain("1", True)
    until(lambda: service.bus.request_log.replicas["1"].state != "serving")
    service.set_controls(held=False)
    assert moving.wait().reason == "stop" and replicas_of(service, moving)[-1] == "2"
    (task,) = (e.tasks[moving.id] for e in service.remotes.named["2"].errands if e.tasks)
    assert task.resumed_tokens and (task.kv_payload is not None) == with_state
    assert len(moving.text) == 1500 and (moving.text == alone.text or not with_state)
    assert usurper.wait().output_tokens == 3000
    until(lambda: service.bus.request_log.replicas["1"].state == "drained")
