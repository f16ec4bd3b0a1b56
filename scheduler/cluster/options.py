"""Which cluster the operator has asked for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.util import find_spec

from scheduler.errors import InferQueueError

LOCAL = "local"
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:]+\]|[A-Za-z0-9][\w.-]{0,252}):([0-9]{1,5})", re.ASCII)


@dataclass(frozen=True)
class ClusterOptions:
    address: str = LOCAL
    replicas: int | None = None  # with none, one for each GPU, or else for each box
    allow_tokenless: bool = False

    @classmethod
    def from_flags(
        cls, ray: str | None, replicas: int | None, tokenless: bool
    ) -> ClusterOptions | None:
        """None for one process."""
        if ray is None and replicas in (None, 1):
            return None
        return cls(LOCAL if ray is None else ray, replicas, tokenless)

    @property
    def is_local(self) -> bool:
        return self.address == LOCAL

    @property
    def head(self) -> tuple[str, int]:
        if (found := _ADDRESS.fullmatch(self.address)) is None or not 0 < int(found[2]) < 65536:
            raise InferQueueError(
                f"Cannot read --ray {self.address[:80]!r}. Give `local`, or the HOST:PORT of a "
                "cluster's head, such as 10.0.0.1:6379."
            )
        return found[1].strip("[]"), int(found[2])

    def check(self) -> None:
        """What can be told without Ray."""
        if not self.is_local:
            _ = self.head
        if find_spec("ray") is None:
            raise InferQueueError(
                "Replicas need Ray, which is not installed. Install InferQueue with its extra, "
                "`inferqueue[ray]`, or leave out --ray and --replicas."
            )
