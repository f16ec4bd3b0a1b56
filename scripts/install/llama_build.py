"""Has pip compile llama.cpp for a back end, with an estimate of the time left, and checks it."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

from scripts.install import ROOT, InstallError, gpu_detection, packages, toolchains
from scripts.install.jobs import Job, announce
from scripts.install.packages import pinned_version, python_of
from scripts.install.toolchains import Environment

# A build of llama.cpp for each back end has a library named libggml-NAME.
_GGML_LIBRARY_NAMES = {"cuda": "cuda", "rocm": "hip", "vulkan": "vulkan", "metal": "metal"}
_NO_DEVICE_ADVICE = {
    "cuda": "Check that `nvidia-smi` works, and that CUDA_VISIBLE_DEVICES does not hide the card.",
    "rocm": "Check that `rocminfo` lists the card, and that you are in the group `render`.",
    "vulkan": "Install the card's driver (mesa-vulkan-drivers), and join the group `render`.",
}
# This needs the installed packages, so the environment's Python runs it.
LIST_DEVICES = """
import sys
try:
    from scheduler.backends.llama import devices
except (OSError, RuntimeError) as error:
    sys.exit(str(error))
print(devices.describe_devices(devices.gpus()))
"""
# A group of quick-build.cmake takes about as long to compile as this many other steps.
_STEPS_PER_GROUP = 4
# The time left is not estimated from less than this share of the build.
_MIN_SHARE_FOR_ESTIMATE = 0.05


def install(venv: Path, requested_backend: str) -> None:
    """Build llama.cpp unless it is already built for the back end, and check that it works."""
    backend, reason = gpu_detection.choose_backend(requested_backend)
    announce(f"llama.cpp's back end is {backend}, since {reason}.")
    compiler = toolchains.host_compiler()
    if built_backend(venv) == backend:
        print("It is already built. To build it again, as with another compiler, remove .venv.")
    else:
        _build(venv, backend, compiler)
    packages.pip_install(venv, "--quiet", *packages.requirements(venv, packages.LLAMA))
    if compiler or not any(ROOT.glob("scheduler/backends/llama/sampling/_topk*.so")):
        packages.install_clone(venv, compiler)  # The base was installed without a compiler.
    check_device(venv, backend)


def built_backend(venv: Path) -> str | None:
    """Return the back end of the installed llama.cpp, or None if the pinned version is missing."""
    version = pinned_version("llama_cpp_python")
    for record in venv.glob(f"lib/*/site-packages/llama_cpp_python-{version}.dist-info"):
        for backend, library in _GGML_LIBRARY_NAMES.items():
            if any(record.parent.glob(f"llama_cpp/lib/libggml-{library}.*")):
                return backend
        return "cpu"
    return None


def _build(venv: Path, backend: str, compiler: Environment) -> None:
    arguments, variables = toolchains.for_backend(backend)
    arguments.append(f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={toolchains.HERE / 'quick-build.cmake'}")
    env = {"CMAKE_BUILD_PARALLEL_LEVEL": str(toolchains.jobs())} | os.environ | compiler | variables
    env["CMAKE_ARGS"] = f"{shlex.join(arguments)} {os.environ.get('CMAKE_ARGS', '')}"
    command = [*packages.pip_install_command(venv), "--verbose", "--no-deps", "llama-cpp-python"]
    if built_backend(venv) or backend != "cpu":  # pip's cache does not tell the back ends apart.
        command += ["--force-reinstall", "--no-cache-dir"]
    job = Job("Compiling llama.cpp", command, venv / "llama-cpp-build.log", env)
    progress = BuildProgress()
    if not job.follow(lambda log: progress.describe(log, time.monotonic())):
        raise job.error(f"llama.cpp did not build for {backend}.")


class BuildProgress:
    """Works out from a build's log how much is done, and from the speed so far the time left."""

    def __init__(self) -> None:
        self._started_s = 0.0
        self._share = 0.0
        self._ends_s = 0.0

    def describe(self, log: str, now_s: float) -> str:
        steps = re.findall(r"^\s*\[(\d+)/(\d+)\](.*)", log, re.MULTILINE)
        if not steps:
            self._started_s = now_s
            return "fetching and configuring the source"
        extra = _STEPS_PER_GROUP - 1
        groups_done = sum(command.endswith(".cxx") for _, _, command in steps)
        groups = log.count("-- Compiling together")
        done = int(steps[-1][0])
        total = int(steps[-1][1])
        if done == total:
            return "100%, installing"
        share = (done + extra * groups_done) / (total + extra * groups)
        if share != self._share:
            self._share = share
            self._ends_s = self._started_s + (now_s - self._started_s) / share
        if share < _MIN_SHARE_FOR_ESTIMATE:
            return f"{share:.0%}"
        minutes, seconds = divmod(max(1, round((self._ends_s - now_s) / 5)) * 5, 60)
        left = f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
        return f"{share:.0%}, about {left} left"


def check_device(venv: Path, backend: str) -> None:
    """Fail unless llama.cpp loads and, if it was built for a GPU, sees one."""
    command = [python_of(venv), "-c", LIST_DEVICES]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    device = listed.stdout.strip()
    if listed.returncode == 0 and (backend == "cpu" or device != "CPU"):
        print(f"llama.cpp will run on: {device}")
        return
    problem = "does not load" if listed.returncode else "sees no GPU"
    advice = _NO_DEVICE_ADVICE.get(backend, "")
    print(listed.stderr.strip(), file=sys.stderr)
    raise InstallError(
        f"llama.cpp was built for {backend}, but {problem}. {advice} "
        "To use another back end, add BACKEND=vulkan or BACKEND=cpu to this command."
    )
