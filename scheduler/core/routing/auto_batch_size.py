"""Keeps the batch width of each replica up to date, for the models under `--slots auto`."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from scheduler.core.batch_size import (
    BatchCandidate,
    BatchSize,
    KeyLoad,
    choose_batch_size,
    fair_step_s,
)
from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Account, Request

# A choice holds for this long, unless the requests in flight change by this share of their number.
_HOLDS_S = 0.25
_CHANGE = 1 / 8
_FURTHEST = 1024  # How far into the queue it looks, for all the replicas together.


class Widths:
    def __init__(self) -> None:
        self._chosen: dict[str, tuple[float, int, int]] = {}  # When, for how many, on how many.

    def revise(
        self, view: QueueView, instances: Sequence[ModelInstance]
    ) -> Iterator[tuple[ModelInstance, BatchSize]]:
        """The new widths among one model's open `seats`. Each gets an equal part of the queue."""
        model = instances[0].model
        count = len(instances)
        queue = view.queue.for_model(model)
        in_flight = len(queue) + sum(instance.running_count for instance in instances)
        then_s, were, replicas = self._chosen.get(model, (-math.inf, 0, 0))
        steady = abs(in_flight - were) <= _CHANGE * were and replicas == count
        if steady and view.now < then_s + _HOLDS_S:
            return
        self._chosen[model] = view.now, in_flight, count
        furthest = min(_FURTHEST, count * (instances[0].settings.slots + 1))
        waiting = list(islice(queue.in_order(), 0, furthest, count))
        estimates = view.estimates_of(model)
        for instance in instances:
            requests = list(_in_running_order(view, instance, waiting))
            by_key = _by_key(requests)
            leaders = _first_streams(by_key)
            order = (
                BatchCandidate(estimates.gittins_index_s(r), r.tokens, r.streams, r in leaders)
                for r in requests
            )
            fair_s = fair_step_s(_loads(view, by_key), instance.cost, view.settings.token_gap_s)
            own = instance.running_count + len(queue) / count
            if (
                width := choose_batch_size(
                    order, own, instance.cost, instance.settings.slots, fair_s
                )
            ) != instance.batch_size:
                yield instance, width


def _by_key(requests: list[Request]) -> list[list[Request]]:
    by_key: dict[Account, list[Request]] = {}
    for request in requests:
        by_key.setdefault(request.account.key_account, []).append(request)
    return list(by_key.values())


def _first_streams(by_key: list[list[Request]]) -> set[Request | None]:
    """Returns each key's best request that streams, if there are several keys."""
    if len(by_key) < 2:
        return set()
    return {next((request for request in own if request.streams), None) for own in by_key}


def _loads(view: QueueView, by_key: list[list[Request]]) -> list[KeyLoad]:
    heads = view.queue.shares.people_counted
    return [
        KeyLoad(own[0].weight * heads(own[0].account), len(own), sum(r.tokens for r in own))
        for own in by_key
    ]


def _in_running_order(
    view: QueueView, instance: ModelInstance, waiting: list[Request]
) -> Iterable[Request]:
    if not view.policy.pauses:
        return chain(instance.running.values(), waiting)
    for request in instance.running.values():
        view.update_rank(request)
    running = sorted(instance.running.values(), key=lambda request: request.rank)
    return heapq.merge(running, waiting, key=lambda request: request.rank)
