"""Finds the request that keeps crashing an engine, by running the suspects one at a time.

1. After one crash, its requests resume together. Most crashes are no request's fault.
2. A request that is in a second crash before it has got going again is a *suspect*.
3. While there are suspects, one replica takes no other request. It gets the first suspect once it
   is empty, and each further one when the last has been cleared or has ended.
4. A request is cleared when it has generated new tokens for a moment.
5. A suspect fails if the engine keeps crashing at the same place in it, with nothing else running.

A model's load can crash an engine too. So after a crash during a load, the next load runs alone.

The place matters because a long answer may take longer to recompute than the time between two
kills from outside. Such kills find it at a different token each time. So a replica prefills a
suspect in short chunks, and reports on it after every step.

A request may also crash the engine a few tokens after each resumption, as when its prefill works
and its decode does not. The same number of new tokens then counts as the same place.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import Request, State
from scheduler.core.routing.router import Router

# A replica reports what it has done within this time. So a request that has generated new tokens
# for this long is past the place of its last crash, and one that was sent earlier has arrived.
REPORT_LAG_S = 0.5
_CRASHES_TO_SUSPECT = 2
_CRASHES_AT_ONE_PLACE = 3
# Whatever their place and cause, this many crashes end a suspect that runs alone.
_MAX_CRASHES_ALONE = 30
_MIN_CHUNK_TOKENS = 16


@dataclass(slots=True)
class _History:
    """The crashes that one request has been in since it was last cleared."""

    request: Request
    crashes: int = 0
    generated: int = 0  # Its output tokens when it was last looked at.
    clears_at_s: float = math.inf  # A new token after this time clears it.
    generated_at_crash: int = 0
    # The rest are about its crashes as a suspect.
    place: float = -math.inf  # How many of its tokens were computed at the last one.
    new_tokens: int = 0  # How many it generated between the last two.
    crashes_at_place: int = 0
    crashes_alone: int = 0


class CrashSuspects:
    """Remembers which requests were in which crashes, and has the router isolate the suspects."""

    def __init__(self, replicas: ReplicaTable, router: Router) -> None:
        self._replicas = replicas
        self._router = router
        self._histories: dict[int, _History] = {}
        self._emptied_replica: str | None = None  # It has got only suspects since it was empty.
        self._crashed_while_loading: set[str] = set()

    def note_crash(
        self, replica: str, involved: Sequence[Request], view: QueueView, was_killed: bool
    ) -> bool:
        """Counts a crash against the requests in it, and returns whether its only one must fail.

        If the replica was loading a model, the load may be the cause, so no request fails.
        """
        self._emptied_replica = None
        was_loading = self._is_loading(replica)
        if was_loading:
            self._crashed_while_loading.add(replica)
        for request in involved:
            history = self._histories.setdefault(request.id, _History(request))
            history.crashes += 1
            history.clears_at_s = math.inf
            if request.is_suspect:
                self._note_place(history, was_killed)
            elif history.crashes >= _CRASHES_TO_SUSPECT:
                token_s = max(self._replicas.cost_of(request.model).prompt_s(1), 1e-9)
                chunk_tokens = int(view.settings.token_gap_s / token_s)
                request.suspect_chunk_tokens = max(_MIN_CHUNK_TOKENS, chunk_tokens)
            history.generated = history.generated_at_crash = request.generated
        if len(involved) != 1 or was_loading:
            return False
        history = self._histories[involved[0].id]
        history.crashes_alone += 1
        return (
            history.crashes_at_place >= _CRASHES_AT_ONE_PLACE
            or history.crashes_alone > _CRASHES_TO_SUSPECT + _MAX_CRASHES_ALONE
        )

    def _note_place(self, history: _History, was_killed: bool) -> None:
        request = history.request
        place = request.computed if request.prefilling else request.tokens - 1
        new_tokens = request.generated - history.generated_at_crash
        if new_tokens:  # Kills from outside may come at regular intervals too.
            is_same = new_tokens == history.new_tokens and not was_killed
        else:
            is_same = abs(place - history.place) < request.suspect_chunk_tokens
        history.crashes_at_place = history.crashes_at_place + 1 if is_same else 1
        history.place = place
        history.new_tokens = new_tokens

    def forget(self, id: int) -> None:
        self._histories.pop(id, None)

    @property
    def follows_a_crash(self) -> bool:
        """Whether an earlier crash still affects some request or replica."""
        has_history = bool(self._histories or self._crashed_while_loading)
        return has_history or self._router.has_reserved_replica

    def update(self, view: QueueView) -> None:
        """Clears the requests that have got going again, and sends the next suspect if it is due.

        Call it before each `Router.route`.
        """
        if not self.follows_a_crash:
            return
        for history in list(self._histories.values()):
            if history.request.generated <= history.generated:
                continue
            history.generated = history.request.generated
            history.clears_at_s = min(history.clears_at_s, view.now + REPORT_LAG_S)
            if view.now >= history.clears_at_s:
                self._clear(history.request)
        worst_first = sorted(self._histories.values(), key=lambda history: -history.crashes)
        requests = (history.request for history in worst_first)
        suspects = [one for one in requests if one.is_suspect and one.id not in view.queue.held]
        replica = self._isolate_load() or self._isolate(suspects, view.now)
        if replica != self._emptied_replica:
            self._emptied_replica = None
        self._router.reserve_for_suspects(replica)

    def _clear(self, request: Request) -> None:
        del self._histories[request.id]
        if request.is_suspect:
            request.suspect_chunk_tokens = 0
            self._router.send_update(request)

    def _is_loading(self, replica: str) -> bool:
        return any(each.state == "loading" for each in self._replicas.instances_on(replica))

    def _isolate_load(self) -> str | None:
        """Returns a replica that has come back from a crash during a load, and is loading again."""
        for replica in sorted(self._crashed_while_loading):
            if self._is_loading(replica):
                return replica
            if replica in self._replicas.replica_names:
                self._crashed_while_loading.remove(replica)
        return None

    def _isolate(self, suspects: Sequence[Request], now: float) -> str | None:
        """Sends the next suspect if a replica is ready for it, and returns the replica to reserve.

        A suspect whose model is not being loaded reserves none, and waits for a swap as usual.
        """
        for request in suspects:
            holder = self._router.instance_of(request)
            if holder is not None and holder.state == "loaded":
                return holder.replica
        for request in suspects:
            instances = _able_to_run(request, self._replicas.instances_of(request.model))
            if self._router.is_placed(request) or not instances:
                continue
            instance = min(instances, key=lambda each: self._requests_in_the_way(each.replica))
            replica = instance.replica
            if not (self._is_loading(replica) or self._requests_in_the_way(replica)):
                self._emptied_replica = replica
                self._router.send_now(request, instance, now)
            return replica
        return None

    def _requests_in_the_way(self, replica: str) -> int:
        """Counts the requests that must leave a replica before it gets a suspect.

        Suspects that were cleared there stay, so that their clients do not wait for the others.
        """
        if replica == self._emptied_replica:
            return 0
        loaded = (each for each in self._replicas.instances_on(replica) if each.state == "loaded")
        return sum(len(instance.running) + len(instance.waiting) for instance in loaded)


def _able_to_run(request: Request, instances: Iterable[ModelInstance]) -> list[ModelInstance]:
    return [
        instance
        for instance in instances
        if instance.state in ("loaded", "loading")
        and not instance.draining
        and instance.can_fit(request)
    ]


def may_have_caused_crash(request: Request, sent_s: float, last_report_s: float) -> bool:
    """Returns whether a request was running on a replica that crashed, or had only just come."""
    return request.state is State.RUNNING or sent_s > last_report_s - REPORT_LAG_S
