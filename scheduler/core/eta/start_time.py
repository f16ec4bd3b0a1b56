"""Estimates when each waiting request of one model will start, as an 80% range.

The estimate is made in four stages:

1. A Monte Carlo run plays the head of the queue onto the slots, with lengths drawn from each
   request's prediction. Further back, the sum of the sizes is taken to be normally distributed.
2. The work of future arrivals that the policy will let overtake is added, assuming that requests
   go on arriving as they recently have.
3. Each end of the range is scaled by a factor learned from how often it has lately been missed.
4. If the model is not loaded, or is about to be swapped out, the time of the swaps is added.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from scheduler.core.estimate.remaining_work import Estimates
from scheduler.core.eta.wait_reasons import wait_reasons
from scheduler.core.events import QueuePosition
from scheduler.core.length_distribution import Floats, LengthDistribution
from scheduler.core.queueing.policy import Policy, QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Account, PriorityBand, Request, RequestSpec, State

# The share of starts that should fall before the range, and also the share that fall after it.
_MISS_RATE = 0.1
# A normal distribution leaves that share beyond this many standard deviations.
_Z = 1.28
# The Monte Carlo run has this many draws, and covers this many places at the head of the queue.
_DRAWS = 40
_SIMULATED_PLACES = 32
# Each row has the same evenly spaced quantiles in another order. A request draws by the row that
# its id picks, so its range does not jitter from one estimate to the next.
_SHUFFLED_QUANTILES = np.random.default_rng(0).permuted(
    np.tile((np.arange(_DRAWS) + 0.5) / _DRAWS, (61, 1)), axis=1
)
# Future arrivals are modelled on this many of the latest.
_RECENT_ARRIVALS = 48
# A burst gives no rate, so future arrivals are taken to use at most this share of the capacity.
_MAX_FUTURE_LOAD = 0.9
# Overtaking is solved for about this many further places, and interpolated for those between.
_SOLVED_PLACES = 128
# Overtaking lengthens a wait, which lets more overtake. This many rounds find the fixed point.
_OVERTAKING_ROUNDS = 8
# The two ends of the range lie this many standard deviations from the mean overtaking work.
_RANGE_ENDS = np.array([[-_Z / 2], [_Z / 2]])
# Each scored ETA moves the logarithm of a correction factor by up to this much.
_LEARNING_RATE = 0.1
# No range is narrower than this, since starting a request takes some time even on a free slot.
_MIN_RANGE_S = 0.05


class SwapDelay(NamedTuple):
    """The figures that estimate how long a model's requests wait for other models to make room."""

    other_work_s: float  # The expected work of the other models' queues, and of all that runs.
    drain_range_s: tuple[float, float]  # The range of the time until a model can be unloaded.


def predictable_instances(
    instances: Iterable[ModelInstance], view: QueueView
) -> list[ModelInstance]:
    """Returns the replicas of a model on which a request's start time can be estimated.

    The list is empty while the operator has paused the queue, or the server is shutting down. A
    replica is left out if the model is being changed, if its last load of the model failed, or if
    its current load has taken twice the expected time.
    """
    if view.held or view.draining:
        return []
    return [instance for instance in instances if _is_predictable(instance, view.now)]


def _is_predictable(instance: ModelInstance, now: float) -> bool:
    if instance.draining or instance.is_outdated or instance.failures or instance.state == "failed":
        return False
    if instance.limit and not instance.limit.slots:  # The upstream runs another model for now.
        return False
    if instance.load_blocker and instance.state != "loaded":
        return False
    return instance.state != "loading" or now <= instance.state_since_s + 2 * instance.load_s


