"""Works out which models the upstreams serve, from `--upstream`, the config and their lists."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from iq_console.config.config_file import Config, relative_to_config
from iq_console.config.error_messages import model_header
from iq_console.server.upstream_watcher import UpstreamWatcher
from scheduler.backends.interface import EngineOptions
from scheduler.core.settings import MAX_MODELS
from scheduler.errors import InferQueueError
from scheduler.models.sources.pull import check_name
from scheduler.serving.registry.catalog import ModelSpec, find_upstream_model, normalize_model_name
from scheduler.text_file_reader import open_text
from scheduler.upstream.address import UpstreamAddress, parse_upstream_url
from scheduler.upstream.server_info import UpstreamModel, has_cache_salt

KEY_VARIABLE = "INFERQUEUE_UPSTREAM_KEY"
_MAX_KEY_FILE_BYTES = 1 << 16
_MAX_NAMES_IN_MESSAGE = 12


@dataclass(frozen=True)
class Upstreams:
    """The upstreams that the operator has named, and the watcher that knows their models."""

    whole: tuple[UpstreamAddress, ...] = ()  # These are `--upstream`'s, with all their models.
    by_entry: dict[str, tuple[UpstreamAddress, ...]] = field(default_factory=dict)
    watcher: UpstreamWatcher = field(default_factory=UpstreamWatcher)

    @property
    def addresses(self) -> list[UpstreamAddress]:
        return list(dict.fromkeys(sum(self.by_entry.values(), self.whole)))

    def is_upstream_name(self, source: str, store: str | None) -> bool:
        """Whether a model's source means a model of `--upstream`, rather than a local one.

        A name that can mean no local model does so even if no upstream lists it yet.
        """
        if not self.whole or source in ("", "mock") or os.path.isfile(source):  # noqa: PTH113
            return False
        is_listed = any(self.watcher.has_ever_listed(one, source) for one in self.whole)
        return is_listed or not (store or _may_be_local(source))

    def place(self, spec: ModelSpec, addresses: Sequence[UpstreamAddress]) -> ModelSpec:
        """Gives a model those of the `addresses` that may have it, or marks it as missing."""
        infos = self.watcher.infos
        told = {address: self._find(spec, address) for address in addresses}
        usable = [one for one in addresses if told[one] or one.url not in infos]
        # A server of an unknown kind, such as a proxy, may not list all its models.
        usable = usable or [one for one in addresses if infos[one.url].kind == "other"]
        return replace(
            spec,
            upstreams=tuple(usable or addresses),
            upstream_model=next(filter(None, told.values()), None),
            is_missing=bool(addresses and not usable),
        )

    def _find(self, spec: ModelSpec, address: UpstreamAddress) -> UpstreamModel | None:
        info = self.watcher.infos.get(address.url)
        source = spec.engine.model
        if not source and self.watcher.has_ever_listed(address, spec.label):
            source = spec.label  # If it has been removed, the only other model must not stand in.
        return find_upstream_model(info, spec.label, source) if info else None

    def add_listed_models(
        self, named: Sequence[ModelSpec], engine: EngineOptions
    ) -> list[ModelSpec]:
        """Returns the `named` models, and then the others of `--upstream`, chat models first."""
        taken = {
            normalize_model_name(name) for spec in named for name in (spec.label, *spec.aliases)
        }
        # A model that the operator has renamed is not listed again, with its slots counted twice.
        claimed = {(one, self._find(spec, one)) for spec in named for one in spec.upstreams}
        listers: dict[str, dict[UpstreamAddress, UpstreamModel]] = {}
        infos = {one: info for one in self.whole if (info := self.watcher.infos.get(one.url))}
        for address, info in infos.items():
            for model in info.models:
                name = normalize_model_name(model.name)
                if name not in taken and (address, model) not in claimed:
                    listers.setdefault(name, {}).setdefault(address, model)
        firsts = [next(iter(found.values())) for found in listers.values()]
        others = []
        for model in sorted(firsts, key=lambda model: model.kind != "generates"):
            found = listers[normalize_model_name(model.name)]
            options = replace(engine, name=model.name, model=model.name)
            others.append(ModelSpec(options, upstreams=tuple(found), upstream_model=model))
        specs = [*named, *others][:MAX_MODELS]
        # An unknown name may be a model's that Ollama has removed, or that is not yet listed.
        if len(infos) < len(self.whole) or any(info.kind == "Ollama" for info in infos.values()):
            return [replace(spec, needs_exact_name=True) for spec in specs]
        return specs

    def describe(self, address: UpstreamAddress, shares_cache: bool) -> str:
        """Says which server an upstream is, and whether it keeps tenants' caches apart."""
        info = self.watcher.infos.get(address.url)
        if info is None:
            return str(self.watcher.errors[address.url])
        kind = "an OpenAI-compatible server" if info.kind == "other" else info.kind
        server = f"{kind} {info.version}".strip()
        if shares_cache:
            cache = "Tenants share its prefix cache, by `share_cache`."
        elif has_cache_salt(info.kind):
            cache = "A cache salt keeps tenants' cached prefixes apart."
        else:
            cache = "It has no way to keep tenants' cached prefixes apart, so they share them."
        return f"The upstream {address.url} is {server}. {cache}"

    def problems(self, specs: Sequence[ModelSpec]) -> list[str]:
        """Says which models the upstreams lack, and which are served twice or not at all."""
        problems = []
        for address in self.addresses:
            info = self.watcher.infos.get(address.url)
            if info is None:
                if address in self.whole:
                    problems.append(self.watcher.why_none_has_answered([address]))
                continue
            if not info.models:
                problems.append(f"{address.url} has no models. Give it one, as `ollama pull` does.")
                continue
            served_as: dict[UpstreamModel, str] = {}
            for spec in specs:
                if address not in self.by_entry.get(spec.label, spec.upstreams):
                    continue
                model = self._find(spec, address)
                if model is None:
                    names = ", ".join(one.name for one in info.models[:_MAX_NAMES_IN_MESSAGE])
                    problems.append(
                        f"{address.url} has no model {spec.engine.model or spec.label}. Give "
                        f"--model, or `source` under {model_header(spec.label)}, one of: {names}."
                    )
                elif served_as.setdefault(model, spec.label) != spec.label:
                    problems.append(
                        f"{served_as[model]} and {spec.label} are one model of {address.url}, and "
                        "each can fill its slots. Keep one, with the other name in its `aliases`."
                    )
        if self.whole and len(specs) >= MAX_MODELS:
            problems.append(
                f"At most {MAX_MODELS} models are served. To choose among the upstream's, give "
                "each a [models.NAME] heading in the config."
            )
        return problems


