"""Keeps the replicas running: it notices one that has died or is stuck, and starts another."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.serving.messages import Errand, Gone, News, Ready, Replica, StartReplica

STUCK_AFTER_S = 60.0
_FROZEN_S = 5.0
_MOST_FAILURES, _FAILURES_WITHIN_S = 3, 600.0
_RESTART_AFTER_S = 0.5


class Heard(NamedTuple):
    name: str
    life: int  # which of the replicas that have had this name
    news: News


@dataclass
class _Member:
    replica: Replica | None = None
    life: int = 0
    first: Ready | None = None
    up: bool = False
    heard_s: float = 0.0
    failures_s: list[float] = field(default_factory=list)


class Fleet:
    """Only the service's thread calls it. What a lost replica still says is never believed."""

    def __init__(self, count: int, start: StartReplica, post: Callable[[Heard], None]) -> None:
        self._start, self._post = start, post
        self._members = {str(number): _Member() for number in range(1, count + 1)}
        self._watched_s = time.monotonic()
        self._closing = False
        for name in self._members:
            self._launch(name)

    @property
    def gone(self) -> bool:
        return all(member.replica is None for member in self._members.values())

    @property
    def hopeless(self) -> bool:
        return all(len(m.failures_s) >= _MOST_FAILURES for m in self._members.values())

    def _launch(self, name: str) -> None:
        member = self._members[name]
        life = member.life
        member.replica = self._start(name, lambda n: self._post(Heard(name, life, n)))

    def send(self, name: str, errand: Errand) -> None:
        if (replica := self._members[name].replica) is not None:
            replica.send(errand)

    def believe(self, heard: Heard) -> News | None:
        member, news = self._members[heard.name], heard.news
        if heard.life != member.life:
            return None
        member.heard_s = time.monotonic()
        if isinstance(news, Ready) and not member.up:
            same = member.first is not None and member.first.info.name == news.info.name
            first = member.first = member.first if member.first and same else news
            member.up = True
            if news.settings.kv_tokens < first.settings.kv_tokens or (
                news.info.gpu_layers < first.info.gpu_layers
            ):
                news = Gone("it came back with less memory than it had")
        if isinstance(news, Gone):
            self._lose(member)
        return news

    def _lose(self, member: _Member) -> None:
        now = time.monotonic()
        if member.replica is not None:
            member.replica.send(Errand(0.0, last=True))  # in case it comes back to its senses
        member.replica, member.up, member.life = None, False, member.life + 1
        member.failures_s = [*(t for t in member.failures_s if now - t < _FAILURES_WITHIN_S), now]

    def watch(self) -> None:
        """Call every second or so."""
        now = time.monotonic()
        # Where the whole process or machine stood still, that is no fault of a replica's.
        frozen, self._watched_s = now - self._watched_s > _FROZEN_S, now
        for name, member in self._members.items():
            member.heard_s = now if frozen else member.heard_s
            if member.up and now - member.heard_s > STUCK_AFTER_S:
                cause = f"one step has taken over {STUCK_AFTER_S:g} s"
                self._post(Heard(name, member.life, Gone(cause)))
                member.up = False
            failures = member.failures_s
            lost = member.replica is None and not self._closing and len(failures) < _MOST_FAILURES
            if lost and now - failures[-1] >= _RESTART_AFTER_S * len(failures):
                self._launch(name)

    def close(self, t: float) -> None:
        """One that is still loading is not waited for."""
        self._closing = True
        for name, member in self._members.items():
            self.send(name, Errand(t, last=True))
            if not member.up:
                self._lose(member)
