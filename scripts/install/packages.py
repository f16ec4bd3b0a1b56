"""Makes the virtual environment, and installs the packages that pyproject.toml lists, by part.

The base is what every command needs, and it takes no compiler. Run as a module, with an
environment and the names of other parts, this installs those parts.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from scripts.install import ROOT, InstallError, conda_forge
from scripts.install.jobs import Job
from scripts.install.toolchains import Environment

BASE = "base"
LLAMA = "llama.cpp"
PREDICTOR = "predictor"
RAY = "ray"
DEV = "dev"
# These dependencies of the package are not in the base.
_PART_OF_DEPENDENCY = {"llama-cpp-python": LLAMA, "torch": PREDICTOR, "transformers": PREDICTOR}
_OLDEST_PYTHON = (3, 11)
# The environment's Python runs these programs. The installer's own may be 3.10, without tomllib.
_READ_PROJECT = """
import json, pathlib, tomllib
print(json.dumps(tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]))
"""
FETCH_DISTILBERT = """
from huggingface_hub import snapshot_download
from scheduler.predictors.distilbert_embeddings import DISTILBERT_REPO
snapshot_download(DISTILBERT_REPO, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
"""
# This writes the bytecode of the modules that the predictor imports, so that it starts quickly.
_IMPORT_DISTILBERT = "from transformers import AutoModel, AutoTokenizer, DistilBertModel"


def succeeds(*command: str, env: Environment | None = None, quiet: bool = False) -> bool:
    done = subprocess.run(command, cwd=ROOT, env=os.environ | (env or {}), capture_output=quiet)
    return done.returncode == 0


def python_of(venv: Path) -> str:
    return str(venv / "bin/python")


def pip_install_command(venv: Path) -> list[str]:
    """Return the start of a `pip install`.

    It writes no bytecode, which would take longer than all else, mostly for modules that are never
    imported. Nor does it warn of the parts that are left out.
    """
    options = ["--no-compile", "--no-warn-conflicts", "--constraint", str(ROOT / "constraints.txt")]
    return [python_of(venv), "-m", "pip", "install", *options]


def pip_install(venv: Path, *arguments: str, env: Environment | None = None) -> None:
    if not succeeds(*pip_install_command(venv), *arguments, env=env):
        raise InstallError("pip could not install a package. Its reason is above.")


def pinned_version(package: str) -> str:
    """Return a package's version in constraints.txt."""
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    return next(line for line in lines if line.startswith(f"{package}==")).partition("==")[2]


def has_package(venv: Path, package: str) -> bool:
    return any(venv.glob(f"lib/*/site-packages/{package}-*.dist-info"))


def recent_python() -> str:
    """Return a Python that is new enough: this one, one on PATH, or else conda-forge's.

    Ubuntu 22.04, for one, has only Python 3.10.
    """
    if sys.version_info >= _OLDEST_PYTHON:
        return sys.executable
    for name in ("python3.12", "python3.13", "python3.11"):
        path = shutil.which(name)
        if path:
            return path
    return str(conda_forge.fetch("python", ["python=3.12"]) / "bin/python")


def make_venv(venv: Path) -> None:
    if not (venv / "bin/pip").exists() and not succeeds(recent_python(), "-m", "venv", str(venv)):
        raise InstallError(
            "Python cannot make a virtual environment. On Debian or Ubuntu, install python3-venv."
        )
    python = python_of(venv)
    if not (Path(python).exists() and succeeds(python, "-c", "import pip", quiet=True)):
        raise InstallError(
            "The Python that made .venv is gone or has been replaced. Stop any server, remove "
            ".venv, and run this again."
        )


def requirements(venv: Path, part: str) -> list[str]:
    """Return a part's requirements. They are an extra of pyproject.toml, or some dependencies."""
    project = json.loads(subprocess.check_output([python_of(venv), "-c", _READ_PROJECT], cwd=ROOT))
    extra = project["optional-dependencies"].get(part)
    if extra:  # Asking for the package itself would bring all of its dependencies.
        return [line for line in extra if _package_name(line) != project["name"]]
    return [
        line
        for line in project["dependencies"]
        if _PART_OF_DEPENDENCY.get(_package_name(line), BASE) == part
    ]


def _package_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def install_base(venv: Path) -> None:
    pip_install(venv, *requirements(venv, BASE))
    install_clone(venv)


def install_clone(venv: Path, compiler: Environment | None = None) -> None:
    """Install InferQueue itself, with its C extension only if there is a compiler."""
    pip_install(venv, "--quiet", "--no-deps", "--editable", ".", env=compiler)


def install_part(venv: Path, part: str) -> None:
    """Install any part but llama.cpp."""
    if part == PREDICTOR:
        _install_predictor(venv)
        return
    pip_install(venv, *requirements(venv, part))
    if part == DEV:
        # A systemd unit may be unable to write bytecode. Some packages hold invalid examples.
        succeeds(python_of(venv), "-m", "compileall", "-qq", "-j0", str(venv / "lib"))


def _install_predictor(venv: Path) -> None:
    python = python_of(venv)
    weights = Job("Fetching DistilBERT", [python, "-c", FETCH_DISTILBERT], venv / "distilbert.log")
    with closing(weights):
        _install_torch(venv)
        pip_install(venv, *requirements(venv, PREDICTOR))
        succeeds(python, "-c", _IMPORT_DISTILBERT, quiet=True)
        if not weights.follow():
            print("DistilBERT could not be fetched now. Its first use will try again.", flush=True)


def _install_torch(venv: Path) -> None:
    """Install torch's CPU-only build if it can be found.

    The predictor runs on the CPU, and torch's default build brings 3 GB of CUDA libraries.
    """
    torch = f"torch=={pinned_version('torch')}"
    if sys.platform != "linux" or has_package(venv, "torch"):
        pip_install(venv, torch)
    elif not succeeds(*pip_install_command(venv), f"{torch}+cpu", quiet=True):
        pip_install(venv, "uv")  # uv knows which index has the CPU-only build.
        uv = [str(venv / "bin/uv"), "pip", "install", "--python", python_of(venv)]
        if not succeeds(*uv, "--torch-backend", "cpu", torch):
            print("No CPU-only torch could be reached, so the default build is used.", flush=True)
            pip_install(venv, torch)


if __name__ == "__main__":
    try:
        for name in sys.argv[2:]:
            install_part(Path(sys.argv[1]), name)
    except InstallError as error:
        sys.exit(f"Error: {error}")
