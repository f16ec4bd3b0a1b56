"""Applies the model swap policy to every replica, so that only one swaps in a missing model.

A model that is loaded on one replica is not loaded on another for its waiting requests, unless
that other replica is idle and the model's queue is long enough to repay the load.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.replicas.model_swap_policy import decide_swap
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import Request

# While requests wait for a model that is not loaded, swaps are considered at least this often.
SWAP_CHECK_S = 0.25


def order_swaps(
    replicas: ReplicaTable, view: QueueView, is_placed: Callable[[Request], bool]
) -> list[str]:
    """Has each replica start the model loads and unloads that are due.

    It returns the names of the needed models that no replica can load. `is_placed` tells whether
    the dispatcher has already sent a given request to a replica.
    """
    replicas.remove_retired_models(view)
    if all(map(is_settled, replicas.instances())):
        return []
    every_replica = map(replicas.instances_on, replicas.replica_names)
    unsettled = [instances for instances in every_replica if not all(map(is_settled, instances))]
    present = Counter(_present_models(replicas.instances()))  # On how many replicas each model is.
    promised: set[str] = set()  # A replica is already draining to load each of these models.
    failures: Counter[str] = Counter()
    for instances in sorted(unsettled, key=_swap_sort_key):
        present.subtract(_present_models(instances))
        elsewhere = promised | {model for model, count in present.items() if count > 0}
        if all(instance.draining for instance in instances):
            elsewhere = set(replicas.models)
        elif not any(instance.running or instance.waiting for instance in instances):
            elsewhere = {
                model for model in elsewhere if not _needs_help(model, instances, replicas, view)
            }
        decision = decide_swap(instances, elsewhere, view, is_placed)
        failures.update(each.model for each in decision.cannot_load if not each.draining)
        replicas.apply_swap(decision, instances[0].replica, view)
        present.update(_present_models(instances))
        if decision.arrival_cutoff_s:
            promised |= {each.model for each in instances if each.state == "unloaded"}
    return [
        model
        for model, count in failures.items()
        if count >= sum(not each.draining for each in replicas.instances_of(model))
    ]


def next_swap_check_s(replicas: ReplicaTable, view: QueueView) -> float:
    """Returns when to check for model swaps again, since waiting alone can make a swap due."""
    if not view.held:
        for instance in replicas.instances():
            if instance.state != "loaded" and view.queue.for_model(instance.model):
                return view.now + SWAP_CHECK_S
    return math.inf


def is_settled(instance: ModelInstance) -> bool:
    """Returns whether a model is loaded on a replica, with nothing pending that could unload it."""
    return instance.is_upstream or (
        instance.state == "loaded"
        and instance.settings.keep_alive_s is None
        and instance.wanted_loaded is None
        and instance.arrival_cutoff_s == math.inf
    )


def _is_present(instance: ModelInstance) -> bool:
    return instance.state in ("loaded", "loading") and not instance.draining


def _present_models(instances: list[ModelInstance]) -> list[str]:
    return [instance.model for instance in instances if _is_present(instance)]


def _swap_sort_key(instances: list[ModelInstance]) -> tuple[bool, int]:
    """Returns a key that sorts replicas into the order in which they are offered a model swap.

    A replica that already delays new requests to prepare for a swap comes first. Ties go to the one
    with the fewest running requests. `instances` are one replica's models.
    """
    has_not_begun = all(instance.arrival_cutoff_s == math.inf for instance in instances)
    return has_not_begun, sum(instance.running_count for instance in instances)


def _needs_help(
    model: str, idle: list[ModelInstance], replicas: ReplicaTable, view: QueueView
) -> bool:
    """Returns whether a model's queue is long enough to repay loading it on an idle replica too."""
    serving = [instance for instance in replicas.instances_of(model) if _is_present(instance)]
    if not serving or any(instance.state == "loading" for instance in serving):
        return False
    two_loads_s = 2 * max(instance.load_s for instance in idle)
    return view.queue.for_model(model).work_s > two_loads_s * len(serving)
