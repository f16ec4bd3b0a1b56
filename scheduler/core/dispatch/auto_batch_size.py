"""Keeps each replica's batch size up to date, for the models that run with `--slots auto`.

The dispatcher does this because only it sees the whole queue. The formula is in `batch_size.py`.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from scheduler.core.batch_size import (
    BatchCandidate,
    BatchSize,
    KeyLoad,
    choose_batch_size,
    fair_step_s,
)
from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance, group_by_model
from scheduler.core.request import Account, Request

# A choice stands for this long, unless the load changes sooner.
_CHOICE_LASTS_S = 0.25
# The load counts as changed once the number of requests in flight has moved by this share.
_LOAD_CHANGE = 1 / 8
# A choice looks at most this far into the queue, for all the replicas together.
_LOOKAHEAD = 1024

_RANK = attrgetter("rank")


class _Choice(NamedTuple):
    """When a model's batch sizes were last chosen, and for how many requests and slots."""

    at_s: float
    in_flight: int
    max_slots: int  # Of all its replicas together.


class AutoBatchSizer:
    """Chooses the maximum batch size of each replica, for models run with `--slots auto`.

    It chooses again when the number of requests or replicas changes, or after a fixed time.
    """

    def __init__(self) -> None:
        self._last_choices: dict[str, _Choice] = {}  # by model

    @property
    def next_choice_s(self) -> float:
        """When a batch size is next chosen, if the load stays as it is."""
        times_s = [choice.at_s for choice in self._last_choices.values()]
        return min(times_s) + _CHOICE_LASTS_S if times_s else math.inf

    def changes(
        self, view: QueueView, instances: Sequence[ModelInstance]
    ) -> Iterator[tuple[ModelInstance, BatchSize]]:
        """Yields each instance whose batch size should change, with the new size.

        An instance is one model on one replica.
        """
        sized = [each for each in instances if each.settings.auto_slots and each.accepts_requests]
        if not sized:
            return
        for model, group in group_by_model(sized).items():
            queue = view.queue.for_model(model)
            in_flight = len(queue) + sum(instance.running_count for instance in group)
            max_slots = sum(instance.max_slots for instance in group)
            if self._can_keep_batch_size(model, in_flight, max_slots, view.now):
                continue
            self._last_choices[model] = _Choice(view.now, in_flight, max_slots)
            # Each of n instances is taken to get every n-th request of the queue.
            furthest = min(_LOOKAHEAD, len(group) * (group[0].max_slots + 1))
            waiting = list(islice(queue.in_order(), 0, furthest, len(group)))
            for instance in group:
                load = instance.running_count + len(queue) / len(group)
                batch_size = _batch_size_for(instance, waiting, load, view)
                if batch_size != instance.batch_size:
                    yield instance, batch_size

    def _can_keep_batch_size(self, model: str, in_flight: int, max_slots: int, now: float) -> bool:
        last = self._last_choices.get(model)
        if last is None:
            return False
        load_is_steady = abs(in_flight - last.in_flight) <= _LOAD_CHANGE * last.in_flight
        return load_is_steady and max_slots == last.max_slots and now < last.at_s + _CHOICE_LASTS_S


def _batch_size_for(
    instance: ModelInstance, waiting: list[Request], load: float, view: QueueView
) -> BatchSize:
    """Chooses the batch size for one model on one replica, which has `load` requests to serve."""
    if instance.limit and instance.limit.is_probing:
        return BatchSize(instance.max_slots, "cap")
    requests = _in_running_order(instance, waiting, view)
    by_key: defaultdict[Account, list[Request]] = defaultdict(list)
    if len(view.queue.shares.in_flight) > 1:
        for request in requests:
            by_key[request.key_account].append(request)

    key_loads = []
    first_streams: set[Request | None] = set()
    if len(by_key) > 1:  # A lone key has nobody to be fair to.
        for own in by_key.values():
            weight = own[0].weight * view.queue.shares.people_counted(own[0].account)
            key_loads.append(KeyLoad(weight, len(own), sum([request.tokens for request in own])))
            first_streams.add(next((request for request in own if request.spec.streams), None))

    estimates = view.estimates_of(instance.model)
    # An upstream keeps its throughput: its batch is not cut to keep streams readable, or for
    # answers that are only nearer to their end. It is cut only for those that are shorter in all.
    is_upstream = instance.is_upstream
    index_s = estimates.whole_answer_s if is_upstream else estimates.gittins_index_s
    candidates = (
        BatchCandidate(
            index_s(each),
            each.prompt_tokens + each.generated,
            each.spec.streams and not is_upstream,
            each in first_streams,
        )
        for each in requests
    )
    fair_s = fair_step_s(key_loads, instance.cost, view.settings.token_gap_s)
    return choose_batch_size(candidates, load, instance.cost, instance.max_slots, fair_s)


def _in_running_order(
    instance: ModelInstance, waiting: list[Request], view: QueueView
) -> list[Request]:
    """Returns the running and the waiting requests in the order in which they would get slots."""
    running = list(instance.running.values())
    if not view.policy.pauses or instance.is_upstream:
        return running + waiting
    view.update_ranks(running, instance.model)
    running.sort(key=_RANK)
    return list(heapq.merge(running, waiting, key=_RANK)) if waiting else running
