"""The steps of `make install`. Its one argument is the back end, or `auto`."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.install import ROOT, InstallError, conda_forge, gpu_detection, toolchains
from scripts.install.toolchains import Environment

VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin/python")
PIP_INSTALL = [PYTHON, "-m", "pip", "install", "--constraint", str(ROOT / "constraints.txt")]
_OLDEST_PYTHON = (3, 11)
_LIBRARIES = {"cuda": "cuda", "rocm": "hip", "vulkan": "vulkan", "metal": "metal"}
_NO_DEVICE = {
    "cuda": "Check that `nvidia-smi` works, and that CUDA_VISIBLE_DEVICES does not hide the card.",
    "rocm": "Check that `rocminfo` lists the card, and that you are in the group `render`.",
    "vulkan": "Install the card's driver (mesa-vulkan-drivers), and join the group `render`.",
}
_LIST_DEVICES = """
import sys
try:
    from scheduler.backends.llama import devices
except (OSError, RuntimeError) as error:
    sys.exit(str(error))
print(devices.describe(devices.gpus()))
"""
_FETCH_ENCODER = """
from huggingface_hub import snapshot_download
from scheduler.predictors.distilbert import NAME
snapshot_download(NAME, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
"""


def say(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def succeeds(*command: str, env: Environment | None = None, quiet: bool = False) -> bool:
    done = subprocess.run(command, cwd=ROOT, env=os.environ | (env or {}), capture_output=quiet)
    return done.returncode == 0


def pip_install(*arguments: str, env: Environment | None = None) -> None:
    if not succeeds(*PIP_INSTALL, *arguments, env=env):
        raise InstallError(f"pip could not install {arguments[-1]}. Its reason is above.")


def pinned(package: str) -> str:
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    return next(line for line in lines if line.startswith(f"{package}==")).partition("==")[2]


def recent_python() -> str:
    """This one, or a newer one on PATH, or else conda-forge's, as on Ubuntu 22.04."""
    if sys.version_info >= _OLDEST_PYTHON:
        return sys.executable
    found = (shutil.which(f"python3.{minor}") for minor in (12, 13, 11))
    return next(filter(None, found), None) or str(
        conda_forge.fetch("python", ["python=3.12"]) / "bin/python"
    )


def make_venv() -> None:
    if not (VENV / "bin/pip").exists() and not succeeds(recent_python(), "-m", "venv", str(VENV)):
        raise InstallError(
            "Python cannot make a virtual environment. On Debian or Ubuntu, install python3-venv."
        )


def install_torch() -> None:
    """The predictor runs on the CPU, and torch's default build brings 3 GB of CUDA libraries."""
    torch = f"torch=={pinned('torch')}"
    if sys.platform != "linux" or succeeds(PYTHON, "-m", "pip", "show", "torch", quiet=True):
        pip_install(torch)
    elif not succeeds(*PIP_INSTALL, f"{torch}+cpu", quiet=True):
        pip_install("uv")  # It knows where the CPU's build is.
        uv = [str(VENV / "bin/uv"), "pip", "install", "--python", PYTHON]
        if not succeeds(*uv, "--torch-backend", "cpu", torch):
            print("No CPU-only torch could be reached, so the larger default build is used.")
            pip_install(torch)


def built_backend() -> str | None:
    """The back end that the pinned llama.cpp is installed with, if it is installed."""
    release = f"lib/*/site-packages/llama_cpp_python-{pinned('llama_cpp_python')}.dist-info"
    for record in VENV.glob(release):
        for backend, library in _LIBRARIES.items():
            if any(record.parent.glob(f"llama_cpp/lib/libggml-{library}.*")):
                return backend
        return "cpu"
    return None


def build_llama_cpp(backend: str, compiler: Environment) -> None:
    built = built_backend()
    if built == backend:
        print("It is already built. To build it again, as with another compiler, remove .venv.")
        return
    arguments, variables = toolchains.for_backend(backend)
    arguments.append(f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={toolchains.HERE / 'no-common.cmake'}")
    env = {"CMAKE_BUILD_PARALLEL_LEVEL": str(toolchains.jobs())} | os.environ | compiler | variables
    env["CMAKE_ARGS"] = f"{shlex.join(arguments)} {os.environ.get('CMAKE_ARGS', '')}"
    command = [*PIP_INSTALL, "--verbose", "--no-deps", "llama-cpp-python"]
    if built or backend != "cpu":  # pip's cache does not tell the back ends' builds apart.
        command += ["--force-reinstall", "--no-cache-dir"]
    log = VENV / "llama-cpp-build.log"
    if not _logged(command, env, log):
        print("", *log.read_text().splitlines()[-30:], sep="\n", file=sys.stderr)
        raise InstallError(f"llama.cpp did not build for {backend}. The whole log is {log}.")


def _logged(command: list[str], env: Environment, log: Path) -> bool:
    """Runs a build with its output in the log, and only its progress on the terminal."""
    build = subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    with build, log.open("w", buffering=1) as file:
        for line in build.stdout or ():
            file.write(line)
            if progress := re.match(r"\s*(\[\d+/\d+\])", line):
                print(f"\r    compiled {progress[1]}", end="", flush=True)
    return build.returncode == 0


def check_device(backend: str) -> None:
    listed = subprocess.run([PYTHON, "-c", _LIST_DEVICES], cwd=ROOT, capture_output=True, text=True)
    device = listed.stdout.strip()
    if listed.returncode == 0 and (backend == "cpu" or device != "CPU"):
        print(f"llama.cpp will run on: {device}")
        return
    problem = "does not load" if listed.returncode else "sees no GPU"
    print(listed.stderr.strip(), file=sys.stderr)
    raise InstallError(
        f"llama.cpp was built for {backend}, but {problem}. {_NO_DEVICE.get(backend, '')} "
        "To use another back end, add BACKEND=vulkan or BACKEND=cpu to this command."
    )


def install(named: str) -> None:
    backend, reason = gpu_detection.choose_backend(named)
    say(f"1/6 Making .venv. The back end is {backend}, since {reason}.")
    make_venv()
    compiler = toolchains.host_compiler()
    say("2/6 Installing torch")
    install_torch()
    say(f"3/6 Compiling llama.cpp for {backend}. The first time, this takes many minutes.")
    build_llama_cpp(backend, compiler)
    say("4/6 Installing InferQueue")
    pip_install("--editable", ".[dev]", env=compiler)
    say("5/6 Fetching DistilBERT")
    if not succeeds(PYTHON, "-c", _FETCH_ENCODER):
        print("It could not be fetched now. The first start will try again.")
    say("6/6 Checking that llama.cpp sees the device")
    check_device(backend)


if __name__ == "__main__":
    try:
        install(sys.argv[1])
    except InstallError as error:
        sys.exit(f"Error: {error}")
