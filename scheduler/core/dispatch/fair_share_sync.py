"""Copies each tenant's fair-share usage to the replicas, since each sees only its own work.

With several replicas, an update is attached to commands that a replica is being sent anyway. It is
sent alone at most four times a second, so that one replica's step does not wake all the rest.
"""

from __future__ import annotations

import math

from scheduler.core.queueing.fair_shares import FairShares
from scheduler.core.replicas.dispatcher_outbox import Outbox
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.scheduler_commands import SetFairShares

# With several replicas, each one's copy of the counters is at most this old.
_MAX_AGE_S = 0.25


class ShareUpdater:
    """Tracks which replicas have an outdated copy of the fair shares, and updates them."""

    def __init__(self, replicas: ReplicaTable, outbox: Outbox) -> None:
        self._replicas = replicas
        self._outbox = outbox
        self._has_changed = False
        self._outdated: set[str] = set()  # The names of instances.
        self._all_updated_s = -math.inf

    def note_changed(self) -> None:
        """Marks every replica's copy of the fair-share counters as out of date."""
        self._has_changed = True

    def note_multi_tenant_work(self) -> None:
        """Marks every copy of the tenants' fair-share usage as stale, unless there is only one.

        Call it when a replica has done work while several tenants were active. Each model on each
        replica has a copy, and counts its own work in it, so a sole copy is already current.
        """
        if self._replicas.instance_count > 1:
            self._has_changed = True

    def send_updates(self, shares: FairShares, now: float) -> None:
        """Sends the fair-share counters to each replica whose copy is due for an update."""
        if self._has_changed:
            self._outdated = {instance.name for instance in self._replicas.instances()}
            self._has_changed = False
        due = self._outdated
        if len(self._replicas.replica_names) > 1 and now < self._all_updated_s + _MAX_AGE_S:
            due = set(filter(self._outbox.has_commands_for, due))
        else:
            self._all_updated_s = now
        if due:
            update = SetFairShares(shares.usage_of(shares.in_flight))
            instances = filter(None, map(self._replicas.find, sorted(due)))
            self._replicas.send_if_loaded(instances, update)
            self._outdated = self._outdated - due
