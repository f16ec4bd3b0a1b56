"""An upstream's limit and speed are found and followed, against an upstream on a virtual clock."""

import math
import random
from collections import deque
from dataclasses import dataclass

import pytest

from scheduler.core.cost_model import GPU_PRIOR, StepWork
from scheduler.core.settings import MAX_UPSTREAM_SLOTS
from scheduler.core.upstream.concurrency_between_models import ModelTurns
from scheduler.core.upstream.concurrency_limit import ConcurrencyLimit, Limit, UpstreamLoad


@dataclass(eq=False)
class _Request:
    id: int | None  # Another caller's request has none.
    prompt: int
    length: int
    streams: bool = True
    ready_at: float = 0.0
    prefilled: int = 0
    generated: int = 0


@dataclass
class SimulatedUpstream:
    """It batches continuously, with chunked prefill. A test may change any field between runs."""

    slots: int
    kind: str = "other"
    step_s: float = 0.02
    row_s: float = 0.004
    prefill_s: float = 0.0005
    latency_s: float = 0.03  # A request reaches the queue after up to this time, so some overtake.
    load_s: float = 0.0
    noise: float = 0.2  # The standard deviation of the logarithm of its speed, which drifts.
    outsiders: int = 0  # Other callers keep this many requests there.
    seed: int = 0

    def __post_init__(self):
        self.now = 0.0
        self.limit = ConcurrencyLimit(GPU_PRIOR, self.kind == "Ollama")
        if self.kind in ("llama-server", "SGLang"):
            self.limit.set_told(self.slots)
        self.history = []  # Each step's seconds and limit.
        self._random = random.Random(self.seed)
        self._waiting, self._running = [], []
        self._slowness = self._poll_at = self._sent = 0
        self.limit.note_load(self._load(0), self.now)

    def burst(self, count, lengths=(20, 120), prompts=(20, 200), streams=True, direct=False):
        """Runs requests of sizes in these ranges, and returns the seconds that they took."""
        sizes = random.Random(self.seed + self._sent)
        queue = deque(
            _Request(self._sent + i + 1, sizes.randint(*prompts), sizes.randint(*lengths), streams)
            for i in range(count)
        )
        self._sent += count
        self.history.clear()
        started_at = self.now
        while queue or self.limit.in_flight:
            while queue and (direct or self.limit.in_flight < self.limit.limit(self.now).slots):
                request = queue.popleft()
                self.limit.note_sent(request.id, self.now, request.prompt, streams)
                self._receive(request)
            limit = self.limit.limit(self.now)
            seconds = self._step()
            if queue:
                self.history.append((seconds, limit))
        return self.now - started_at

    def share_of_time(self, is_so):
        """Returns for how much of the last burst `is_so(limit)` held, while requests were left."""
        total_s = sum(seconds for seconds, _ in self.history)
        return sum(seconds for seconds, limit in self.history if is_so(limit)) / total_s

    def _receive(self, request):
        request.ready_at = max(self.now, self.load_s)
        request.ready_at += self.latency_s * self._random.uniform(0.7, 1)
        self._waiting.append(request)
        self._waiting.sort(key=lambda waiting: waiting.ready_at)

    def _step(self):
        while sum(not r.id for r in self._waiting + self._running) < self.outsiders:
            self._receive(_Request(None, 50, self._random.randint(200, 600)))
        waiting, running = self._waiting, self._running
        while waiting and waiting[0].ready_at <= self.now and len(running) < self.slots:
            running.append(waiting.pop(0))
        queued = sum(request.ready_at <= self.now for request in waiting)
        budget = 512
        for request in running:
            chunk = min(budget, request.prompt - request.prefilled)
            request.prefilled += chunk
            budget -= chunk
        self._slowness = 0.95 * self._slowness + self._random.gauss(0, self.noise * 0.31)
        seconds = self.step_s + self.row_s * (len(running) - 1) + self.prefill_s * (512 - budget)
        seconds = seconds * math.exp(self._slowness) if running else 0.005
        self.now += seconds
        for request in [r for r in running if r.prefilled == r.prompt]:
            request.generated += 1
            if request.id and request.streams:
                self.limit.note_tokens(request.id, self.now, request.generated)
            if request.generated >= request.length:
                running.remove(request)
                if request.id:
                    self.limit.note_ended(request.id, self.now, request.length)
        if self.now >= self._poll_at:
            self._poll_at = self.now + 0.25
            self.limit.note_load(self._load(queued), self.now)
        return seconds

    def _load(self, queued):
        if self.kind == "llama-server":
            return UpstreamLoad(running=len(self._running))
        if self.kind in ("vLLM", "SGLang"):
            return UpstreamLoad(running=len(self._running), waiting=queued)
        return UpstreamLoad(is_loaded=self.now >= self.load_s)


