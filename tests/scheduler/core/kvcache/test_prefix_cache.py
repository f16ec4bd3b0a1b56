"""The prefix cache, on an engine that checks what every cell was computed from."""

import random
from collections import Counter

import pytest
from core_rig import Rig, seeds
from samples.cache_traffic import HYBRID, WINDOWED, words

from scheduler.core import events as ev
from scheduler.core.cost_model import CPU_PRIOR, GPU_PRIOR, CostModel
from scheduler.core.kvcache.prefix_tree import PrefixNode
from scheduler.core.kvcache.reuse_prediction import QUICK, ReusePredictor, turn_kind
from scheduler.core.kvcache.usage_by_conversation import cache_usage
from scheduler.core.step_plan import DiscardPage, RestorePage
from scheduler.policies import LIVE

each_kind_of_model = pytest.mark.parametrize(
    "pause", [None, HYBRID, WINDOWED], ids=["full", "hybrid", "window"]
)


def caching_rig(policy="boost", cost=CPU_PRIOR, **settings):
    """Returns a rig that keeps idle prefixes."""
    return Rig(policy, cost, **{"cached_prefixes": 4, "step_tokens": 128, **settings})


def run_turn(rig, tokens, output=4, **more):
    """Runs one request to its end, and predictor its `Started` event."""
    id = rig.add(output, tokens=tokens, **more)
    rig.finish()
    return rig.start_of(id)


@each_kind_of_model
@pytest.mark.parametrize("seed", seeds(25))
def test_random_turns_pauses_and_evictions_never_give_a_wrong_cell(seed, pause):
    rng = random.Random(seed)
    rig = caching_rig(
        rng.choice(list(LIVE)),
        rng.choice([CPU_PRIOR, GPU_PRIOR]),
        slots=rng.randint(1, 4),
        kv_tokens=rng.randint(260, 600),
        host_tokens=rng.choice([None, 0, 150, 600]),
        cached_prefixes=rng.choice([1, 4]),
        step_tokens=rng.choice([16, 64]),
        max_stall_s=rng.choice([None, 0.5]),
        pause=pause,
    )
    texts = [words(system, 40) for system in range(2)]
    for _ in range(350):
        roll = rng.random()
        if roll < 0.15:
            text = rng.choice(texts[-8:] + texts[:2])
            text = text[: rng.choice([200, 200, rng.randint(1, 200)])]
            text = text + words(rng.random(), rng.choice([0, 3, 30]))
            output = rng.choice([1, 5, 25])
            for _ in range(rng.choice([1, 1, 3])):
                rig.add(
                    output, tokens=text, scope=rng.choice("aab"), last_message_end=len(text) - 3
                )
            texts.append(text + [7] * output)
        elif roll < 0.18:
            rig.cancel(rig.last_id - rng.randint(0, 4))
        elif roll < 0.2:
            rig.dispatcher.move_to_front(rig.last_id)
        rig.step()
    rig.finish()
    rig.step()
    kv_cache = rig.replica_view.kv_cache
    assert kv_cache.running_cells == 0 and rig.instance.engine.cells == kv_cache.idle_cells
    assert sum(page.size for page in rig.instance.engine.pages.values()) == kv_cache.host_cells
    can_reuse = pause is None or rig.settings.host_tokens != 0
    assert any(start.cached_tokens for start in rig.events_of(ev.Started)) == can_reuse


@each_kind_of_model
@pytest.mark.parametrize("policy", LIVE)
def test_requests_that_come_together_prefill_their_prefix_once_and_all_run(policy, pause):
    rig = caching_rig(policy, slots=8, kv_tokens=2560, pause=pause, host_tokens=4000)
    for number in range(8):
        rig.add(30, tokens=words("system", 1500) + words(number, 20))
    prefilled = together = 0
    while rig.dispatcher.requests:
        prefilled += rig.step().work.prefill
        together = max(together, len(rig.replica_view.running))
    assert (prefilled, together, rig.events_of(ev.Paused)) == (1500 + 8 * 20, 8, [])


@each_kind_of_model
def test_the_answers_to_one_short_prompt_prefill_it_once(pause):
    rig = caching_rig(pause=pause)
    for _ in range(4):
        rig.add(5, tokens=words(0, 20))
    rig.finish()
    assert [start.cached_tokens for start in rig.events_of(ev.Started)] == [0, 19, 19, 19]


