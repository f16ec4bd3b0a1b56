"""Asks the upstreams which models they have: at the start, and every few seconds from then on.

Whether an upstream can take requests just now is for its replica to find out.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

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
        self._names_seen: set[str] = set()
        self._asking: threading.Thread | None = None
        self._asked_s = time.monotonic()

    def has_ever_listed(self, name: str) -> bool:
        return normalize_model_name(name) in self._names_seen

    def ask(self, addresses: Collection[UpstreamAddress]) -> None:
        """Asks these upstreams side by side, and returns once each has answered or failed."""
        with ThreadPoolExecutor(len(addresses) or 1) as threads:
            list(threads.map(self._ask_one, addresses))

    def ask_new(self, addresses: Collection[UpstreamAddress]) -> None:
        self.ask([one for one in addresses if one.url not in self.infos | self.errors])

    def ask_if_due(self, addresses: Collection[UpstreamAddress]) -> None:
        """Asks on a thread, so that an upstream that hangs stops nothing else."""
        is_asking = self._asking is not None and self._asking.is_alive()
        if addresses and not is_asking and time.monotonic() - self._asked_s >= _ASK_EVERY_S:
            self._asked_s = time.monotonic()
            self._asking = threading.Thread(
                target=self.ask, args=(addresses,), name="upstream models", daemon=True
            )
            self._asking.start()

    def _ask_one(self, address: UpstreamAddress) -> None:
        try:
            info = probe_blocking(address, self.infos.get(address.url))
        except UpstreamError as error:
            self.errors[address.url] = error
            return
        self._names_seen.update(normalize_model_name(model.name) for model in info.models)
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
            faults = {self.errors[one.url].fault for one in addresses}
            if forever or "loading" in faults:
                if why != reported:
                    report(f"Waiting. {why}")
                reported = why
            elif "down" not in faults or time.monotonic() > deadline_s:
                raise InferQueueError(why)
            time.sleep(_RETRY_AFTER_S)
            self.ask(addresses)
