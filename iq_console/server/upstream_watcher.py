"""Asks the upstreams which models they have: at the start, and whenever that may have changed.

Whether an upstream can take requests just now is for its replica to find out.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection

from scheduler.errors import InferQueueError
from scheduler.serving.registry.catalog import normalize_model_name
from scheduler.upstream.address import UpstreamAddress
from scheduler.upstream.probe import probe_blocking
from scheduler.upstream.probe_session import UpstreamError
from scheduler.upstream.server_info import UpstreamInfo

_ASK_EVERY_S = 2.0
_RETRY_AFTER_S = 0.5
# A script may start an upstream just before this server, so it gets this long to open its port.
_WAIT_FOR_PORT_S = 4.0


class UpstreamWatcher:
    """Keeps each upstream's last list of models, so that its models stay while it is down."""

    def __init__(self) -> None:
        self.infos: dict[str, UpstreamInfo] = {}  # By URL, as are the errors.
        self.errors: dict[str, UpstreamError] = {}  # Why the last attempt failed, if it did.
        self._names_seen: set[tuple[str, str]] = set()  # Each has its upstream's URL.
        self._threads: dict[UpstreamAddress, threading.Thread] = {}
        self._asked_s = time.monotonic()

    def has_ever_listed(self, address: UpstreamAddress, name: str) -> bool:
        return (address.url, normalize_model_name(name)) in self._names_seen

    def ask(self, addresses: Collection[UpstreamAddress]) -> None:
        """Asks these upstreams side by side, and returns once each has answered or failed."""
        for thread in [self._start_asking(address) for address in addresses]:
            thread.join()

    def ask_if_due(self, addresses: Collection[UpstreamAddress]) -> None:
        """Asks without waiting, so that an upstream that hangs holds up nothing else."""
        if addresses and time.monotonic() - self._asked_s >= _ASK_EVERY_S:
            self._asked_s = time.monotonic()
            for address in addresses:
                self._start_asking(address)

    def _start_asking(self, address: UpstreamAddress) -> threading.Thread:
        thread = self._threads.get(address)
        if thread is None or not thread.is_alive():
            thread = self._threads[address] = threading.Thread(
                target=self._ask_one, args=(address,), name="upstream models", daemon=True
            )
            thread.start()
        return thread

    def _ask_one(self, address: UpstreamAddress) -> None:
        try:
            info = probe_blocking(address, self.infos.get(address.url))
        except UpstreamError as error:
            self.errors[address.url] = error
            return
        self._names_seen.update((address.url, normalize_model_name(m.name)) for m in info.models)
        self.infos[address.url] = info
        self.errors.pop(address.url, None)

    def why_none_has_answered(self, addresses: Collection[UpstreamAddress]) -> str:
        """Returns the upstreams' errors, or "" if any of them has ever listed its models."""
        if any(one.url in self.infos for one in addresses):
            return ""
        return " ".join(str(self.errors[one.url]) for one in addresses if one.url in self.errors)

    def wait_for_any(
        self, addresses: Collection[UpstreamAddress], report: Callable[[str], None], forever: bool
    ) -> None:
        """Returns once an upstream has answered. Unless `forever`, it raises if none is loading."""
        deadline_s = time.monotonic() + _WAIT_FOR_PORT_S
        reported = ""
        while why := self.why_none_has_answered(addresses):
            errors = {one.url: self.errors[one.url] for one in addresses}
            faults = {error.fault for error in errors.values()}
            if forever or "loading" in faults:
                if why != reported:
                    for url, error in errors.items():
                        report(f"Waiting for the upstream {url}, which {error.cause}.")
                reported = why
            elif "down" not in faults or time.monotonic() > deadline_s:
                raise InferQueueError(why)
            time.sleep(_RETRY_AFTER_S)
            self.ask(addresses)
