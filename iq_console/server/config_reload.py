"""Applies edits of the config file while the server runs: API keys, limits, models and settings.

A bad edit leaves the last good config in force, and the console's header shows the error. The
one exception is that a key which the edit removed is still revoked.
"""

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
from iq_console.server.ollama_store_models import StoreWatcher
from iq_console.server.options import ServerOptions
from iq_console.server.saved_operator_choices import ChoicesFile
from scheduler.errors import InferQueueError
from scheduler.models.sources.ollama_store import store_problem
from scheduler.policies import find_policy
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.service import Service

_POLL_INTERVAL_S = 0.5
# A half-written file can be valid, and look as if its last keys had been revoked. So a file that
# has become shorter is believed only after it has stayed the same for this long.
_SHORTER_FILE_DELAY_S = 3.5
_UPSTREAM_MODELS = "upstream models"  # The console's header has the problems under this name.
_STORE_IS_AWAY = (
    "Ollama's store is gone, or cannot be read. Until it is back, the loaded models serve, and "
    "requests for the others wait."
)
# An edit of one of these, the flags of `cli/server/model_options.py`, changes the models' entries.
_MODEL_SETTINGS = frozenset(
    {
        "model",
        "mmproj",
        "draft",
        "speculation",
        "slots",
        "kv_tokens",
        "kv_type",
        "chat_template",
        "no_prefix_reuse",
        "threads",
        "gpu_layers",
    }
)
# A cluster reserves each replica's cores and GPUs by these, as it starts.
_CLUSTER_SETTINGS = frozenset({"threads", "gpu_layers"})
# A restart keeps the socket and the state directory, so these take a stop and a start.
_SETTINGS_KEPT_BY_RESTART = frozenset({"host", "port", "no_api", "state_dir"})
# These apply at once. An edit of any other setting under [server] takes a restart.
_RELOADABLE_SETTINGS = frozenset(
    {
        "policy",
        "dial",
        "max_queue",
        "max_queued_work",
        "queue_timeout",
        "max_stall",
        "max_tokens",
        "token_gap",
        "drain",
        "max_loaded",
        "ollama_store",
        "upstream",
        "upstream_key",
        "upstream_key_file",
    }
)


