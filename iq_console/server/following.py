"""Follows the config while serving. A bad edit changes nothing, and the header says so."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace

import msgspec

from iq_console.api.access import Gate
from iq_console.api.config import Config, parse_config, read_config_text
from iq_console.server.choices import Remembered
from iq_console.server.options import ServerOptions
from scheduler.errors import InferQueueError
from scheduler.policies import find_policy
from scheduler.serving.catalog import Wish
from scheduler.serving.service import Service

_EVERY_S = 0.5
LIVE_FLAGS = frozenset(
    {"policy", "dial", "max_queue", "max_queued_work", "queue_timeout"}
    | {"max_stall", "max_tokens", "token_gap", "drain", "max_loaded"}
)


class Following:
    def __init__(
        self, options: ServerOptions, service: Service, gate: Gate, remembered: Remembered
    ) -> None:
        self.options = self._first = options
        self._service, self._gate, self._remembered = service, gate, remembered
        self._checked_s = 0.0
        self._seen: object = ()
        self._taken: object = ()
        self._apply(options)

    def check(self) -> None:
        """An edit counts once two looks agree, so that a file half written is not believed."""
        if (path := self.options.config_file) is None:
            return
        if time.monotonic() - self._checked_s < _EVERY_S:
            return
        self._checked_s, before, self._seen = time.monotonic(), self._seen, None
        with suppress(OSError):
            stat = path.stat()
            self._seen = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        if self._seen != before or self._seen == self._taken:
            return
        self._taken, old = self._seen, self.options
        config = None
        try:
            config = parse_config(read_config_text(path), path)
            new = old.under(config) if old.under else replace(old, config=config)
            find_policy(new.settings.policy)
            wishes = self._wishes(config)
        except Exception as error:  # no edit may end the server
            but = ", but for the keys that it lacks" * self._revoke_as(config)
            self._service.hub.status("config", False, f"{error} The last good config holds{but}.")
            return
        with suppress(InferQueueError):  # the header says that the folder is unwritable
            self._remembered.drop_overruled(new)
        if config == old.config:
            self._say()
            return
        self._apply(new)
        self._service.relist(wishes, new.settings.max_loaded)
        for name in ("policy", "dial"):
            if getattr(new.settings, name) != getattr(old.settings, name):
                self._service.steer(**{name: getattr(new.settings, name)})
        self._service.mark("config", f"{path.name} was edited: {_change(old, new)}")

    def _wishes(self, config: Config) -> list[Wish]:
        """No edit brings in the default model, or takes it away."""
        first = self._first
        given = first.models or first.engine.model
        if not given and not first.config.models:
            first = replace(first, models=(None,))
        elif not given and not config.models:
            raise InferQueueError(f"{first.config_file} lists no model. List one.")
        wishes = replace(first, config=config).wishes
        if (wishes[0].engine.model == "mock") != (self._service.hub.header.source == "mock"):
            raise InferQueueError("A change between the mock and real models takes a restart.")
        return wishes

    def _revoke_as(self, bad: Config | None) -> bool:
        """A typo in a flag must not keep a revoked key alive."""
        good, listed = self.options.config, {key.sha256 for key in bad.keys} if bad else None
        kept = tuple(key for key in good.keys if listed is None or key.sha256 in listed)
        if kept != good.keys:
            self._apply(replace(self.options, config=msgspec.structs.replace(good, keys=kept)))
        return kept != good.keys

    def _apply(self, options: ServerOptions) -> None:
        self.options, service, keys = options, self._service, options.config.client_keys
        self._gate.follow(options.config)
        settings = msgspec.structs.replace(
            options.settings, classes=options.config.service_classes()
        )
        service.configure(settings, [key.grant for key in keys])
        service.ceiling = options.ceiling
        if options.config_file is not None:
            self._say()
            if keys:
                with suppress(InferQueueError):  # the header says that the folder is unwritable
                    self._remembered.keep(keyed_config=str(options.config_file.resolve()))

    def _say(self) -> None:
        options, hub = self.options, self._service.hub
        first, now = _flags(self._first), _flags(options)
        changed = {name for name in first.keys() | now.keys() if first.get(name) != now.get(name)}
        count = len(options.config.client_keys)
        if not count and self._gate.keyed:
            hub.status("config", False, "no key is left, so everyone is refused. Make one.")
        elif waiting := sorted(changed - LIVE_FLAGS - options.flags):
            hub.status(
                "config", False, f"followed, but for {', '.join(waiting)}: restart for that."
            )
        else:
            hub.status("config", True, f"{count} key{'s' * (count != 1)}")


def _flags(options: ServerOptions) -> dict[str, object]:
    return {name.replace("-", "_"): value for name, value in options.config.server.items()}


def _change(old: ServerOptions, new: ServerOptions) -> str:
    before, after = ({key.sha256: key for key in one.config.keys} for one in (old, new))
    groups = {
        "added": [key for sha, key in after.items() if sha not in before],
        "revoked": [key for sha, key in before.items() if sha not in after],
        "changed": [key for sha, key in after.items() if before.get(sha, key) != key],
    }
    parts = (
        f"{verb} {', '.join(k.tenant for k in keys[:8])}" for verb, keys in groups.items() if keys
    )
    models = "its models changed" * (old.config.models != new.config.models)
    return "; ".join(filter(None, (*parts, models))) or "its settings changed"