@pytest.mark.parametrize(
    ("kind", "slots"),
    [("Ollama", 1), ("Ollama", 3), ("Ollama", 8), ("other", 2), ("other", 16), ("vLLM", 6)],
)
def test_streams_show_the_limit_early_in_the_first_burst(kind, slots):
    upstream = SimulatedUpstream(slots, kind, load_s=0.5 if kind == "Ollama" else 0)
    upstream.burst(30 + 3 * slots)
    assert upstream.history[-1][1] == Limit(slots, "measured")
    assert upstream.share_of_time(lambda limit: limit.slots == slots) > 0.7


@pytest.mark.parametrize("lengths", [(20, 120), (50, 50)])
@pytest.mark.parametrize("slots", [1, 2, 4])
def test_whole_answers_show_the_limit_within_the_first_burst(slots, lengths):
    upstream = SimulatedUpstream(slots, "Ollama", load_s=1.0, noise=0.1)
    upstream.burst(40, lengths, streams=False)
    assert upstream.share_of_time(lambda limit: limit.slots == slots) > 0.5
    assert upstream.share_of_time(lambda limit: limit.slots < slots) == 0


@pytest.mark.parametrize(("kind", "streams"), [("Ollama", True), ("other", False), ("vLLM", False)])
def test_finding_the_limit_costs_little_throughput(kind, streams):
    direct_s, limited_s = (
        SimulatedUpstream(4, kind, noise=0, latency_s=0.005).burst(
            40, streams=streams, direct=direct
        )
        for direct in (True, False)
    )
    assert direct_s / limited_s > 0.97


@pytest.mark.parametrize("streams", [True, False])
def test_a_slow_first_token_is_not_taken_for_a_queue(streams):
    upstream = SimulatedUpstream(1000, latency_s=1.0, row_s=0, prefill_s=0, noise=0.05)
    upstream.burst(200, (20, 60), (5, 10), streams)
    assert upstream.history[-1][1].slots > 64


def test_requests_that_overtook_each_other_do_not_prove_more_slots():
    """These are the times and tokens of a real Ollama with one slot, on a busy machine."""
    sent = (3.89, 4.54, 4.54, 4.54, 4.54, 8.62, 9.1, 9.88, 11.3, 12.18)
    ended = (8.61, 9.87, 9.09, 12.17, 11.29, 13.06, 14.6, 15.47, 16.37, 17.43)
    tokens = (15, 16, 20, 32, 33, 17, 18, 19, 21, 22)
    limit = ConcurrencyLimit(GPU_PRIOR, is_ollama=True)
    for now, id in sorted((now, id) for times in (sent, ended) for id, now in enumerate(times)):
        if now == sent[id]:
            limit.note_sent(id, now, 10, streams=False)
        else:
            limit.note_ended(id, now, tokens[id])
        assert limit.limit(now).slots <= 5


def test_a_long_prompt_is_not_taken_for_a_queue():
    upstream = SimulatedUpstream(8, "Ollama", row_s=0)
    upstream.burst(12, (300, 300), (4000, 6000))
    assert upstream.share_of_time(lambda limit: limit.source == "measured" and limit.slots < 8) == 0


@pytest.mark.parametrize(
    ("kind", "streams"), [("Ollama", True), ("Ollama", False), ("vLLM", False)]
)
def test_the_limit_follows_a_change_that_was_not_announced(kind, streams):
    upstream = SimulatedUpstream(4, kind, step_s=0.1, noise=0.1)
    for upstream.slots in (4, 2, 6):
        upstream.burst(90, (10, 50), streams=streams)
        settled = [limit.slots for _, limit in upstream.history if limit.source == "measured"]
        assert settled[-1] == upstream.slots


@pytest.mark.parametrize("is_unload_seen", [True, False])
def test_a_quick_restart_of_ollama_is_followed_within_a_burst_of_short_answers(is_unload_seen):
    upstream = SimulatedUpstream(
        3, "Ollama", step_s=4e-3, row_s=2e-4, prefill_s=1e-5, latency_s=0.01
    )
    for upstream.slots in (3, 1, 6):
        if is_unload_seen:
            upstream.limit.note_load(UpstreamLoad(is_loaded=False), upstream.now)
            upstream.load_s = upstream.now + 0.3
        upstream.burst(40 if is_unload_seen or upstream.slots < 6 else 300, (40, 60))
        assert upstream.share_of_time(lambda limit: limit.slots == upstream.slots) > 0.4


