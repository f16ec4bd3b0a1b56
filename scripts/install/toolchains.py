"""Finds or fetches the compilers for each back end, and gives the environment that uses them."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from scripts.install import InstallError, conda_forge, gpu_detection
from scripts.install.gpu_detection import NvidiaDriver, Version, output_of, versions_in

HERE = Path(__file__).resolve().parent
TOOLKITS = Path("/usr/local")
VULKAN_PACKAGES = ["shaderc", "libvulkan-headers", "libvulkan-loader", "spirv-headers"]
# Every CUDA 12 and 13 accepts GCC 12, and its code runs on Ubuntu 22.04's libstdc++.
_GCC = f"gxx_linux-{'aarch64' if platform.machine() == 'aarch64' else '64'}=12"
_CUDA_PACKAGES = [
    "cuda-nvcc",
    "cuda-cudart-dev",
    "cuda-driver-dev",
    "cuda-nvml-dev",
    "libcublas-dev",
]
# These are the compute capabilities of two generations of NVIDIA's cards.
_TURING = (7, 5)
_BLACKWELL = (10, 0)
# Each parallel compiler may take this much memory.
_BYTES_PER_JOB = 2 << 30

Environment = dict[str, str]


def _gcc_in(prefix: Path) -> Environment:
    stem = f"{prefix}/bin/{platform.machine()}-conda-linux-gnu"
    return {"CC": f"{stem}-gcc", "CXX": f"{stem}-g++"}


def host_compiler() -> Environment:
    """Fetch GCC if the machine has no C++ compiler, and return the variables that select it."""
    if os.environ.get("CXX") or shutil.which("c++"):
        return {}
    return _gcc_in(conda_forge.fetch("gcc", [_GCC]))


def jobs() -> int:
    """Return how many compilers to run: one a core, as far as free or container memory allows."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    available_kib = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    memory = [available_kib * 1024]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        limit = Path("/sys/fs/cgroup", name)
        if limit.exists() and limit.read_text().strip().isdigit():
            memory.append(int(limit.read_text()))
    return max(1, min(len(os.sched_getaffinity(0)), min(memory) // _BYTES_PER_JOB))


def for_backend(backend: str) -> tuple[list[str], Environment]:
    """Return CMake's arguments and the environment variables that build for this back end."""
    if backend == "cuda":
        return _cuda(gpu_detection.nvidia_driver() or NvidiaDriver(None, ()))
    if backend == "rocm":
        return _rocm()
    if backend == "vulkan":
        return vulkan(conda_forge.fetch("vulkan", VULKAN_PACKAGES))
    return [], {}


def cuda_versions(driver: NvidiaDriver) -> tuple[Version, Version]:
    """Return the oldest and the newest CUDA toolkit that suit this driver and its cards."""
    oldest = (12, 0)
    newest = driver.cuda or (12, 9)
    if any(card >= _BLACKWELL for card in driver.capabilities):
        oldest = (12, 8)
    if any(card < _TURING for card in driver.capabilities):
        newest = min(newest, (12, 9))  # CUDA 13 dropped these cards.
    if newest < oldest:
        raise InstallError(
            f"NVIDIA's driver runs CUDA {_dotted(newest)}, and llama.cpp needs {_dotted(oldest)} "
            "for this card. Update the driver, or add BACKEND=vulkan to this command."
        )
    return oldest, newest


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def installed_nvcc(oldest: Version, newest: Version) -> Path | None:
    """Find the newest nvcc within those versions that works with this machine's C++ compiler."""
    folders = [Path(folder) for folder in os.get_exec_path()]
    folders += [*TOOLKITS.glob("cuda*/bin"), Path(os.environ.get("CUDA_HOME", "/opt/cuda"), "bin")]
    suitable = []
    for folder in folders:
        for version in versions_in(output_of(str(folder / "nvcc"), "--version"), "release "):
            if oldest <= version <= newest:
                suitable.append((version, folder / "nvcc"))
    return next((nvcc for _, nvcc in sorted(suitable, reverse=True) if _compiles(nvcc)), None)


def _compiles(nvcc: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text("#include <cublas_v2.h>\n#include <nvml.h>\n")
        probe = subprocess.run([nvcc, "-c", "probe.cu"], cwd=folder, capture_output=True)
    return probe.returncode == 0


def _cuda(driver: NvidiaDriver) -> tuple[list[str], Environment]:
    """Use the nvcc that CUDACXX names, or an installed one that suits, or else conda-forge's."""
    # Only these cards' code is built. Where no card is known, llama.cpp has a list of its own.
    cards = ";".join(f"{major}{minor}-real" for major, minor in driver.capabilities)
    arguments = ["-DGGML_CUDA=on"]
    arguments.append(f"-DCMAKE_CUDA_ARCHITECTURES={cards}" if cards else "-DGGML_NATIVE=off")
    named = os.environ.get("CUDACXX")
    if named:
        if not shutil.which(named):
            raise InstallError(f"CUDACXX names {named}, which is not a program. Name an nvcc.")
        return arguments, {}
    oldest, newest = cuda_versions(driver)
    nvcc = installed_nvcc(oldest, newest)
    if nvcc:
        return arguments, {"CUDACXX": str(nvcc)}
    version = f"cuda-version>={_dotted(oldest)},<={_dotted(newest)}"
    prefix = conda_forge.fetch("cuda", [version, *_CUDA_PACKAGES, _GCC])
    gcc = _gcc_in(prefix)
    variables = {"CUDACXX": f"{prefix}/bin/nvcc", "CUDAHOSTCXX": gcc["CXX"]}
    arguments.append(f"-DCUDAToolkit_ROOT={next(prefix.glob('targets/*'))}")
    return arguments, gcc | variables | _links_from(prefix)


def _rocm() -> tuple[list[str], Environment]:
    hipconfig = gpu_detection.hipconfig()
    if hipconfig is None:
        raise InstallError("ROCm's hipconfig is not on PATH. Install ROCm, or use BACKEND=vulkan.")
    compilers = output_of(hipconfig, "-l").strip()
    root = output_of(hipconfig, "-R").strip()
    compiler = os.environ.get("HIPCXX", f"{compilers}/clang")
    return ["-DGGML_HIP=on"], {"HIPCXX": compiler, "HIP_PATH": root}


def vulkan(prefix: Path) -> tuple[list[str], Environment]:
    """Build for Vulkan with the conda-forge packages in `prefix`.

    The distributions' shader compilers are often too old, so they are never used.
    """
    arguments = ["-DGGML_VULKAN=on", f"-DVulkan_GLSLC_EXECUTABLE={HERE / 'glslc.sh'}"]
    return arguments, {"VULKAN_SDK": str(prefix)} | _links_from(prefix)


def _links_from(prefix: Path) -> Environment:
    """Make the built libraries find those in `prefix` when they are loaded."""
    rpath = shlex.quote(f"-Wl,-rpath,{prefix}/lib")
    return {"LDFLAGS": f"{os.environ.get('LDFLAGS', '')} {rpath}".strip()}