@each_kind_of_model
def test_more_slots_do_not_make_the_search_for_prefixes_costlier(pause, monkeypatch):
    compared = Counter()
    match_end = PrefixNode.match_end

    def counting(*arguments):
        compared[slots] += 1
        return match_end(*arguments)

    monkeypatch.setattr(PrefixNode, "match_end", counting)
    for slots in (4, 48):
        rig = caching_rig(cost=GPU_PRIOR, slots=slots, kv_tokens=1500, pause=pause)
        for number in range(64):
            rig.add(2, tokens=words("template", 12) + words(number, 10))
        rig.finish()
    assert compared[48] < 3 * compared[4] < 3 * 64 * 10


def test_a_request_that_waits_for_a_shared_prefix_holds_nobody_up():
    rig = Rig(slots=8, cached_prefixes=8, step_tokens=50, cost=GPU_PRIOR)
    prefix = [1] * 100
    long = rig.add(2, tokens=[2] * 2000)
    _ = rig.add(2, tokens=prefix + [3] * 3000)
    rig.step()
    follower = rig.add(2, tokens=[*prefix, 4])
    bystander = rig.add(2, tokens=[5] * 150)
    rig.step()
    assert bystander in rig.replica_view.running and follower not in rig.replica_view.running
    rig.finish()
    assert [ended.id for ended in rig.events_of(ev.Ended)][:3] == [follower, bystander, long]
    assert rig.start_of(follower).cached_tokens == 100


def test_a_request_prefills_for_itself_when_the_one_that_it_waits_for_is_cancelled():
    rig = caching_rig()
    leader, follower = (rig.add(5, tokens=[*words(0, 900), n]) for n in range(2))
    rig.step()
    rig.cancel(leader)
    rig.finish()
    assert (
        rig.start_of(follower).cached_tokens == 128
        and rig.events_of(ev.Ended)[-1].output_tokens == 5
    )


@each_kind_of_model
def test_an_evicted_prefix_is_restored_from_host_memory(pause):
    rig = caching_rig(kv_tokens=1000, host_tokens=2000, pause=pause)
    for chat in range(3):
        run_turn(rig, words(chat, 800))
    start = run_turn(rig, [*words(0, 800), *[7] * 4, 1, 2])
    assert (start.cached_tokens, start.miss) == (803, None) and start.restored_tokens > 600


@each_kind_of_model
def test_a_lower_host_limit_holds_at_once_and_paused_answers_go_last(pause):
    rig = caching_rig(kv_tokens=1000, pause=pause)
    for chat in range(3):
        run_turn(rig, words(chat, 400))
    id = rig.add(20, tokens=words("paused", 400))
    while len(rig.events_of(ev.Prefilled)) < 4:
        rig.step()
    scheduler = rig.instance.scheduler
    engine = rig.instance.engine
    scheduler.unload(rig.now)
    rig.step()
    for limit in (450, 0):
        scheduler.set_host_limit(limit)
        assert {type(op) for op in rig.step().ops} == {DiscardPage}
        assert sum(page.size for page in engine.pages.values()) <= limit
        assert scheduler.requests[id].cached_tokens == (400 if limit else 0)
    scheduler.loaded = True
    rig.finish()
    assert rig.events_of(ev.Ended)[-1].output_tokens == 20


def test_nothing_is_copied_where_recomputing_is_cheaper():
    rig = caching_rig(
        cost=CostModel(GPU_PRIOR.decode_s, prefill_s=1e-5, copy_s=1e-3), kv_tokens=1000
    )
    for chat in range(3):
        run_turn(rig, words(chat, 800))
    assert rig.replica_view.kv_cache.host_cells == 0
    assert run_turn(rig, words(0, 810)).miss == "evicted"


def test_sharing_survives_a_pause():
    rig = caching_rig(slots=2, kv_tokens=1500)
    for number in range(2):
        rig.add(60, tokens=words("system", 1000) + words(number, 100))
    while len(rig.events_of(ev.Prefilled)) < 2:
        rig.step()
    rig.dispatcher.move_to_front(rig.add(20, tokens=words("other", 330)))
    restored = 0
    while rig.dispatcher.requests:
        restored += sum(op.size for op in rig.step().ops if isinstance(op, RestorePage))
    assert len(rig.events_of(ev.Paused)) == 1 and 0 < restored <= 110


@each_kind_of_model
def test_scopes_stay_apart_in_host_memory_too(pause):
    rig = caching_rig(kv_tokens=1000, host_tokens=5000, pause=pause)
    run_turn(rig, words(0, 800), scope="ann")
    run_turn(rig, words(1, 990), scope="ann")
    starts = [run_turn(rig, words(0, 800), scope=scope) for scope in ("bob", "ann")]
    assert [(s.cached_tokens, s.miss) for s in starts] == [(0, "new"), (799, None)]