@pytest.mark.parametrize("kind", ["llama-server", "SGLang", "vLLM"])
def test_other_callers_slots_are_left_to_them_until_they_go(kind):
    upstream = SimulatedUpstream(4, kind)
    upstream.burst(12)
    upstream.outsiders = 2
    upstream.burst(20)
    assert upstream.share_of_time(lambda limit: limit == Limit(2, "shared")) > 0.7
    upstream.outsiders = 0
    upstream.burst(40)
    assert upstream.history[-1][1].slots >= 4


def test_told_slots_are_used_from_the_first_request_and_never_exceeded():
    upstream = SimulatedUpstream(6, "llama-server")
    upstream.burst(40, prompts=(20, 2000))
    assert {limit for _, limit in upstream.history} == {Limit(6, "told")}


def test_preemptions_lower_the_limit_for_as_long_as_memory_is_short():
    limit = ConcurrencyLimit(GPU_PRIOR)
    for id in range(20):
        limit.note_sent(id, 0.0, 100, streams=False)
    limit.note_load(UpstreamLoad(running=20, waiting=0, kv_used=0.99, preemptions=7), 1.0)
    assert limit.limit(1.0).slots > 20  # Those preemptions were before our time.
    limit.note_load(UpstreamLoad(running=19, waiting=1, kv_used=0.99, preemptions=8), 2.0)
    assert limit.limit(2.0) == Limit(17, "memory")
    smaller = UpstreamLoad(running=20, waiting=0, kv_used=0.3, preemptions=8)
    limit.note_load(smaller, 2.1)
    assert limit.limit(2.1).slots < 20  # They may only have just started.
    limit.note_load(smaller, 9.0)
    assert limit.limit(9.0).slots > 20


@pytest.mark.parametrize("ends_between_polls", [True, False])
def test_short_answers_that_were_never_seen_to_run_prove_no_slots_for_later(ends_between_polls):
    limit = ConcurrencyLimit(GPU_PRIOR)
    idle = UpstreamLoad(running=0, waiting=0)
    limit.note_load(idle, 0.0)
    for id in range(5):
        limit.note_sent(id, 0.01, 10, streams=False)
    for id in range(5):
        limit.note_ended(id, 0.1, 4)
        if not ends_between_polls:
            limit.note_sent(id, 0.1, 10, streams=False)
    limit.note_load(idle, 0.25)
    assert limit.limit(0.25).slots == (5 if ends_between_polls else 9)
    for id in range(limit.in_flight):
        limit.note_ended(id, 0.3, 4)
    assert limit.limit(2.0) == Limit(5, "probing")


@pytest.mark.parametrize(("seconds", "tokens", "slots"), [(0.02, 0, 2), (5.0, 0, 1), (0.02, 1, 1)])
def test_only_a_brief_embedding_is_sent_ahead_of_a_free_slot(seconds, tokens, slots):
    limit = ConcurrencyLimit(GPU_PRIOR, is_ollama=True)
    for id in range(2):
        limit.note_sent(id, 0.0, 10, streams=False)
    limit.note_refused(1, 0.0)
    limit.note_ended(0, seconds, tokens)
    assert limit.limit(seconds) == Limit(slots, "measured")


def test_a_refusal_lowers_the_limit_until_one_more_request_has_run():
    limit = ConcurrencyLimit(GPU_PRIOR)
    limit.set_told(8)
    for id in range(3):
        limit.note_sent(id, 0.0, 10, streams=True)
    limit.note_refused(2, 0.1)
    assert limit.limit(0.2) == Limit(2, "measured")
    assert limit.limit(5.0) == Limit(3, "probing")
    limit.note_sent(2, 5.0, 10, streams=True)
    for id in range(3):
        limit.note_tokens(id, 5.1, 1)
    limit.note_tokens(2, 5.2, 2)
    assert limit.limit(5.2) == Limit(8, "told")


def test_a_client_cannot_raise_ollamas_limit_by_asking_for_many_answers():
    limit = ConcurrencyLimit(GPU_PRIOR, is_ollama=True)
    limit.note_sent(0, 0.0, 10, streams=True, answers=100)
    limit.note_tokens(0, 0.1, 1)
    limit.note_tokens(0, 0.2, 2)
    assert limit.limit(0.2).slots == 2


def test_a_first_token_that_overtakes_an_end_does_not_prove_a_slot():
    limit = ConcurrencyLimit(GPU_PRIOR, is_ollama=True)
    for id in range(2):
        limit.note_sent(id, 0.0, 10, streams=True)
    limit.note_tokens(0, 0.1, 1)
    limit.note_tokens(0, 0.2, 2)
    limit.note_tokens(1, 0.21, 1)
    limit.note_ended(0, 0.22, 2)
    limit.note_tokens(1, 0.3, 2)
    assert limit.limit(0.3).slots == 2