class StartTimeEstimator:
    """Estimates when one model's requests will start, and calibrates itself on the real starts."""

    def __init__(self) -> None:
        self._recent: deque[Request] = deque(maxlen=_RECENT_ARRIVALS)
        self._quoted: dict[int, tuple[float, float]] = {}  # Each request's first published range.
        # These are the logarithms of the factors that correct the two ends of every range.
        self._log_early = 0.0
        self._log_late = 0.0

    def note_arrival(self, request: Request) -> None:
        self._recent.append(request)

    def forget_eta(self, request: Request) -> None:
        """Forgets the start time range first published for a request, so it is never scored.

        Call it when the request ends without starting, or its predicted length or the policy
        changes.
        """
        self._quoted.pop(request.id, None)

    def score_eta(self, request: Request, now: float) -> bool | None:
        """Returns whether a request started inside the first time range published for it.

        An early start is a miss, like a late one. The result is None if no range was published. The
        call also forgets that range, and recalibrates later ones.
        """
        eta = self._quoted.pop(request.id, None)
        if eta is None:
            return None
        earliest_s, latest_s = eta
        was_early = now < earliest_s
        was_late = now > latest_s
        early_step = _MISS_RATE - 1 if was_early else _MISS_RATE
        late_step = 1 - _MISS_RATE if was_late else -_MISS_RATE
        self._log_early = min(0.5, max(-4.0, self._log_early + _LEARNING_RATE * early_step))
        self._log_late = min(2.5, max(-0.5, self._log_late + _LEARNING_RATE * late_step))
        return not (was_early or was_late)

    def positions(
        self,
        view: QueueView,
        instances: list[ModelInstance],
        limit: int | None,
        quoted: bool,
        swap_delay: SwapDelay,
    ) -> list[QueuePosition]:
        """Returns the first `limit` queued requests, each with why it waits and when it may start.

        The start time is a range. If `quoted` is True, clients will see the ranges, so each
        request's first one is kept for `score_eta` to compare with its real start.
        """
        queued = view.queue.in_order()
        if any(instance.is_upstream for instance in instances):
            queued = view.queue.newcomers_first(view.running.values())
        order = list(islice(queued, limit))
        if not order:
            return []
        low, high = _waits_without_arrivals(order, view)
        low, high = self._add_overtaking(low, high, order, view)
        low = np.minimum(low * math.exp(self._log_early), high)
        high = np.maximum(high * math.exp(self._log_late), low) + _MIN_RANGE_S
        if instances and not instances[0].is_upstream:
            low, high = _add_swaps(low, high, order, instances, view.now, swap_delay)
        earliest = (np.floor(100 * (view.now + low)) / 100).tolist()
        latest = (np.ceil(100 * (view.now + high)) / 100).tolist()

        reasons = wait_reasons(order, view, instances)
        predictable = predictable_instances(instances, view)
        positions = []
        for request, reason, first_s, last_s in zip(order, reasons, earliest, latest, strict=True):
            if not any(instance.can_fit(request) for instance in predictable):
                positions.append(QueuePosition(request.id, reason, view.now, view.now))
                continue
            positions.append(QueuePosition(request.id, reason, first_s, last_s))
            if quoted and request.state is State.WAITING:
                self._quoted.setdefault(request.id, (first_s, last_s))
        return positions

    def _add_overtaking(
        self, low: Floats, high: Floats, order: list[Request], view: QueueView
    ) -> tuple[Floats, Floats]:
        """Adds to each estimated wait the work of future arrivals that will be served first."""
        estimates = view.estimates
        span_s = view.now - self._recent[0].arrival_s
        if span_s < 4 * estimates.mean_size_s / view.replicas:  # That is too short to give a rate.
            return low, high
        arrivals = [
            _size_and_key(
                request.predicted_length,
                request.prompt_tokens,
                request.cached_tokens,
                request.spec.usual_token_cost,
                view.policy,
                estimates,
            )
            for request in self._recent
        ]
        sizes, arrival_keys = np.array(arrivals).T
        sizes = sizes / view.replicas
        # Each recent request stands for a flow of others like it, in seconds of work a second.
        flows = sizes / max(span_s, sizes.sum() / _MAX_FUTURE_LOAD)
        variances = 2 * flows * sizes

        places = np.arange(len(order))
        stride = 1 + len(order) // _SOLVED_PLACES
        solved = np.concatenate([places[:_SIMULATED_PLACES], places[_SIMULATED_PLACES::stride]])
        ranks = [order[place].rank for place in solved.tolist()]
        keys = np.array([key if band is PriorityBand.NORMAL else -np.inf for band, key, _ in ranks])
        # For each place and each flow, find for how much longer a new arrival would get ahead.
        margins = keys[:, None] - arrival_keys
        if view.policy.ages:
            overtakes_for_s = np.maximum(margins - view.now, 0)
        else:
            overtakes_for_s = np.where(margins > 0, np.inf, 0)

        waits = np.stack([low[solved], high[solved]])
        added = np.zeros_like(waits)
        for _ in range(_OVERTAKING_ROUNDS):
            exposed_s = np.minimum(overtakes_for_s, (waits + added)[..., None])
            added = np.maximum(exposed_s @ flows + _RANGE_ENDS * np.sqrt(exposed_s @ variances), 0)
        return low + np.interp(places, solved, added[0]), high + np.interp(places, solved, added[1])


def next_free_slot_s(view: QueueView) -> float:
    """Returns the median estimate of the seconds until a running request ends and frees a slot.

    If nothing runs yet, the first queued request is about to, so its running time is returned.
    """
    head = None if view.running else view.queue.head()
    if head is not None:
        return float(np.median(_draw_service_s(head, view, _step_s(view))))
    return max(_MIN_RANGE_S, float(np.median(_draw_slots_free_s(view).min(axis=1))))


def drain_range_s(view: QueueView) -> tuple[float, float]:
    """Returns the 80% range of the time until every running request has ended."""
    low_s, high_s = np.quantile(_draw_slots_free_s(view).max(axis=1), [_MISS_RATE, 1 - _MISS_RATE])
    return low_s, high_s


