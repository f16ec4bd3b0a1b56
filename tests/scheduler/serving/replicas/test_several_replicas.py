"""One service with two replicas, and nothing but pickled messages between them."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from fakes.pickled_replicas import PickledCluster
from helpers import events_of, submit, until

from benchmarks.synthetic_models import architectures
from scheduler.backends.interface import EngineOptions
from scheduler.core import events as ev
from scheduler.core.dispatch import queue_timeouts
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError

IGNORE_EOS = {"ignore_eos": True}


@pytest.fixture
def clusters():
    """Starts services whose replicas have one slot each. `second` changes replica 2's options."""
    services = []

    def start(model, replicas=2, second=None, **settings):
        options = EngineOptions(model=str(model), slots=1, kv_tokens=4096, threads=1)
        options_by_name = {"2": replace(options, **second or {})}
        service = PickledCluster(options, Settings(slots=1, **settings), options_by_name).serve(
            replicas
        )
        services.append(service)
        until(lambda: service.bus.request_log.serving_replicas == replicas and service.has_replica)
        return service

    yield start
    for service in services:
        service.close()


def write_tiny_model(folder, architecture=architectures.full_attention):
    return architectures.write_random_model(folder / "m.gguf", architecture())


def replicas_that_ran(service, request):
    return [start.replica for start in events_of(service, ev.Started) if start.id == request.id]


def add_second_replica(service):
    service.add_replica()
    until(lambda: service.bus.request_log.serving_replicas == 2)


def test_both_replicas_serve_preempt_and_cancel_under_one_set_of_fair_shares(clusters):
    service = clusters("mock")
    longs = [submit(service, f"Long {n}.", 3000, IGNORE_EOS, tenant="jobs") for n in range(2)]
    until(lambda: all(one.text for one in longs))
    flood = [submit(service, f"More {n}.", 3000, IGNORE_EOS, tenant="jobs") for n in range(30)]
    shorts = [submit(service, f"Hi {n}.", 3, IGNORE_EOS, tenant="chat") for n in range(6)]
    assert {(one.wait().outcome, one.result.output_tokens) for one in shorts} == {("completed", 3)}
    assert not any(one.result for one in (*longs, *flood)) and events_of(service, ev.Paused)
    for one in (*longs, *flood):
        service.cancel(one.id, "test")
    assert {one.wait().outcome for one in (*longs, *flood)} == {"cancelled"}
    assert Counter(end.id for end in events_of(service, ev.Ended)) == Counter(range(1, 39))
    assert {start.replica for start in events_of(service, ev.Started)} == {"1", "2"}
    assert {arrival.model for arrival in events_of(service, ev.Arrived)} == {"mock"}


@pytest.mark.model
def test_two_real_replicas_give_the_answers_that_one_does(clusters, services, tmp_path):
    path = write_tiny_model(tmp_path)
    sampling = {
        "grammar": "start: /[a-z]{300}/",
        "top_logprobs": 2,
        "logit_bias": {5: -float("inf")},
    }

    def answers_of(service):
        requests = [submit(service, f"{n} abc", None, sampling, cache_scope=None) for n in range(6)]
        return [(one.wait().reason, one.text) for one in requests]

    # By default, a replica whose warm-up was disturbed seems so slow that it may get no request.
    cluster = clusters(path, policy="fifo", placement="round-robin")
    answers = answers_of(cluster)
    assert answers == answers_of(services(path, slots=1, threads=1)) and len(set(answers)) > 1
    assert {start.replica for start in events_of(cluster, ev.Started)} == {"1", "2"}


@pytest.mark.slow
def test_a_lost_replicas_answer_resumes_elsewhere_and_its_later_messages_are_ignored(clusters):
    service = clusters("mock")
    whole = submit(service, "Go on.", 150, IGNORE_EOS)
    interrupted = submit(service, "Go on.", 150, IGNORE_EOS)
    until(lambda: len(interrupted.text) > 50)
    service.remotes.named[replicas_that_ran(service, interrupted)[0]].lose()
    assert interrupted.wait().output_tokens == whole.wait().output_tokens == 150
    assert interrupted.text == whole.text and len(replicas_that_ran(service, interrupted)) > 1
    assert Counter(end.id for end in events_of(service, ev.Ended)) == {1: 1, 2: 1}


@pytest.mark.model
def test_one_replica_that_cannot_load_does_not_stop_the_start(tmp_path):
    good = EngineOptions(model=str(write_tiny_model(tmp_path)), threads=1)
    bad = replace(good, model=str(tmp_path / "missing.gguf"))
    with closing(PickledCluster(good, Settings(), {"1": bad}).serve(2)) as service:
        assert submit(service, "abc", 2).wait().outcome == "completed"
        assert "missing.gguf" in service.bus.request_log.replicas["1"].why
    with pytest.raises(InferQueueError, match=r"missing\.gguf"):
        PickledCluster(good, Settings(), {"1": bad, "2": bad}).serve(2)


@pytest.mark.slow
def test_a_request_too_long_for_the_remaining_replicas_blocks_nobody_and_then_fails(
    clusters, monkeypatch
):
    service = clusters("mock", replicas=1, second={"kv_tokens": 256})
    add_second_replica(service)
    service.drain_replica("1")
    until(lambda: service.bus.request_log.replicas["1"].state == "drained")
    longs = [submit(service, "word " * 300, 1) for _ in range(6)]
    shorts = [submit(service, "Hi.", 9, IGNORE_EOS) for _ in range(20)]
    assert {one.wait().outcome for one in shorts} == {"completed"} and not longs[0].result
    monkeypatch.setattr(queue_timeouts, "OVERSIZED_WAIT_S", 0.0)
    assert all("hold only 256 tokens" in one.wait().reason for one in longs)


@pytest.mark.model
@pytest.mark.parametrize(
    ("architecture", "second", "with_kv"),
    [
        (architectures.full_attention, {}, True),
        (architectures.hybrid, {}, True),
        (architectures.sliding_window, {}, True),
        (architectures.full_attention, {"kv_type": "q8_0"}, False),
    ],
)
def test_a_preempted_answer_migrates_with_its_kv_cache_only_between_like_replicas(
    clusters, tmp_path, architecture, second, with_kv
):
    # Under `sticky` only the drain moves it. `soonest` goes by measured times, and may recompute.
    path = write_tiny_model(tmp_path, architecture)
    service = clusters(path, replicas=1, second=second, placement="sticky")
    sampling = {"grammar": "start: /[a-z]{1500}/", "repeat_penalty": 1.3}
    undisturbed = submit(service, "abc " * 100, None, sampling, cache_scope=None)
    undisturbed.wait()
    migrating = submit(service, "abc " * 100, None, sampling, cache_scope=None)
    until(lambda: migrating.text)
    urgent = submit(service, "Go on.", 3000, IGNORE_EOS)
    service.move_to_front(urgent.id)
    until(lambda: events_of(service, ev.Paused))
    service.set_controls(held=True)
    add_second_replica(service)
    service.drain_replica("1")
    until(lambda: service.bus.request_log.replicas["1"].state != "serving")
    service.set_controls(held=False)
    assert migrating.wait().reason == "stop" and replicas_that_ran(service, migrating)[-1] == "2"
    batches = service.remotes.named["2"].batches
    (task,) = (batch.tasks[migrating.id] for batch in batches if batch.tasks)
    assert task.resumed_tokens and (task.kv_payload is not None) == with_kv
    assert len(migrating.text) == 1500 and (migrating.text == undisturbed.text or not with_kv)
    assert urgent.wait().output_tokens == 3000
    until(lambda: service.bus.request_log.replicas["1"].state == "drained")
