"""What passes between the server and its relay. A replica's own messages go inside, unread."""

from __future__ import annotations

from typing import NamedTuple

from scheduler.cluster.options import ClusterOptions
from scheduler.serving.library import Survey


class Joining(NamedTuple):
    """The server's first."""

    options: ClusterOptions
    wants_gpus: bool = True
    threads: int | None = None
    weightless: bool = False  # as the mock is: it takes no GPU and no cores
    host_memory_bytes: float | None = None  # with none, a replica's room is not surveyed


class Box(NamedTuple):
    name: str
    gpus: int
    cores: int


class Joined(NamedTuple):
    boxes: tuple[Box, ...]
    replicas: int
    on_gpus: bool
    sharing: int  # replicas on a box, among which its cores are divided
    survey: Survey | None


class NotJoined(NamedTuple):
    cause: str


class Grown(NamedTuple):
    """The cluster now has places for so many."""

    replicas: int
    trouble: str


class Launch(NamedTuple):
    key: int


class Placed(NamedTuple):
    key: int
    box: str


class Packet(NamedTuple):
    """A pickled list, going either way."""

    key: int
    data: bytes


class Dismissal(NamedTuple):
    key: int
    after_s: float


class Severed(NamedTuple):
    """The last of a replica."""

    key: int
    cause: str


ToRelay = Launch | Packet | Dismissal
FromRelay = Joined | NotJoined | Grown | Placed | Packet | Severed
