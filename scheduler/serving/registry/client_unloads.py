"""Unloads a model at a client's request, where that costs no other tenant anything."""

from __future__ import annotations

import math

from scheduler.core.dispatch.dispatcher import Dispatcher

# A tenant counts as using a model for this long after a request, which is Ollama's keep-alive.
IN_USE_S = 300.0
# While others are busy, a model's unloads are this many of its load times apart, so that a
# client that loads and unloads in a loop cannot keep the box loading.
_LOAD_TIMES_BETWEEN_UNLOADS = 10


class ClientUnloads:
    """Only the service's thread calls it."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._pending: dict[str, str] = {}  # The tenant that asked, by model.
        self._last_users: dict[str, dict[str, float]] = {}  # Each model's last two, and when.
        self._unloaded_s: dict[str, float] = {}

    def arrived(self, model: str) -> None:
        """A new request calls off its model's unload."""
        self._pending.pop(model, None)

    def ended(self, model: str, tenant: str, now: float) -> None:
        users = self._last_users.get(model, {})
        others = [(name, used_s) for name, used_s in users.items() if name != tenant]
        self._last_users[model] = dict([*others[-1:], (tenant, now)])

    def request(self, model: str, tenant: str, now: float) -> str:
        """Unload the model after the tenant's own requests. Returns why not, or an empty string."""
        instances = self._dispatcher.roster.of(model)
        users = {r.account.tenant for r in self._dispatcher.requests.values() if r.model == model}
        if not users and all(instance.state in ("unloaded", "failed") for instance in instances):
            return ""
        if any(instance.settings.pinned for instance in instances):
            return "the operator has pinned it"
        last_users = self._last_users.get(model, {})
        users |= {name for name, used_s in last_users.items() if now - used_s < IN_USE_S}
        if users - {tenant}:
            return f"someone else has used it in the last {IN_USE_S / 60:g} minutes"
        self._pending[model] = tenant
        return ""

    def watch(self, now: float) -> None:
        """Carry out the unloads that are due. Call it before the dispatcher decides."""
        roster = self._dispatcher.roster
        queue = self._dispatcher.view.queue
        for model, tenant in list(self._pending.items()):
            instances = roster.of(model)
            if queue.for_model(model) or any(instance.running_count for instance in instances):
                continue
            apart_s = _LOAD_TIMES_BETWEEN_UNLOADS * max(
                (instance.load_s for instance in instances), default=0.0
            )
            too_soon = now < self._unloaded_s.get(model, -math.inf) + apart_s
            if too_soon and any(account.tenant != tenant for account in queue.shares.in_flight):
                continue
            del self._pending[model]
            if not any(instance.settings.pinned for instance in instances):
                self._unloaded_s[model] = now
                roster.wish(model, False, now)
