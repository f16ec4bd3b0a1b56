"""Network namespaces with no route out, for what must not reach one. They need no privileges."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

LOCAL_ADDRESS = "10.77.0.1"
PEER_ADDRESS = "10.77.0.2"
ISOLATED_ENV_VAR = "INFERQUEUE_ISOLATED"
# With process ids of its own too, so that all that it started ends with it.
ISOLATE_COMMAND = (
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *(
        "sh",
        "-c",
        f'export PATH=$PATH:/usr/sbin {ISOLATED_ENV_VAR}=1; ip link set lo up && "$@"',
        "sh",
    ),
)


def why_unavailable() -> str:
    """Why none can be made here, if so."""
    try:
        tried = subprocess.run(
            [*ISOLATE_COMMAND, "true"], capture_output=True, text=True, check=False
        )
    except OSError as error:
        return str(error)
    return tried.stderr.strip() or "it failed" if tried.returncode else ""


def is_isolated() -> bool:
    return ISOLATED_ENV_VAR in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]


def rerun_isolated() -> None:
    """Outside one, it runs this program again inside one, and exits."""
    if is_isolated():
        return
    if why := "it has more than loopback" if ISOLATED_ENV_VAR in os.environ else why_unavailable():
        sys.exit(f"This needs a network namespace of its own, by unshare and ip: {why}")
    sys.exit(subprocess.call([*ISOLATE_COMMAND, sys.executable, *sys.orig_argv[1:]]))


def count_unroutable_packets() -> int:
    """How often any process here has asked the kernel for a route that there is not."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


class PeerNamespace(NamedTuple):
    """Another namespace, at SECOND, with a cable to this one at FIRST."""

    pid: int

    @property
    def command_prefix(self) -> tuple[str, ...]:
        """Of a command that is to run there."""
        return ("nsenter", "--net", "--target", str(self.pid))

    def set_connected(self, plugged: bool) -> None:
        """Unplugged, packets vanish, and neither side is told."""
        verb = "del" if plugged else "add"
        subprocess.run(
            [*self.command_prefix, "ip", "route", verb, "blackhole", LOCAL_ADDRESS], check=True
        )


@contextmanager
def peer_namespace() -> Iterator[PeerNamespace]:
    waiting = ["unshare", "--net", "sh", "-c", "echo; read _"]
    with subprocess.Popen(waiting, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()
        other = PeerNamespace(holder.pid)
        _ip((), f"link add cable type veth peer name cable netns {holder.pid}")
        for prefix, address in (((), LOCAL_ADDRESS), (other.command_prefix, PEER_ADDRESS)):
            _ip(prefix, f"address add {address}/24 dev cable", "link set cable up")
        _ip(other.command_prefix, "link set lo up")
        try:
            yield other
        finally:
            _ip((), "link delete cable")


def _ip(prefix: tuple[str, ...], *commands: str) -> None:
    for command in commands:
        subprocess.run([*prefix, "ip", *command.split()], check=True)
