"""Turns what `--model` names into the path of a GGUF file."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from filelock import FileLock

from scheduler.errors import InferQueueError
from scheduler.file_utils import atomic_write, describe_os_error, model_cache_dir
from scheduler.models.sources import ollama_store

STARTER_MODELS = tuple(
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)
EMBEDDER, RERANKER = _BERTS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
GPU_DEFAULT = "bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M"
_GPU_DEFAULT_BYTES = 7_500_000_000  # 4.9 GB of weights, the default pool and buffers
_REPO_QUANT = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w.-]*)")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
# Files that go with a model and are none: projectors, drafters and importance matrices.
_COMPANION = re.compile(r"mmproj|(?:^|[-._])(?:mtp|dflash|eagle3|dspark)-|^imatrix")


def default_model(free_gpu_bytes: int) -> str:
    return GPU_DEFAULT if free_gpu_bytes >= _GPU_DEFAULT_BYTES else STARTER_MODELS[1]


def check_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise InferQueueError(
            f"Cannot read the model {path}: {describe_os_error(error)}."
        ) from None
    if magic != b"GGUF":
        raise InferQueueError(
            f"{path} is not a GGUF model: it is corrupt or of another format. "
            "Download it again, or give --model a .gguf file."
        )


def _starter(model: str) -> str | None:
    return next(
        (name for name in (*STARTER_MODELS, *_BERTS) if name.lower() == model.lower()), None
    )


def check_name(model: str | None) -> None:
    """What can be told without the network or llama.cpp."""
    if model is None or model == "mock":
        return
    if (path := Path(model).expanduser()).is_file():
        check_gguf(path)
    elif not (_starter(model) or ollama_store.find_model(model) or _REPO_QUANT.fullmatch(model)):
        raise InferQueueError(
            f"No model file at {model!r}. Give the path of a .gguf file, a Hugging Face "
            f"repo:quant such as {GPU_DEFAULT}, a starter ({', '.join((*STARTER_MODELS, *_BERTS))}), "
            f"or ollama:NAME for one that Ollama has pulled{ollama_store.installed_names_hint()}."
        )


def _place(model: str) -> tuple[str, str, Path]:
    """The repository, the quantization, and the folder in the cache."""
    starter = _starter(model)
    repo, quant = (starter, "F16" if starter in _BERTS else "Q8_0") if starter else model.split(":")
    return repo, quant, model_cache_dir() / repo.replace("/", "--")


def cached_path(model: str) -> Path | None:
    if model == "mock":
        raise InferQueueError("The mock model has no file. Name a real one.")
    check_name(model)
    if (path := Path(model).expanduser()).is_file():
        return path.absolute()
    if stored := ollama_store.find_model(model):
        return stored.link_weights()
    _, quant, folder = _place(model)
    names = _shards((path.name for path in folder.glob("*.gguf")), quant)
    # Unsloth's dynamic file ends as the plain one does, and stands for it only where there is none.
    dynamic = names and f"-ud-{quant}".lower() in names[0].lower()
    if not names or (dynamic and not _fetched_mark(folder, quant).exists()):
        return None
    return folder / names[0]


def _fetched_mark(folder: Path, quant: str) -> Path:
    return folder / f".fetched-{quant.lower()}"


def pull(model: str) -> Path:
    """Nothing is fetched that is already in the cache. Progress goes to standard error."""
    if path := cached_path(model):
        return path
    repo, quant, folder = _place(model)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            return _convert(repo, quant, folder) if _starter(model) else _fetch(repo, quant, folder)
    except InferQueueError:
        raise
    except Exception as error:  # the hub's client raises many kinds
        if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
            cause = describe_os_error(error)
            fix = f"Make room in {folder}, or set XDG_CACHE_HOME."
        else:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            fix = "Check the name, the network and HF_TOKEN, then run again: a download resumes."
        raise InferQueueError(f"Cannot fetch {model}: {cause.rstrip('.')}. {fix}") from None


def _convert(repo: str, quant: str, folder: Path) -> Path:
    name = repo.split("/")[1]
    target = folder / f"{name}-{quant}.gguf"
    if not target.exists():
        from huggingface_hub import hf_hub_download

        from scheduler.models.sources import bert_to_gguf, smollm_to_gguf

        converter = bert_to_gguf if repo in _BERTS else smollm_to_gguf
        paths = [hf_hub_download(repo, file) for file in converter.SOURCE_FILES]
        with atomic_write(target) as draft:
            converter.convert(Path(paths[0]).parent, name, draft)
    return target


def _shards(names: Iterable[str], quant: str) -> list[str]:
    """The files of one quantization, or none unless they are all there.

    Of several that end so, such as `m-Q4_K_M` and `m-UD-Q4_K_M`, the shortest name is the one.
    """
    ending = re.compile(rf"(?:^|[-._]){re.escape(quant)}\.gguf$", re.IGNORECASE)
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        whole = PurePosixPath(_SHARD.sub("", name)).name
        if ending.search(whole) and not _COMPANION.search(whole):
            models.setdefault(_SHARD.sub("-", name), []).append(name)
    files = min(models.values(), key=lambda files: _plainness(files[0]), default=[])
    split = _SHARD.search(files[0]) if files else None
    return [] if split and int(split[1]) != len(files) else files


def _plainness(name: str) -> tuple[int, int]:
    return len(PurePosixPath(_SHARD.sub("", name)).name), len(name)


def _fetch(repo: str, quant: str, folder: Path) -> Path:
    from huggingface_hub import list_repo_files

    from scheduler.models.sources.resumable_download import download

    files = [name for name in list_repo_files(repo) if name.endswith(".gguf")]
    if not (names := _shards(files, quant)):
        has = ", ".join(files) or "no GGUF files"
        raise InferQueueError(f"{repo} has no {quant} file. It has: {has}.")
    for name in names:
        if not (target := folder / Path(name).name).exists():
            download(repo, name, target)
    _fetched_mark(folder, quant).touch()
    return folder / Path(names[0]).name