@pytest.mark.parametrize("streams", [True, False])
def test_the_cost_model_is_fitted_to_the_times_of_answers(streams):
    upstream = SimulatedUpstream(4, "llama-server", step_s=0.05, row_s=0.02, noise=0, latency_s=0)
    for count in (1, 12, 1, 2, 12):
        upstream.burst(count, (40, 120), (50, 600), streams)
        upstream.limit.times.close_period()
    cost = upstream.limit.times.cost
    assert cost.decode_step_s(1, 400) == pytest.approx(0.05, rel=0.2)
    assert cost.decode_step_s(4, 1600) == pytest.approx(0.11, rel=0.2)
    if streams:
        assert cost.prefill_base_s + cost.prompt_s(400) == pytest.approx(0.28, rel=0.3)


def test_a_batch_that_was_timed_in_a_slow_moment_still_seems_to_pay():
    upstream = SimulatedUpstream(2, "llama-server", step_s=0.1, noise=0)
    upstream.burst(4)
    upstream.step_s = 0.01
    upstream.burst(1, (1000, 1000))
    upstream.limit.times.close_period()
    cost = upstream.limit.times.cost
    assert cost.batch_s(2) < 2 * cost.batch_s(1)


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_events_leaves_a_usable_limit_and_cost_model(seed):
    chance = random.Random(seed)
    limit = ConcurrencyLimit(GPU_PRIOR, is_ollama=seed % 2 == 0)
    now = 0.0
    generated = {}
    for new_id in range(400):
        now += chance.choice((0, 0, 1e-9, 0.01, 0.3, 20))
        id = chance.choice([*generated, new_id, new_id])
        count = chance.choice((0, 1, 1, 7, 300, 10**6))
        event = chance.random()
        if id not in generated:
            limit.note_sent(id, now, count, chance.random() < 0.5, chance.choice((1, 1, 3)))
            generated[id] = 0
        elif event < 0.5:
            generated[id] += count
            limit.note_tokens(id, now, generated[id])
        elif event < 0.8:
            limit.note_ended(id, now, chance.choice((None, generated.pop(id), count)))
        elif event < 0.82:
            limit.note_refused(id, now)
            del generated[id]
        elif event < 0.83:
            limit.set_told(chance.choice((0, 0, 4)))
        elif seed % 3 == 0:
            running, waiting = (chance.choice((None, 0, 2, 5000)) for _ in range(2))
            load = UpstreamLoad(running=running, waiting=waiting, kv_used=event, preemptions=count)
            limit.note_load(load, now)
        else:
            limit.times.close_period()
        assert 1 <= limit.limit(now).slots <= MAX_UPSTREAM_SLOTS
        assert 0 < limit.times.cost.step_s(StepWork(4, 100, 100)) < math.inf


class TwoModels:
    """Two models of one Ollama, and their turns."""

    def __init__(self):
        self.turns = ModelTurns()
        self.limits = {name: ConcurrencyLimit(GPU_PRIOR, is_ollama=True) for name in "ab"}

    def held(self, now, loaded, running, waiting):
        for name, limit in self.limits.items():
            if limit.in_flight and name not in running:
                limit.note_ended(0, now, None)
            elif name in running and not limit.in_flight:
                limit.note_sent(0, now, 10, streams=True)
            limit.note_load(UpstreamLoad(is_loaded=name in loaded), now)
        return "".join(sorted(self.turns.held(self.limits, waiting, now)))


def test_models_that_evict_each_other_take_turns():
    models = TwoModels()
    assert models.held(0, loaded="a", running="a", waiting="ab") == ""
    assert models.held(1, loaded="a", running="ab", waiting="ab") == ""
    # Ollama loads b only once a is idle, which it would never be.
    assert models.held(6, loaded="a", running="ab", waiting="ab") == "a"
    assert models.held(7, loaded="b", running="b", waiting="ab") == "a"
    assert models.held(7.2, loaded="b", running="", waiting="a") == "a"
    assert models.held(8, loaded="b", running="", waiting="ab") == "a"
    assert models.held(13, loaded="b", running="b", waiting="ab") == "ab"
    assert models.held(14, loaded="b", running="", waiting="ab") == "b"
    assert models.held(15, loaded="a", running="", waiting="b") == "a"


def test_models_that_fit_together_are_never_held():
    models = TwoModels()
    models.held(0, loaded="a", running="ab", waiting="")
    # The first model's keep-alive ends just as the second is loaded, which looks like an eviction.
    models.held(1, loaded="b", running="b", waiting="")
    assert models.held(2, loaded="b", running="b", waiting="a") == "a"
    for now in range(3, 100, 10):
        assert models.held(now, loaded="ab", running="ab", waiting="ab") == ""
