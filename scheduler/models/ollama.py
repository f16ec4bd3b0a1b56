"""Finds a model in Ollama's store, where a manifest names the blobs that it is made of."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from scheduler.errors import InferQueueError
from scheduler.files import explain, model_cache
from scheduler.textfile import open_text

_INSTEAD = "Give --model the same model's GGUF from Hugging Face, as repo:quant."
UNLOADABLE = f"Ollama writes some models in a layout that only its own engine reads. {_INSTEAD}"
_PREFIX = re.compile(r"^ollama:(//)?")
_NAME = re.compile(r"((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models")
_MAX_BYTES = 1 << 20
_LISTED = 12
_Fraction = Annotated[float, Meta(ge=0, le=1)]
Read = TypeVar("Read")


class _Layer(Struct):
    media_type: str = field(name="mediaType")
    digest: Annotated[str, Meta(pattern=r"^sha256[:-][0-9a-f]{64}\Z")]


class _Manifest(Struct):
    layers: list[_Layer] | None = None


class Parameters(Struct):
    """A Modelfile's, by the names that sampling has here."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=0, le=1 << 30)] | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=10)] | None = None
    repeat_window: Annotated[int, Meta(ge=-1, le=1 << 20)] | None = field(
        default=None, name="repeat_last_n"
    )
    presence_penalty: Annotated[float, Meta(ge=-10, le=10)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-10, le=10)] | None = None
    stop: tuple[str, ...] | None = None


def _text(path: Path | None) -> str:
    return open_text(path, _MAX_BYTES).read() if path else ""


def _json(path: Path | None, kind: type[Read]) -> Read:
    try:
        return msgspec.json.decode(_text(path) or "{}", type=kind)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InferQueueError(f"{path} is damaged: {error}. Run `ollama pull` again.") from None


@dataclass(frozen=True)
class OllamaModel:
    name: str
    blobs: dict[str, Path]  # by their kind

    @property
    def system(self) -> str:
        return _text(self.blobs.get("system"))

    @property
    def parameters(self) -> Parameters:
        return _json(self.blobs.get("params"), Parameters)

    def check_template(self, has_jinja: bool) -> None:
        if not has_jinja and re.search(r"\.(Messages|System)", _text(self.blobs.get("template"))):
            raise InferQueueError(
                f"Ollama's {self.name} has only a Go template, which cannot be used here. "
                f"Give its Jinja template with --chat-template. Or: {_INSTEAD}"
            )

    def link(self) -> Path:
        """A name for its weights. They stay where they are."""
        blob = self.blobs["model"].absolute()
        folder = model_cache() / "ollama" / hashlib.sha256(bytes(blob)).hexdigest()[:16]
        link, draft = folder / f"{self.name.replace('/', '--')}.gguf", secrets.token_hex(8)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / draft).symlink_to(blob)
            return (folder / draft).replace(link)
        except OSError as error:
            raise InferQueueError(
                f"Cannot link to Ollama's {self.name} from {folder}: {explain(error)}. "
                "Set XDG_CACHE_HOME to a folder that can be written."
            ) from None


def is_link(path: Path) -> bool:
    return path.parent.parent == model_cache() / "ollama"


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


def listed() -> str:
    names = sorted(_manifests())
    return f" ({', '.join(names[:_LISTED])}{', ...' * (len(names) > _LISTED)})" if names else ""


def find(model: str) -> OllamaModel | None:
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
        f"{bare!r} is not among Ollama's models{listed()} in {places}. Run `ollama pull`, or set "
        "OLLAMA_MODELS to its store, which this user must be able to read."
    )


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
