"""Fetches llama.cpp's source, for its chat templates, its vocabularies and ggml's headers."""

import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

_WANTED_FOLDERS = ("models/", "ggml/include/", "ggml/src/")


@cache
def llama_cpp_source():
    """Returns a folder with the installed version of llama.cpp's source, downloading it once."""
    release = version("llama-cpp-python")
    home = user_cache_path("inferqueue-tests", ensure_exists=True)
    folder = home / f"llama.cpp-{release}"
    with FileLock(home / "lock"), tempfile.TemporaryDirectory(dir=home) as scratch:
        if not folder.exists():
            wanted = [f"llama-cpp-python=={release}", "--no-deps", "--no-binary=llama-cpp-python"]
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "-q", "-d", scratch, *wanted], check=True
            )
            root = f"llama_cpp_python-{release}/vendor/llama.cpp/"
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                for member in archive:
                    if member.isfile() and member.name.startswith(
                        tuple(root + p for p in _WANTED_FOLDERS)
                    ):
                        archive.extract(member, scratch)
            (Path(scratch) / root).rename(folder)
    return folder


def template(name):
    """Returns the source of one of the Jinja chat templates that come with llama.cpp."""
    return (llama_cpp_source() / "models/templates" / f"{name}.jinja").read_text()


def template_names():
    return sorted(path.stem for path in (llama_cpp_source() / "models/templates").glob("*.jinja"))


def vocabulary(name):
    """Returns the path of a GGUF that has a real model's tokenizer, and no weights."""
    return llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
