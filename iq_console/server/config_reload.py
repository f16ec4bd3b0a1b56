"""Follows the config while serving. A bad edit changes nothing, and the header says so."""

from __future__ import annotations

import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from iq_console.api.access.authentication import Authenticator
from iq_console.config.config_file import ApiKey, Config, parse_config, read_config_text
from iq_console.server.options import ServerOptions
from iq_console.server.saved_choices import ChoicesFile
from scheduler.errors import InferQueueError
from scheduler.policies import find_policy
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.service import Service

_EVERY_S = 0.5
# A file that is half written can be valid, and look as if its last keys had been revoked.
_SHORTER_AFTER_S = 3.5
RELOADABLE_FLAGS = frozenset(
    {"policy", "dial", "max_queue", "max_queued_work", "queue_timeout"}
    | {"max_stall", "max_tokens", "token_gap", "drain", "max_loaded"}
)


class ConfigReloader:
    def __init__(
        self, options: ServerOptions, service: Service, gate: Authenticator, remembered: ChoicesFile
    ) -> None:
        self.options = self._first = options
        self._service = service
        self._gate = gate
        self._remembered = remembered
        self._checked_s = self._changed_s = 0.0
        self._seen: object = ()
        self._taken: object = ()
        self._good_text = ""
        with suppress(InferQueueError):  # The first check reports it.
            self._good_text = read_config_text(options.config_file) if options.config_file else ""
        self._apply(options)

    def check(self) -> None:
        """An edit counts once two looks agree, and later still if the file has become shorter."""
        path = self.options.config_file
        now = time.monotonic()
        if path is None or now - self._checked_s < _EVERY_S:
            return
        self._checked_s = now
        before = self._seen
        self._seen = _stamp(path)
        if self._seen != before:
            self._changed_s = now
        elif self._seen != self._taken:
            self._read(path, may_be_shorter=now - self._changed_s >= _SHORTER_AFTER_S)

    def reload(self) -> None:
        """Follow the file now, since whoever wrote it says that it is whole."""
        if path := self.options.config_file:
            self._seen = _stamp(path)
            self._read(path, may_be_shorter=True)

    def _read(self, path: Path, may_be_shorter: bool) -> None:
        try:
            text = read_config_text(path)
            self._check_whole(text, path)
        except InferQueueError as error:
            self._taken = self._seen
            self._service.bus.set_status("config", False, f"{error} The last good config holds.")
            return
        if _stamp(path) == self._seen and (may_be_shorter or len(text) >= len(self._good_text)):
            self._taken = self._seen
            self._take(text, path)

    def _check_whole(self, text: str, path: Path) -> None:
        """Raises for what an interrupted save leaves, however long it stays."""
        if not text.strip() and self.options.config != Config():
            raise InferQueueError(f"{path} is empty. If that is meant, write `version = 1` in it.")
        rest = self._good_text.removeprefix(text)
        was_cut = rest.strip() and rest != self._good_text
        if was_cut and not (text.endswith("\n") or rest.startswith("\n")):
            raise InferQueueError(f"{path} breaks off in a line. If that is meant, end the line.")

    def _take(self, text: str, path: Path) -> None:
        old = self.options
        config = None
        try:
            config = parse_config(text, path)
            new = old.with_config(config) if old.with_config else replace(old, config=config)
            find_policy(new.settings.policy)
            wishes = self._wishes(config)
        except Exception as error:  # no edit may end the server
            but = ", but for the keys that it lacks" * self._revoke_as(config)
            self._service.bus.set_status(
                "config", False, f"{error} The last good config holds{but}."
            )
            return
        self._good_text = text
        with suppress(InferQueueError):  # the header says that the folder is unwritable
            self._remembered.drop_overruled(new)
        if config == old.config:
            self._say()
            return
        self._apply(new)
        self._service.set_models(wishes, new.settings.max_loaded)
        for name in ("policy", "dial"):
            if getattr(new.settings, name) != getattr(old.settings, name):
                self._service.set_controls(**{name: getattr(new.settings, name)})
        self._service.publish_mark("config", f"{path.name} was edited: {_change(old, new)}")

    def _wishes(self, config: Config) -> list[ModelSpec]:
        """No edit brings in the default model, or takes it away."""
        first = self._first
        given = first.models or first.engine.model
        if not given and not first.config.models:
            first = replace(first, models=(None,))
        elif not given and not config.models:
            raise InferQueueError(f"{first.config_file} lists no model. List one.")
        wishes = replace(first, config=config).model_specs
        if (wishes[0].engine.model == "mock") != (self._service.bus.header.source == "mock"):
            raise InferQueueError("A change between the mock and real models takes a restart.")
        return wishes

    def _revoke_as(self, bad: Config | None) -> bool:
        """A typo in a flag must not keep a revoked key alive."""
        good = self.options.config
        listed = {key.sha256 for key in bad.keys} if bad else None
        kept = tuple(key for key in good.keys if listed is None or key.sha256 in listed)
        if kept != good.keys:
            self._apply(replace(self.options, config=msgspec.structs.replace(good, keys=kept)))
        return kept != good.keys

    def _apply(self, options: ServerOptions) -> None:
        kept = {key.sha256 for key in options.config.keys}
        revoked = [key for key in self.options.config.keys if key.sha256 not in kept]
        self.options = options
        service = self._service
        keys = options.config.client_keys
        self._gate.update_config(options.config)
        for key in revoked:
            service.cancel_key(key.sha256).add_done_callback(partial(self._report_revoked, key))
        settings = msgspec.structs.replace(
            options.settings, classes=options.config.service_classes()
        )
        service.update_settings(settings, [key.grant for key in keys])
        service.ceiling = options.ceiling
        if options.config_file is not None:
            self._say()
            if keys:
                with suppress(InferQueueError):  # the header says that the folder is unwritable
                    self._remembered.keep(keyed_config=str(options.config_file.resolve()))

    def _report_revoked(self, key: ApiKey, ended: Future[int]) -> None:
        """`key --revoke` finds this by the key's id, and prints it."""
        count = f"{ended.result()} request{'' if ended.result() == 1 else 's'}"
        self._service.publish_mark(
            "revoke", f"Ended {count} of {key.tenant}'s revoked key {key.id}."
        )

    def _say(self) -> None:
        options = self.options
        bus = self._service.bus
        first = _flags(self._first)
        now = _flags(options)
        changed = {name for name in first.keys() | now.keys() if first.get(name) != now.get(name)}
        count = len(options.config.client_keys)
        if not count and self._gate.requires_key:
            bus.set_status("config", False, "no key is left, so everyone is refused. Make one.")
        elif waiting := sorted(changed - RELOADABLE_FLAGS - options.flags):
            bus.set_status(
                "config", False, f"followed, but for {', '.join(waiting)}: restart for that."
            )
        else:
            bus.set_status("config", True, f"{count} key{'s' * (count != 1)}")


def _stamp(path: Path) -> object:
    """What changes whenever the file does."""
    with suppress(OSError):
        stat = path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return None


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
