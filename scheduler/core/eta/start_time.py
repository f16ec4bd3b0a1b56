"""Gives each waiting request a reason and a range for its start."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice

import numpy as np

from scheduler.core.estimate.request_work import Estimates
from scheduler.core.eta.wait_reasons import reasons
from scheduler.core.events import QueuePosition
from scheduler.core.length_distribution import Floats, LengthDistribution
from scheduler.core.queueing.policy import Policy, QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Account, Request, RequestSpec, State, Tier

_DRAWS = 40
_DRAWN_PLACES = 32
_SHUFFLED = np.random.default_rng(0).permuted(
    np.tile((np.arange(_DRAWS) + 0.5) / _DRAWS, (61, 1)), axis=1
)
_SOLVED_PLACES = 128
_Z = 1.28
_SIDES = np.array([[-_Z / 2], [_Z / 2]])
_MISS = 0.1  # on each side
_LEARNING_RATE = 0.1
_NUDGE_S = 0.05


def reliable_seats(instances: Iterable[ModelInstance], view: QueueView) -> list[ModelInstance]:
    """Returns the seats where a start can be foreseen.

    There is none while the operator holds admission, or the server drains and may stop first. Nor
    does one count whose last load failed, or whose load has taken twice as long as expected.
    """
    if view.held or view.draining:
        return []
    return [
        instance
        for instance in instances
        if not (instance.draining or instance.failures or instance.state == "failed")
        and not (instance.load_blocker and instance.state != "loaded")
        and not (
            instance.state == "loading" and view.now > instance.state_since_s + 2 * instance.load_s
        )
    ]


class Forecaster:
    """Plays the queue forward on lengths drawn from the predictions, then allows for newcomers.

    Each end of the range is moved by how often it has lately been missed.
    """

    def __init__(self) -> None:
        self._recent: deque[Request] = deque(maxlen=48)
        self._quoted: dict[int, tuple[float, float]] = {}
        self._log_early = self._log_late = 0.0

    def arrived(self, request: Request) -> None:
        self._recent.append(request)

    def withdraw(self, request: Request) -> None:
        """Its range no longer stands: it left, or what the range rested on has changed."""
        self._quoted.pop(request.id, None)

    def started(self, request: Request, now: float) -> bool | None:
        """Whether the first range that it was given held; None if it got none."""
        if (quote := self._quoted.pop(request.id, None)) is None:
            return None
        early = now < quote[0]
        late = now > quote[1]
        self._log_early = min(0.5, max(-4.0, self._log_early + _LEARNING_RATE * (_MISS - early)))
        self._log_late = min(2.5, max(-0.5, self._log_late + _LEARNING_RATE * (late - _MISS)))
        return not early and not late

    def next_start_s(self, view: QueueView) -> float:
        """The median time until a slot is free, past those that are about to be taken."""
        if not view.running and (head := view.queue.head()):
            return float(np.median(self._draw_s(head, view, _step_s(view))))
        return max(_NUDGE_S, float(np.median(self._slots_free_in(view).min(axis=1))))

    def drained_in_s(self, view: QueueView) -> tuple[float, float]:
        """The range of the time until every running request has ended."""
        low_s, high_s = np.quantile(self._slots_free_in(view).max(axis=1), [_MISS, 1 - _MISS])
        return low_s, high_s

    def places(
        self,
        view: QueueView,
        instances: list[ModelInstance],
        most: int | None,
        quoted: bool,
        others_s: float = 0.0,
        room_in_s: tuple[float, float] = (0.0, 0.0),
    ) -> tuple[QueuePosition, ...]:
        """Of one model's.

        If that is not loaded, it may wait for `others_s` of others' work, and for the range
        `room_in_s` until another model can leave.
        """
        policy = view.policy
        order = list(islice(view.queue.in_order(), most))
        if not order:
            return ()
        low, high = self._waits(order, view)
        low, high = self._with_newcomers(low, high, order, view, policy)
        low = np.minimum(low * math.exp(self._log_early), high)
        high = np.maximum(high * math.exp(self._log_late), low) + _NUDGE_S
        if instances and all(instance.state != "loaded" for instance in instances):
            if loading := next(
                (instance for instance in instances if instance.state == "loading"), None
            ):
                left_s = loading.state_since_s + loading.load_s - view.now
                low = low + max(0.0, left_s / 2)
                high = high + max(0.0, left_s + loading.load_s)
            else:
                low = low + room_in_s[0] + instances[0].load_s
                high = high + room_in_s[1] + others_s + instances[0].load_s
        elif instances and all(
            instance.arrival_cutoff_s < math.inf
            for instance in instances
            if instance.accepts_requests
        ):
            # Those that the model no longer takes wait for it to leave, and to come back.
            barred = np.array(
                [not any(instance.accepts(r) for instance in instances) for r in order]
            )
            low = low + barred * instances[0].load_s
            high = high + barred * (others_s + 2 * instances[0].load_s)
        earliest = (np.floor(100 * (view.now + low)) / 100).tolist()
        latest = (np.ceil(100 * (view.now + high)) / 100).tolist()
        places = []
        why = reasons(order, view, instances)
        serving = reliable_seats(instances, view)
        for request, reason, first, last in zip(order, why, earliest, latest, strict=True):
            if not any(instance.can_fit(request) for instance in serving):
                places.append(QueuePosition(request.id, reason, view.now, view.now))
                continue
            places.append(QueuePosition(request.id, reason, first, last))
            if quoted and request.state is State.WAITING:
                self._quoted.setdefault(request.id, (first, last))
        return tuple(places)

    def _draw_s(self, request: Request, view: QueueView, step_s: float) -> Floats:
        tokens = _drawn_tokens(
            request.predicted_length, request.generated, request.id % len(_SHUFFLED)
        )
        reading_s = view.estimates.prefill_s(request) * max(1, len(view.running) / view.replicas)
        return tokens * (step_s * request.token_cost) + reading_s

    def _slots_free_in(self, view: QueueView) -> Floats:
        """Draws by slots. Whatever holds the queue back, it moves when a running request ends."""
        if not view.running:
            return np.zeros((_DRAWS, view.settings.slots * view.replicas))
        step_s = _step_s(view)
        return np.column_stack([self._draw_s(r, view, step_s) for r in view.running.values()])

    def _waits(self, order: list[Request], view: QueueView) -> tuple[Floats, Floats]:
        free_in = self._slots_free_in(view)
        step_s = _step_s(view)
        draws = np.arange(_DRAWS)
        starts = []
        for request in order[:_DRAWN_PLACES]:
            slot = free_in.argmin(axis=1)
            starts.append(free_in[draws, slot])
            free_in[draws, slot] += self._draw_s(request, view, step_s)
        ordered = np.sort(starts, axis=1)
        low = ordered[:, int(_MISS * _DRAWS)]
        high = ordered[:, -1 - int(_MISS * _DRAWS)]
        # Further back the sum is near normal; each size is taken to vary by its own mean.
        sizes = np.array([view.queue.size_s(r) for r in order[_DRAWN_PLACES - 1 : -1]])
        sizes = sizes / view.replicas
        middle = (low[-1] + high[-1]) / 2
        half = (high[-1] - low[-1]) / 2
        means = middle + np.cumsum(sizes)
        spreads = np.sqrt(half**2 + _Z**2 * np.cumsum(sizes**2))
        return np.append(low, np.maximum(means - spreads, 0)), np.append(high, means + spreads)

    def _with_newcomers(
        self, low: Floats, high: Floats, order: list[Request], view: QueueView, policy: Policy
    ) -> tuple[Floats, Floats]:
        """Add the work that will overtake each request, if arrivals go on as they have."""
        estimates = view.estimates
        span_s = view.now - self._recent[0].arrival_s
        if span_s < 4 * estimates.mean_size_s / view.replicas:
            return low, high
        sizes, new_keys = np.array(
            [
                _as_new(
                    r.predicted_length,
                    r.prompt_tokens,
                    r.cached_tokens,
                    r.usual_token_cost,
                    policy,
                    estimates,
                )
                for r in self._recent
            ]
        ).T
        sizes = sizes / view.replicas
        # A burst is no rate: take the arrivals as a flow at no more than nine tenths of capacity.
        flow = sizes / max(span_s, sizes.sum() / 0.9)
        # Far back in a long queue, the places between those solved are interpolated.
        every = np.arange(len(order))
        stride = 1 + len(order) // _SOLVED_PLACES
        solved = np.concatenate([every[:_DRAWN_PLACES], every[_DRAWN_PLACES::stride]])
        ranks = [order[i].rank for i in solved.tolist()]
        keys = np.array([key if tier is Tier.NORMAL else -np.inf for tier, key, _ in ranks])
        margin = keys[:, None] - new_keys - view.now * policy.ages
        # For how long a request like each recent one would still get ahead.
        open_s = np.maximum(margin, 0) if policy.ages else np.where(margin > 0, np.inf, 0)
        base = np.stack([low[solved], high[solved]])
        spread = 2 * flow * sizes
        added = np.zeros_like(base)
        for _ in range(8):
            exposure = np.minimum(open_s, (base + added)[..., None])
            added = np.maximum(exposure @ flow + _SIDES * np.sqrt(exposure @ spread), 0)
        return low + np.interp(every, solved, added[0]), high + np.interp(every, solved, added[1])


@lru_cache(maxsize=256)
def _drawn_tokens(lengths: LengthDistribution, generated: int, shuffle: int) -> Floats:
    return lengths.quantiles(_SHUFFLED[shuffle], generated) - generated


@lru_cache(maxsize=256)
def _as_new(
    lengths: LengthDistribution,
    prompt: int,
    reusable: int,
    share: float,
    policy: Policy,
    estimates: Estimates,
) -> tuple[float, float]:
    """The size and key of such a request, arriving at time 0."""
    request = Request.from_spec(RequestSpec(0, 0.0, prompt, lengths.cap, Account("", "")), lengths)
    request.cached_tokens = reusable
    request.usual_token_cost = share
    return estimates.size_s(request), policy.key(request, estimates)


def _step_s(view: QueueView) -> float:
    context = sum(request.tokens for request in view.running.values())
    batch = (
        min(math.ceil(len(view.running) / view.replicas), view.settings.slots)
        or view.settings.slots
    )
    return view.estimates.cost.decode_step_s(batch, context * batch / max(batch, len(view.running)))
