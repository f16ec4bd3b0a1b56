"""Finds a model in Ollama's store, where a manifest names the blobs that it is made of."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import asdict

from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error, model_cache_dir
from scheduler.models.sampling_defaults import SamplingDefaults
from scheduler.models.sources.go_template_to_jinja import UnsupportedTemplateError, to_jinja
from scheduler.text_file_reader import open_text

_INSTEAD = "Give --model the same model's GGUF from Hugging Face, as repo:quant."
UNLOADABLE_HINT = (
    f"Ollama writes some models in a layout that only its own engine reads. {_INSTEAD}"
)
_PREFIX = re.compile(r"^ollama:(//)?")
_NAME = re.compile(r"((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models")
_MAX_BYTES = 1 << 20
_LISTED = 12
_NO_TEMPLATE = re.compile(r"\s*\{\{-? *\.Prompt *-?\}\}\s*")  # Ollama writes this for none.
_SET_ELSEWHERE = {
    "num_ctx": "a request may use the whole KV pool, which --kv-tokens sets",
    "num_gpu": "--gpu-layers sets that",
    "num_thread": "--threads sets that",
    "num_keep": "a prompt that is too long is refused, and not shifted",
}


class _Layer(Struct):
    media_type: str = field(name="mediaType")
    digest: Annotated[str, Meta(pattern=r"^sha256[:-][0-9a-f]{64}\Z")]


class _Manifest(Struct):
    layers: list[_Layer] | None = None


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str = ""


@dataclass(frozen=True)
class Modelfile:
    system: str = ""
    messages: tuple[dict[str, str], ...] = ()
    parameters: SamplingDefaults = SamplingDefaults()  # noqa: RUF009  (it is frozen)
    template: str | None = None  # Its Go template, translated to Jinja.
    notices: tuple[str, ...] = ()  # What it asks for that is not done.


def _text(path: Path | None) -> str:
    return open_text(path, _MAX_BYTES).read() if path else ""


def _json(path: Path | None, kind: Any, missing: str = "{}") -> Any:
    try:
        return msgspec.json.decode(_text(path) or missing, type=kind)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InferQueueError(f"{path} is damaged: {error}. Run `ollama pull` again.") from None


def _parameters(written: dict[str, Any]) -> tuple[SamplingDefaults, list[str]]:
    """Those that can be obeyed, and a notice for each of the others."""
    usable: dict[str, Any] = {}
    notices = []
    for name, value in written.items():
        try:
            obeyed = msgspec.convert({name: value}, SamplingDefaults).as_dict()
            why = _SET_ELSEWHERE.get(name, "it has no meaning here")
        except msgspec.ValidationError:
            obeyed = {}
            why = "it is out of range"
        usable |= obeyed
        if not obeyed:
            notices.append(f"The Modelfile's `{name[:40]} {str(value)[:40]}` is not used: {why}.")
    return SamplingDefaults(**usable), notices


@dataclass(frozen=True)
class OllamaModel:
    name: str
    blobs: dict[str, Path]  # by their kind

    @property
    def _go_template(self) -> str:
        source = _text(self.blobs.get("template"))
        return "" if _NO_TEMPLATE.fullmatch(source) else source

    def modelfile(self, with_template: bool = True) -> Modelfile:
        """Leave its template out where the operator has given another."""
        parameters, notices = _parameters(_json(self.blobs.get("params"), dict[str, Any]))
        listed = _json(self.blobs.get("messages"), list[_Message] | None, "[]") or ()
        source = self._go_template if with_template else ""
        template = None
        if source:
            try:
                template = to_jinja(source)
            except UnsupportedTemplateError as error:
                notices.append(
                    f"The Modelfile's TEMPLATE has {error}, so the GGUF's own template is used. "
                    "Give --chat-template a Jinja file if you have changed it."
                )
        return Modelfile(
            _text(self.blobs.get("system")),
            tuple(map(asdict, listed)),
            parameters,
            template,
            tuple(notices),
        )

    def check_template(self, has_jinja: bool) -> None:
        """Refuse a model that has no template but a Go one that could not be translated."""
        if not has_jinja and self._go_template:
            raise InferQueueError(
                f"Ollama's {self.name} has only a Go template, which cannot be used here. "
                f"Give its Jinja template with --chat-template. Or: {_INSTEAD}"
            )

    def link_weights(self) -> Path:
        """A name for its weights. They stay where they are."""
        blob = self.blobs["model"].absolute()
        folder = model_cache_dir() / "ollama" / hashlib.sha256(bytes(blob)).hexdigest()[:16]
        link = folder / f"{self.name.replace('/', '--')}.gguf"
        draft = secrets.token_hex(8)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / draft).symlink_to(blob)
            return (folder / draft).replace(link)
        except OSError as error:
            raise InferQueueError(
                f"Cannot link to Ollama's {self.name} from {folder}: {describe_os_error(error)}. "
                "Set XDG_CACHE_HOME to a folder that can be written."
            ) from None


def is_weights_link(path: Path) -> bool:
    return path.parent.parent == model_cache_dir() / "ollama"


def _stores() -> list[Path]:
    own = os.environ.get("OLLAMA_MODELS")
    return [Path(store).expanduser() for store in ([own] if own else ["~/.ollama/models"])] + [
        Path(store) for store in (() if own else _SERVICE_STORES)
    ]


def _manifests() -> dict[str, Path]:
    """By name, as `ollama list` has it."""
    found: dict[str, Path] = {}
    for store in _stores():
        for folder, _, tags in os.walk(store / "manifests"):
            if len(parts := Path(folder).relative_to(store).parts[1:]) == 3:
                host, owner, model = parts
                own = [owner] * (owner != "library") if "ollama" in host else [host, owner]
                for tag in tags:
                    found.setdefault(f"{'/'.join([*own, model])}:{tag}", Path(folder, tag))
    return found


def installed_names_hint() -> str:
    names = sorted(_manifests())
    return f" ({', '.join(names[:_LISTED])}{', ...' * (len(names) > _LISTED)})" if names else ""


def find_model(model: str) -> OllamaModel | None:
    """A name that begins with `ollama:` must be there. Any other may be."""
    wanted = _NAME.fullmatch(bare := _PREFIX.sub("", model))
    tagged = f"{wanted[1].removeprefix('library/')}:{wanted[2] or 'latest'}" if wanted else ""
    for name, path in _manifests().items() if wanted else ():
        if name.lower() == tagged.lower():
            return _read(name, path)
    if bare == model:
        return None
    places = ", ".join(map(str, _stores()))
    raise InferQueueError(
        f"{bare!r} is not among Ollama's models{installed_names_hint()} in {places}. Run `ollama pull`, or set "
        "OLLAMA_MODELS to its store, which this user must be able to read."
    )


def listed_name(model: str) -> str:
    """The name that Ollama lists a model by, or an empty string if it is not one of Ollama's."""
    with suppress(InferQueueError):  # Opening the model reports it.
        if model != "mock" and not os.path.isfile(model) and (stored := find_model(model)):  # noqa: PTH113
            return stored.name
    return ""


def _read(name: str, manifest: Path) -> OllamaModel:
    blobs = {
        layer.media_type.rpartition(".")[2]: (
            manifest.parents[4] / "blobs" / layer.digest.replace(":", "-")
        )
        for layer in _json(manifest, _Manifest).layers or ()
    }
    if "model" not in blobs:
        raise InferQueueError(
            f"Ollama's {name} has no GGUF: it runs in Ollama's cloud, or on another engine. "
            + _INSTEAD
        )
    if "adapter" in blobs:
        raise InferQueueError(
            f"Ollama's {name} has a LoRA adapter, which would not be applied. Merge it into a GGUF."
        )
    if not os.access(blobs["model"], os.R_OK):
        raise InferQueueError(
            f"Cannot read the weights of Ollama's {name}, {blobs['model']}. "
            "Run `ollama pull` again, or add this user to the group `ollama`."
        )
    return OllamaModel(name, blobs)