class ConfigReloader:
    """Watches the config file, and applies each valid edit to the scheduler and the API keys."""

    def __init__(
        self,
        options: ServerOptions,
        service: Service,
        authenticator: Authenticator,
        choices_file: ChoicesFile,
    ) -> None:
        self.options = options  # These are the options in force, with the last good config.
        self._startup_options = options
        self._service = service
        self._has_local_replica = bool(service.catalog.local_models)
        self._authenticator = authenticator
        self._choices_file = choices_file
        self._store_watcher: StoreWatcher | None = None
        self._upstreams = options.upstreams
        self._upstream_lists: object = None  # The upstreams' lists that the models were made from.
        self._polled_at = 0.0
        self._changed_at = 0.0
        self._seen_stamp: object = ()  # The file's stamp at the last poll.
        self._handled_stamp: object = ()  # The stamp of the version last applied or rejected.
        self._good_text = ""
        if options.config_file:
            with suppress(InferQueueError):  # The first poll reports the error.
                self._good_text = read_config_text(options.config_file)
        self._apply_options(options)

    def poll(self) -> None:
        """Reloads the config if it has changed, and has then stayed the same for two polls.

        It also lists the models again if Ollama's store or an upstream's list has changed.
        """
        self._follow_store()
        self._follow_upstreams()
        path = self.options.config_file
        now = time.monotonic()
        if path is None or now - self._polled_at < _POLL_INTERVAL_S:
            return
        self._polled_at = now
        stamp = _file_stamp(path)
        if stamp != self._seen_stamp:
            self._seen_stamp = stamp
            self._changed_at = now
        elif stamp != self._handled_stamp:
            self._reload(path, accept_shorter=now - self._changed_at >= _SHORTER_FILE_DELAY_S)

    def _follow_store(self) -> None:
        options = self.options
        if not options.ollama_store:
            return
        if self._store_watcher is None or self._store_watcher.store != options.ollama_store:
            self._store_watcher = StoreWatcher(options.ollama_store)
        has_changed = self._store_watcher.has_changed()
        if self._store_watcher.is_away:
            self._service.bus.set_status("store", False, _STORE_IS_AWAY)
        elif has_changed:
            problem = store_problem(options.ollama_store)
            self._service.bus.set_status("store", not problem, problem or options.ollama_store)
            self._list_models_again()

    def _follow_upstreams(self) -> None:
        watcher = self._upstreams.watcher
        # An upstream's replica probes it too, so there is no need to ask while that finds no news.
        addresses = self._upstreams.addresses
        probed = {one: self._service.upstream_info(one.name) for one in addresses}
        watcher.ask_if_due(
            [one for one, info in probed.items() if not info or info != watcher.infos.get(one.url)]
        )
        if watcher.infos != self._upstream_lists and self._upstreams.addresses:
            self._upstream_lists = dict(watcher.infos)
            self._list_models_again()

    def _list_models_again(self) -> None:
        try:
            self._set_models(self._model_specs(self.options))
        except InferQueueError as error:
            self._report_problem(f"{error} The models stay as they were.")

    def _set_models(self, model_specs: list[ModelSpec]) -> None:
        self._service.set_models(model_specs, self.options.settings.max_loaded)
        self._upstreams = self.options.upstreams
        bus = self._service.bus
        problem = " ".join(self._upstreams.problems(model_specs))
        shown = bus.request_log.statuses.get(_UPSTREAM_MODELS)
        if problem or (shown and not shown.ok):
            bus.set_status(_UPSTREAM_MODELS, not problem, problem or "all are listed")

    def reload_now(self) -> None:
        """Reloads the config file at once, without the usual wait for it to stop changing.

        Use it when the program that edited the file has said that the file is completely written.
        """
        path = self.options.config_file
        if path is not None:
            self._seen_stamp = _file_stamp(path)
            self._reload(path, accept_shorter=True)

    def _reload(self, path: Path, accept_shorter: bool) -> None:
        try:
            text = read_config_text(path)
            self._check_not_truncated(text, path)
        except InferQueueError as error:
            self._handled_stamp = self._seen_stamp
            self._report_problem(f"{error} The last good config holds.")
            return
        unchanged_since_poll = _file_stamp(path) == self._seen_stamp
        if unchanged_since_poll and (accept_shorter or len(text) >= len(self._good_text)):
            self._handled_stamp = self._seen_stamp
            self._apply_text(text, path)

    def _check_not_truncated(self, text: str, path: Path) -> None:
        """Rejects what an interrupted save leaves: an empty file, or the old text cut mid-line."""
        if not text.strip() and self.options.config != Config():
            raise InferQueueError(f"{path} is empty. If that is meant, write `version = 1` in it.")
        if not text or not self._good_text.startswith(text):
            return
        missing = self._good_text[len(text) :]
        if missing.strip() and not (text.endswith("\n") or missing.startswith("\n")):
            raise InferQueueError(f"{path} breaks off in a line. If that is meant, end the line.")

    def _apply_text(self, text: str, path: Path) -> None:
        """Parses and applies the config file's new text, or reports why it is invalid."""
        old = self.options
        config = None
        try:
            config = parse_config(text, path)
            new = old.with_config(config) if old.with_config else replace(old, config=config)
            find_policy(new.settings.policy)
            model_specs = self._model_specs(new)
        except Exception as error:  # No edit may bring the server down.
            revoked_any = config is not None and self._revoke_keys_missing_from(config)
            exception = ", but for the keys that it lacks" if revoked_any else ""
            self._report_problem(f"{error} The last good config holds{exception}.")
            return

        self._good_text = text
        with suppress(InferQueueError):  # The header already says that the folder is unwritable.
            self._choices_file.drop_stale_overrides(new)
        # An upstream's key may have changed in its own file.
        if config == old.config and new.upstreams == self._upstreams:
            self._publish_status()
            return
        self._apply_options(new)
        self._set_models(model_specs)
        # The operator may have changed these two in the console, which only an edit of them undoes.
        if new.settings.policy != old.settings.policy:
            self._service.set_controls(policy=new.settings.policy)
        if new.settings.dial != old.settings.dial:
            self._service.set_controls(dial=new.settings.dial)
        changes = _describe_changes(old.config, new.config)
        self._service.publish_mark("config", f"{path.name} was edited: {changes}")

    def _model_specs(self, edited: ServerOptions) -> list[ModelSpec]:
        """Returns the settings of each model to serve under an edited config file.

        A server that started with no model named anywhere goes on serving the built-in default
        model. It raises if the edit leaves any other server without a model. It also raises for
        what takes a restart: a first local model, or a switch between the mock and real ones.
        """
        startup = self._startup_options
        if startup.cluster:
            kept = {name: getattr(startup.engine, name) for name in _CLUSTER_SETTINGS}
            edited = replace(edited, engine=replace(edited.engine, **kept))
        if not edited.has_model_flag:
            if not (startup.has_model_flag or startup.config.models):
                edited = replace(edited, models=(None,))
            elif not edited.config.models:
                raise InferQueueError(f"{edited.config_file} lists no model. List one.")
        upstreams = edited.upstreams
        upstreams.watcher.ask(set(upstreams.addresses) - set(self._upstreams.addresses))
        if why := upstreams.watcher.why_none_has_answered(upstreams.whole):
            raise InferQueueError(why)
        specs = edited.model_specs
        local = next((spec for spec in specs if not spec.upstreams), None)
        if local and not self._has_local_replica:
            raise InferQueueError(
                f"{local.label} would be the first local model, which takes a restart: "
                "`iq-console restart`."
            )
        if local and local.is_mock != (self._service.bus.header.source == "mock"):
            raise InferQueueError(
                "A change between the mock and real models takes a restart: `iq-console restart`."
            )
        return specs

    def _revoke_keys_missing_from(self, rejected: Config) -> bool:
        """Revokes the API keys that were removed in a config edit which was rejected as invalid.

        Without this, a typo elsewhere in the file would keep a removed key working. It returns
        whether any key was revoked.
        """
        good = self.options.config
        listed = {key.sha256 for key in rejected.keys}
        kept = tuple(key for key in good.keys if key.sha256 in listed)
        if kept == good.keys:
            return False
        self._apply_options(replace(self.options, config=msgspec.structs.replace(good, keys=kept)))
        return True

    def _apply_options(self, options: ServerOptions) -> None:
        """Puts a config's keys and limits in force, and cancels the requests of revoked keys."""
        kept = {key.sha256 for key in options.config.keys}
        revoked = [key for key in self.options.config.keys if key.sha256 not in kept]
        self.options = options
        service = self._service
        self._authenticator.update_config(options.config)
        for key in revoked:
            service.cancel_key(key.sha256).add_done_callback(partial(self._report_revoked, key))

        client_keys = options.config.client_keys
        classes = options.config.service_classes()
        settings = msgspec.structs.replace(options.settings, classes=classes)
        service.update_settings(settings, [key.key_limits for key in client_keys])
        service.max_output_tokens = options.max_output_tokens
        if options.config_file is None:
            return
        self._publish_status()
        if client_keys:
            with suppress(InferQueueError):  # An unwritable folder has already been reported.
                self._choices_file.note_config_has_keys(options.config_file)

    def _report_revoked(self, key: ApiKey, cancelled: Future[int]) -> None:
        """Publishes how many of a revoked API key's requests were cancelled.

        `iq-console key` prints that message.
        """
        requests = _counted(cancelled.result(), "request")
        text = f"Ended {requests} of {key.tenant}'s revoked key {key.id}."
        self._service.publish_mark("revoke", text)

    def _publish_status(self) -> None:
        """Publishes the config's health: its number of API keys, or a warning for the operator.

        The warning says that no key is left, or that an edited setting needs a restart.
        """
        at_startup = _server_settings(self._startup_options.config)
        now = _server_settings(self.options.config)
        names = at_startup.keys() | now.keys()
        edited = {name for name in names if at_startup.get(name) != now.get(name)}
        applied = _RELOADABLE_SETTINGS | _MODEL_SETTINGS
        if self._startup_options.cluster:
            applied -= _CLUSTER_SETTINGS
        left = edited - applied - self.options.command_line_flags
        key_count = len(self.options.config.client_keys)
        if not key_count and self._authenticator.requires_key:
            self._report_problem("no key is left, so everyone is rejected. Make one.")
        elif left:
            needs_stop = left & _SETTINGS_KEPT_BY_RESTART
            fix = "stop and start the server" if needs_stop else "run `iq-console restart`"
            self._report_problem(f"reloaded, but for {', '.join(sorted(left))}: {fix} for that.")
        else:
            self._service.bus.set_status("config", True, _counted(key_count, "key"))

    def _report_problem(self, text: str) -> None:
        self._service.bus.set_status("config", False, text)


def _file_stamp(path: Path) -> object:
    """Returns a value that changes whenever the file does, or None if the file is missing."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _server_settings(config: Config) -> dict[str, object]:
    return {name.replace("-", "_"): value for name, value in config.server.items()}


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _describe_changes(old: Config, new: Config) -> str:
    """Summarises a config edit's changes to API keys and models, as in "added ann; revoked bob"."""
    before = {key.sha256: key for key in old.keys}
    after = {key.sha256: key for key in new.keys}
    keys_by_change = {
        "added": [key for sha, key in after.items() if sha not in before],
        "revoked": [key for sha, key in before.items() if sha not in after],
        "changed": [key for sha, key in after.items() if sha in before and before[sha] != key],
    }
    changes = [
        f"{change} {', '.join(key.tenant for key in keys[:8])}"
        for change, keys in keys_by_change.items()
        if keys
    ]
    if old.people != new.people:
        changes.append("a person's budget changed")
    if old.models != new.models:
        changes.append("its models changed")
    return "; ".join(changes) or "its settings changed"
