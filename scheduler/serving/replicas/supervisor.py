"""Keeps the replicas running: it notices one that has died or is stuck, and starts another."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.core.events import ReplicaState
from scheduler.core.settings import MAX_REPLICAS
from scheduler.errors import InferQueueError
from scheduler.serving.replica_messages import (
    CommandBatch,
    ModelLoaded,
    Replica,
    ReplicaMessage,
    ReplicaPlaced,
    ReplicaStopped,
    StartReplica,
)

STUCK_AFTER_S = 60.0
_FROZEN_S = 5.0
_CLOSING_S = 3.0  # Once the server is stopping, a replica that is silent for so long is left.
_RELOAD_LIMIT_S = 900.0  # A replica that is restarted in this process has so long to load.
_MOST_FAILURES = 3
_FAILURES_WITHIN_S = 600.0
_RESTART_AFTER_S = 0.5
_SLOWEST_RETRY_S = 20.0


class FromReplica(NamedTuple):
    name: str
    life: int  # which of the replicas that have had this name
    news: ReplicaMessage


@dataclass
class SupervisedReplica:
    state: ReplicaState = "waiting"
    box: str = ""
    device: str = ""
    why: str = ""
    replica: Replica | None = None
    life: int = 0
    first: ModelLoaded | None = None
    leaving: bool = False  # it has been told to go, for good
    heard_s: float = 0.0
    failures_s: list[float] = field(default_factory=list)
    misses: int = 0  # launches in a row that found no place
    again_s: float = 0.0  # when it is launched again, once it is lost

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self.heard_s

    @property
    def up(self) -> bool:
        return self.state in ("serving", "draining")

    @property
    def given_up(self) -> bool:
        return self.state == "lost" and len(self.failures_s) >= _MOST_FAILURES

    @property
    def retired(self) -> bool:
        return self.given_up or self.state == "drained"


class ReplicaSupervisor:
    """Only the service's thread calls it. What a lost replica still says is never believed.

    On a cluster, a replica may come back on other hardware, and others carry its requests on.
    """

    def __init__(
        self, count: int, start: StartReplica, post: Callable[[FromReplica], None], clustered: bool
    ) -> None:
        self.members: dict[str, SupervisedReplica] = {}
        self.clustered = clustered
        self._start = start
        self._post = post
        self._watched_s = time.monotonic()
        self._closing = False
        self._places = count
        self._grow_to(count)

    @property
    def gone(self) -> bool:
        return all(member.replica is None for member in self.members.values())

    @property
    def hopeless(self) -> bool:
        return all(member.retired for member in self.members.values())

    def follow(self, places: int) -> None:
        """A place that is new to the cluster gets a replica, unless one already waits for it."""
        active = sum(not member.retired for member in self.members.values())
        more = places - max(self._places, active)
        self._places = places
        self._grow_to(len(self.members) + more)

    def _grow_to(self, count: int) -> None:
        for number in range(len(self.members), 0 if self._closing else min(count, MAX_REPLICAS)):
            self.members[str(number + 1)] = SupervisedReplica()
            self._launch(str(number + 1))

    def add(self) -> None:
        self._refuse_unless_clustered()
        if len(self.members) >= MAX_REPLICAS:
            raise InferQueueError(f"There can be at most {MAX_REPLICAS} replicas.")
        self._grow_to(len(self.members) + 1)

    def drain(self, name: str, draining: bool) -> None:
        """Or put it back to work, whatever has become of it."""
        self._refuse_unless_clustered()
        if (member := self.members.get(name)) is None:
            raise InferQueueError(f"There is no replica {name}.")
        others = (m for m in self.members.values() if m is not member)
        if draining and not member.retired and all(other.state != "serving" for other in others):
            raise InferQueueError(f"No replica but {name} serves. Wait for another, or add one.")
        if member.up and member.leaving:
            raise InferQueueError(f"Replica {name} is still leaving. Try again in a moment.")
        if member.up:
            member.state = "draining" if draining else "serving"
        elif draining:
            self._let_go(member)
            member.state = "drained"
        elif member.replica is None and not self._closing:
            member.failures_s.clear()
            self._launch(name)

    def dismiss(self, name: str, t: float) -> None:
        if not (member := self.members[name]).leaving:
            member.leaving = True
            self.send(name, CommandBatch(t, shut_down=True))

    def _refuse_unless_clustered(self) -> None:
        if not self.clustered:
            raise InferQueueError("This server is one process. Start it with --ray for replicas.")

    def _launch(self, name: str) -> None:
        member = self.members[name]
        life = member.life
        member.state = "waiting"
        member.leaving = False
        member.heard_s = time.monotonic()
        member.replica = self._start(name, lambda n: self._post(FromReplica(name, life, n)))

    def send(self, name: str, errand: CommandBatch) -> None:
        if (replica := self.members[name].replica) is not None:
            replica.send(errand)

    def believe(self, heard: FromReplica) -> ReplicaMessage | None:
        member = self.members[heard.name]
        news = heard.news
        if heard.life != member.life:
            return None
        if not isinstance(news, ReplicaStopped):
            member.heard_s = time.monotonic()
        if isinstance(news, ReplicaPlaced):
            member.state = "loading"
            member.box = news.node
            member.misses = 0
        if isinstance(news, ModelLoaded) and not member.up:
            same = member.first is not None and member.first.info.name == news.info.name
            first = member.first if member.first and same and not self.clustered else news
            member.first = first
            member.state = "serving"
            member.why = ""
            member.device = news.info.device
            if news.settings.kv_tokens < first.settings.kv_tokens or (
                news.info.gpu_layers < first.info.gpu_layers
            ):
                news = ReplicaStopped("it came back with less memory than it had")
        if isinstance(news, ReplicaStopped):
            self._lose(member, news.cause)
        return news

    def _lose(self, member: SupervisedReplica, cause: str) -> None:
        now = time.monotonic()
        self._let_go(member)
        if member.state == "draining" or self._closing:
            member.state = "drained"
            return
        if self.clustered and member.state == "waiting":  # the cluster's fault, which may pass
            member.misses += 1
            member.again_s = now + min(_SLOWEST_RETRY_S, 2 * member.misses)
        else:
            lately = (t for t in member.failures_s if now - t < _FAILURES_WITHIN_S)
            member.failures_s = [*lately, now]
            member.again_s = now + _RESTART_AFTER_S * len(member.failures_s)
        member.state = "lost"
        member.why = cause

    def _let_go(self, member: SupervisedReplica) -> None:
        if member.replica is not None:
            member.replica.send(
                CommandBatch(0.0, shut_down=True)
            )  # in case it comes back to its senses
        member.replica = None
        member.life = member.life + 1

    def watch(self) -> None:
        """Call every second or so."""
        now = time.monotonic()
        # Where the whole process or machine stood still, that is no fault of a replica's.
        frozen = now - self._watched_s > _FROZEN_S
        self._watched_s = now
        for name, member in self.members.items():
            member.heard_s = now if frozen else member.heard_s
            if cause := self._why_stuck(member, now - member.heard_s):
                self._post(FromReplica(name, member.life, ReplicaStopped(cause)))
            lost = member.state == "lost" and not (member.given_up or self._closing)
            if lost and now >= member.again_s:
                self._launch(name)

    def _why_stuck(self, member: SupervisedReplica, silent_s: float) -> str:
        limit_s = _CLOSING_S if self._closing else STUCK_AFTER_S
        if member.up and silent_s > limit_s:
            return f"one step has taken over {limit_s:g} s"
        if member.state == "waiting" and not self.clustered and silent_s > _RELOAD_LIMIT_S:
            return f"its load has taken over {_RELOAD_LIMIT_S:g} s"
        return ""

    def close(self, t: float) -> None:
        """One that is still loading is not waited for."""
        self._closing = True
        for name, member in self.members.items():
            self.dismiss(name, t)
            member.heard_s = time.monotonic()
            if not member.up:
                self._let_go(member)
                member.state = "lost" if member.why and member.state != "drained" else "drained"