@pytest.mark.parametrize("pause", [HYBRID, WINDOWED])
def test_a_checkpoint_is_kept_where_the_last_message_ends_and_where_prompts_part(pause):
    rig = caching_rig(pause=pause)
    run_turn(rig, [*words(0, 300), 1, 2, 3], last_message_end=300)
    assert run_turn(rig, [*words(0, 300), 1, 9, *words(1, 50)]).cached_tokens == 300
    starts = [run_turn(rig, words(0, 200) + words(chat, 50)) for chat in (2, 3)]
    assert [start.cached_tokens for start in starts] == [0, 200]


def test_each_miss_has_its_reason():
    rig = caching_rig(kv_tokens=1000, host_tokens=0)
    first = words("system", 300) + words("task", 300)
    assert run_turn(rig, first).miss == "new"
    assert run_turn(rig, words("system", 300) + words("other", 100), key="b").miss == "new"
    second = first + words(2, 200)
    assert run_turn(rig, second).miss is None
    changed = run_turn(rig, second[:701] + words(3, 200))
    assert (changed.miss, changed.changed_at, changed.cached_tokens) == ("changed", 701, 701)
    run_turn(rig, words("flood", 990))
    assert run_turn(rig, second[:701] + words(3, 210)).miss == "evicted"
    rekeyed = run_turn(rig, words("system", 123) + words("new date", 300), key="b")
    assert (rekeyed.miss, rekeyed.changed_at) == ("changed", 123)
    assert [a.conversation for a in rig.events_of(ev.Arrived)] == [1, 2, 1, 1, 5, 1, 2]


@pytest.mark.parametrize(("policy", "kept"), [("boost", 0), ("fifo-lru", 1)])
def test_an_agent_that_called_a_tool_outlasts_a_newer_chat(policy, kept):
    rig = caching_rig(policy, kv_tokens=1000, host_tokens=0)
    run_turn(rig, words(0, 400), calls=True)
    run_turn(rig, words(1, 400))
    run_turn(rig, words(2, 500))
    assert run_turn(rig, words(kept, 410)).cached_tokens == 400


def test_a_prefix_that_a_waiting_request_needs_goes_last():
    rig = caching_rig("fifo", slots=1, kv_tokens=1000, host_tokens=0)
    run_turn(rig, words(0, 400))
    run_turn(rig, words(1, 400), calls=True)
    rig.add(4, tokens=words(2, 500))
    assert run_turn(rig, words(0, 410)).cached_tokens == 400


def test_the_chance_of_a_return_is_learned_from_the_gaps():
    predictor = ReusePredictor()
    called = turn_kind(QUICK, True)
    ended = turn_kind(QUICK, False)
    for number in range(200):
        predictor.turn_ended(called, number)  # This conversation never returns.
        predictor.turn_ended(ended, number).note_return(number + 3)
    forecast = predictor.refit_if_due(2000.0)
    assert forecast.hit_density(ended, 1) > 20 * forecast.hit_density(called, 1)
    assert forecast.chances[ended] > 0.9 > 0.2 > forecast.chances[called]


def test_an_uncached_request_is_not_starved_by_cached_ones():
    rig = caching_rig(slots=1, kv_tokens=6000, dial=2.0)
    texts = [words(agent, 1000) for agent in range(3)]
    for text in texts:
        rig.add(10, tokens=text)
    rig.finish()
    ids = [rig.add(10, tokens=text) for text in texts]
    uncached = rig.add(10, tokens=words("cold", 2000))
    arrived_s = rig.now
    window_s = 0.0
    while uncached not in rig.dispatcher.running:
        rig.step()
        window_s = max(window_s, rig.dispatcher.estimates.window_s)
        ids = [
            id if id in rig.dispatcher.requests else rig.add(10, tokens=text)
            for id, text in zip(ids, texts, strict=True)
        ]
        assert rig.now < arrived_s + window_s + 2
    assert len(rig.events_of(ev.Ended)) > 6


def test_the_usage_report_tells_what_is_shared_from_what_is_each_conversations():
    rig = caching_rig(kv_tokens=1000, host_tokens=5000)
    for chat in range(3):
        run_turn(rig, words("system", 200) + words(chat, 300), output=1)
    usage = cache_usage(rig.replica_view.kv_cache)
    assert (usage.shared_pool, usage.shared_host, usage.conversations) == (200, 0, 3)
    assert [each.pool + each.host for each in usage.largest] == [300] * 3 and usage.host >= 100