def _waits_without_arrivals(order: list[Request], view: QueueView) -> tuple[Floats, Floats]:
    """Returns a low and a high estimate of each request's wait, if no other request arrived."""
    free_in_s = _draw_slots_free_s(view)
    step_s = _step_s(view)
    draws = np.arange(_DRAWS)
    starts = []
    for request in order[:_SIMULATED_PLACES]:
        first_free = free_in_s.argmin(axis=1)
        starts.append(free_in_s[draws, first_free])
        free_in_s[draws, first_free] += _draw_service_s(request, view, step_s)
    sorted_starts = np.sort(starts, axis=1)
    missed_draws = int(_MISS_RATE * _DRAWS)
    low = sorted_starts[:, missed_draws]
    high = sorted_starts[:, -1 - missed_draws]

    # Further back the sum is nearly normal. Each size's standard deviation is taken to be its mean.
    sizes = np.array([view.queue.size_s(request) for request in order[_SIMULATED_PLACES - 1 : -1]])
    sizes = sizes / view.replicas
    means = (low[-1] + high[-1]) / 2 + np.cumsum(sizes)
    spreads = np.sqrt(((high[-1] - low[-1]) / 2) ** 2 + _Z**2 * np.cumsum(sizes**2))
    return np.append(low, np.maximum(means - spreads, 0)), np.append(high, means + spreads)


def _add_swaps(
    low: Floats,
    high: Floats,
    order: list[Request],
    instances: list[ModelInstance],
    now: float,
    delay: SwapDelay,
) -> tuple[Floats, Floats]:
    """Adds to each wait the model loads that must come before the request can start."""
    load_s = instances[0].load_s
    if all(instance.state != "loaded" for instance in instances):
        loading = next((instance for instance in instances if instance.state == "loading"), None)
        if loading is not None:
            left_s = loading.state_since_s + loading.load_s - now
            return low + max(0.0, left_s / 2), high + max(0.0, left_s + loading.load_s)
        soonest_s, latest_s = delay.drain_range_s
        return low + soonest_s + load_s, high + latest_s + delay.other_work_s + load_s
    if any(each.accepts_requests and each.arrival_cutoff_s == math.inf for each in instances):
        return low, high
    # The requests that the model no longer accepts wait for it to be swapped out and back in.
    accepted = np.array([any(each.accepts(request) for each in instances) for request in order])
    return (
        np.where(accepted, low, low + load_s),
        np.where(accepted, high, high + (delay.other_work_s + 2 * load_s)),
    )


def _draw_slots_free_s(view: QueueView) -> Floats:
    """Samples the seconds until each slot is free, as an array of Monte Carlo draws by slots.

    Empty slots are left out while any request runs: a blocked queue moves only when a running
    request ends. If no request runs, every slot is free at once.
    """
    if not view.running:
        return np.zeros((_DRAWS, view.settings.slots * view.replicas))
    step_s = _step_s(view)
    return np.column_stack([_draw_service_s(each, view, step_s) for each in view.running.values()])


def _draw_service_s(request: Request, view: QueueView, step_s: float) -> Floats:
    """Samples how much longer a request will run, once for each Monte Carlo draw."""
    row = request.id % len(_SHUFFLED_QUANTILES)
    generated = request.likely_generated(view.now, step_s)
    tokens = _draw_remaining_tokens(request.predicted_length, generated, row)
    prefill_s = view.estimates.prefill_s(request) * max(1, len(view.running) / view.replicas)
    return tokens * (step_s * request.token_cost) + prefill_s


@lru_cache(maxsize=256)
def _draw_remaining_tokens(length: LengthDistribution, generated: int, row: int) -> Floats:
    return length.quantiles(_SHUFFLED_QUANTILES[row], generated) - generated


@lru_cache(maxsize=256)
def _size_and_key(
    length: LengthDistribution,
    prompt_tokens: int,
    cached_tokens: int,
    usual_token_cost: float,
    policy: Policy,
    estimates: Estimates,
) -> tuple[float, float]:
    """Returns the expected seconds of work and the queue sort key of a made-up request.

    The request arrives at time 0. It stands for future arrivals, which may overtake waiting ones.
    """
    spec = RequestSpec(
        id=0,
        arrival_s=0.0,
        prompt_tokens=prompt_tokens,
        max_tokens=length.cap,
        account=Account("", ""),
        cached_tokens=cached_tokens,
        usual_token_cost=usual_token_cost,
    )
    request = Request.from_spec(spec, length)
    return estimates.size_s(request), policy.key(request, estimates)


def _step_s(view: QueueView) -> float:
    """Returns the time of a decode step with the current batch, or a full one if none runs."""
    running = len(view.running)
    slots = view.settings.slots
    batch = min(math.ceil(running / view.replicas), slots) if running else slots
    context = sum(request.tokens for request in view.running.values())
    return view.estimates.cost.decode_step_s(batch, context * batch / max(batch, running))
