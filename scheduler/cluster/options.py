"""The operator's choice of cluster, from `--ray`, `--replicas` and `--allow-tokenless`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.util import find_spec

from scheduler.errors import InferQueueError

# With this address, the server starts a Ray of its own on loopback.
LOCAL = "local"
# This matches HOST:PORT, where the host may be an IPv6 address in brackets.
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:]+\]|[A-Za-z0-9][\w.-]{0,252}):([0-9]{1,5})", re.ASCII)


@dataclass(frozen=True)
class ClusterOptions:
    """Which Ray cluster to run replicas on, and how many."""

    address: str = LOCAL
    replicas: int | None = None  # None means one for each GPU, or without GPUs for each node.
    allow_tokenless: bool = False  # Whether to join a cluster that has no authentication.

    @classmethod
    def from_flags(
        cls, ray: str | None, replicas: int | None, tokenless: bool
    ) -> ClusterOptions | None:
        """Returns the options that the flags ask for, or None if the server needs no cluster."""
        if ray is None and replicas in (None, 1):
            return None
        return cls(LOCAL if ray is None else ray, replicas, tokenless)

    @property
    def is_local(self) -> bool:
        return self.address == LOCAL

    def parse_head_address(self) -> tuple[str, int]:
        """Returns the host and port of the cluster's head, or raises InferQueueError."""
        match = _ADDRESS.fullmatch(self.address)
        if match is None or not 0 < int(match[2]) < 65536:
            raise InferQueueError(
                f"Cannot read --ray {self.address[:80]!r}. Give `local`, or the HOST:PORT of a "
                "cluster's head, such as 10.0.0.1:6379."
            )
        return match[1].strip("[]"), int(match[2])

    def check(self) -> None:
        """Raises InferQueueError if the address is malformed or Ray is not installed."""
        if not self.is_local:
            self.parse_head_address()
        if find_spec("ray") is None:
            raise InferQueueError(
                "Replicas need Ray, which is not installed. Install InferQueue with its extra, "
                "`inferqueue[ray]`, or leave out --ray and --replicas."
            )
