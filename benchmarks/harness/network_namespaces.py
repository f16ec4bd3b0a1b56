"""Creates network namespaces with no route out, in which Ray and other projects' programs can run.

They are user namespaces too, so they need no privileges.
"""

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
# The namespace has its own process ids too, so everything that it started ends with it.
_UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child")
_SET_UP_AND_RUN = f'export PATH=$PATH:/usr/sbin {ISOLATED_ENV_VAR}=1; ip link set lo up && "$@"'
# A command that follows these words runs in a new namespace that has only loopback.
ISOLATE_COMMAND = (*_UNSHARE, "sh", "-c", _SET_UP_AND_RUN, "sh")


def why_unavailable() -> str:
    """Return the reason why this machine cannot create such a namespace, or "" if it can."""
    try:
        attempt = subprocess.run(
            [*ISOLATE_COMMAND, "true"], capture_output=True, text=True, check=False
        )
    except OSError as error:
        return str(error)
    if attempt.returncode:
        return attempt.stderr.strip() or "it failed"
    return ""


def is_isolated() -> bool:
    """Whether this process is in a namespace made by `ISOLATE_COMMAND`, with only loopback."""
    return ISOLATED_ENV_VAR in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]


def rerun_isolated() -> None:
    """Unless this process is isolated already, run the program again in isolation and exit."""
    if is_isolated():
        return
    reason = "it has more than loopback" if ISOLATED_ENV_VAR in os.environ else why_unavailable()
    if reason:
        sys.exit(f"This needs a network namespace of its own, by unshare and ip: {reason}")
    sys.exit(subprocess.call([*ISOLATE_COMMAND, sys.executable, *sys.orig_argv[1:]]))


def count_unroutable_packets() -> int:
    """Count the attempts of this namespace's processes to reach an address that has no route."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


class PeerNamespace(NamedTuple):
    """A second namespace at `PEER_ADDRESS`, with a virtual cable to this one at `LOCAL_ADDRESS`."""

    pid: int

    @property
    def command_prefix(self) -> tuple[str, ...]:
        """The words that make a command run in the peer namespace."""
        return ("nsenter", "--net", "--target", str(self.pid))

    def set_connected(self, connected: bool) -> None:
        """Restore or cut the link. While it is cut, packets vanish and neither side is told."""
        verb = "del" if connected else "add"
        _run_ip(self.command_prefix, f"route {verb} blackhole {LOCAL_ADDRESS}")


@contextmanager
def peer_namespace() -> Iterator[PeerNamespace]:
    """Create a second namespace, to stand in for another machine."""
    # The namespace lives for as long as this shell waits for its input.
    holding = ["unshare", "--net", "sh", "-c", "echo; read _"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()
        peer = PeerNamespace(holder.pid)
        _run_ip((), f"link add cable type veth peer name cable netns {holder.pid}")
        for prefix, address in (((), LOCAL_ADDRESS), (peer.command_prefix, PEER_ADDRESS)):
            _run_ip(prefix, f"address add {address}/24 dev cable")
            _run_ip(prefix, "link set cable up")
        _run_ip(peer.command_prefix, "link set lo up")
        try:
            yield peer
        finally:
            _run_ip((), "link delete cable")


def _run_ip(prefix: tuple[str, ...], arguments: str) -> None:
    subprocess.run([*prefix, "ip", *arguments.split()], check=True)