def _may_be_local(source: str) -> bool:
    """Whether a source names a local model, or looks like a mistyped name of one."""
    try:
        check_name(source)
    except InferQueueError:
        return source.startswith(("ollama:", "/", ".", "~")) or source.lower().endswith(".gguf")
    return True


def find_upstreams(
    urls: Sequence[str],
    key_file: Path | None,
    config: Config,
    config_file: Path | None,
    watcher: UpstreamWatcher,
) -> Upstreams:
    """Returns the upstreams of the `--upstream` flags and of the config, each with its API key.

    A key under [models.NAME] is for that entry's URLs. Any other URL gets the first of
    `--upstream-key-file`, the environment's key and the key under [server].
    """
    whole = [parse_upstream_url(url, "--upstream") for url in urls]
    by_entry = {}
    keys: dict[str, str] = {}
    for name, entry in config.models.items():
        where = f"under {model_header(name)} in {config_file}"
        listed = (entry.upstream,) if isinstance(entry.upstream, str) else entry.upstream or ()
        by_entry[name] = [parse_upstream_url(url, f"`upstream` {where}") for url in listed]
        if entry.upstream_key_file:
            key = _read_key(relative_to_config(config_file or Path(), entry.upstream_key_file))
        elif entry.upstream_key is not None:
            key = _checked_key(entry.upstream_key, f"`upstream_key` {where}")
        else:
            continue
        if not listed:
            raise InferQueueError(f"There is an upstream's key {where}. Give its `upstream` too.")
        for url in by_entry[name]:
            if keys.setdefault(url, key) != key:
                raise InferQueueError(f"{config_file} gives {url} two keys. Keep one of the two.")
    all_urls = set(sum(by_entry.values(), whole))
    default_key = _default_key(key_file, config) if all_urls - keys.keys() else ""
    addresses = {url: UpstreamAddress(url, keys.get(url, default_key)) for url in all_urls}
    if len({address.name for address in addresses.values()}) < len(addresses):
        raise InferQueueError("An upstream is given with both http:// and https://. Keep one.")

    def addresses_of(urls: Sequence[str]) -> tuple[UpstreamAddress, ...]:
        return tuple(addresses[url] for url in dict.fromkeys(urls))

    entries = {name: addresses_of(urls) for name, urls in by_entry.items() if urls}
    return Upstreams(addresses_of(whole), entries, watcher)


def _default_key(key_file: Path | None, config: Config) -> str:
    if key_file:
        return _read_key(key_file)
    if os.environ.get(KEY_VARIABLE):
        return _checked_key(os.environ[KEY_VARIABLE], KEY_VARIABLE)
    written = config.server.get("upstream_key", config.server.get("upstream-key", ""))
    return _checked_key(written, "`upstream_key` under [server]")


def _read_key(path: Path) -> str:
    text = open_text(path, _MAX_KEY_FILE_BYTES).read()
    if not text.strip():
        raise InferQueueError(f"{path} is empty. Write the upstream's API key in it.")
    return _checked_key(text, str(path))


def _checked_key(key: object, where: str) -> str:
    """Returns a key that can be sent in an HTTP header. The error does not quote it."""
    if not (isinstance(key, str) and re.fullmatch(r"[ -~]{0,8192}", key.strip())):
        raise InferQueueError(f"{where} must hold the upstream's API key, as one line of ASCII.")
    return key.strip()
