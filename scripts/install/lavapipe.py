"""Runs a command where llama.cpp has a device: this machine's GPU, or else Mesa's lavapipe.

Lavapipe is a Vulkan device that runs on the CPU. It has real device buffers and shaders, and its
speed means nothing. Only ggml is built for it; the rest of llama.cpp is the installed one.

    .venv/bin/python -m scripts.install.lavapipe .venv/bin/iq-console --model MODEL
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from importlib.metadata import version
from pathlib import Path

from scripts.install import TOOLS, InstallError, conda_forge, toolchains
from scripts.install.toolchains import Environment


def _download_source(home: Path, release: str) -> Path:
    """Return the source of the llama.cpp in this release of llama-cpp-python, fetched once."""
    folder = home / f"llama_cpp_python-{release}"
    if not folder.exists():
        wanted = [f"llama-cpp-python=={release}", "--no-deps", "--no-binary=llama-cpp-python"]
        subprocess.run([sys.executable, "-m", "pip", "download", "-d", home, *wanted], check=True)
        with tarfile.open(home / f"{folder.name}.tar.gz") as archive:
            archive.extractall(home / "unpacked", filter="data")
        (home / "unpacked" / folder.name).rename(folder)
    return folder / "vendor/llama.cpp"


def _build_libraries(prefix: Path) -> Path:
    """Build ggml for Vulkan, and return the folder that holds it with llama.cpp's libraries.

    A build that was interrupted goes on where it stopped.
    """
    release = version("llama-cpp-python")
    home = TOOLS / f"ggml-vulkan-{release}"
    built = home / "build/bin"
    if (built / "libllama.so").exists():
        return built
    print("Building ggml for lavapipe. This takes about ten minutes, once.", flush=True)
    arguments, variables = toolchains.vulkan(prefix)
    env = os.environ | toolchains.host_compiler() | variables | {"FOR_LAVAPIPE": "1"}
    cmake = prefix / "bin/cmake"
    build = home / "build"
    arguments += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={prefix}/bin/ninja", "-DLLAMA_BUILD_APP=off"]
    arguments += ["-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_BUILD_COMMON=off"]
    subprocess.run(
        [cmake, "-S", _download_source(home, release), "-B", build, *arguments], env=env, check=True
    )
    jobs = f"-j{toolchains.jobs()}"
    subprocess.run([cmake, "--build", build, jobs, "--target", "ggml"], env=env, check=True)
    installed = Path(sysconfig.get_path("platlib"), "llama_cpp/lib")
    for name in ("libmtmd.so*", "libllama.so.*", "libllama.so"):
        for library in installed.glob(name):
            shutil.copy(library, built)
    return built


def environment() -> Environment:
    """Fetch and build what lavapipe needs, and return the variables that make llama.cpp use it."""
    packages = [*toolchains.VULKAN_PACKAGES, "mesa-lavapipe", "cmake", "ninja"]
    prefix = conda_forge.fetch("lavapipe", packages)
    libraries = str(_build_libraries(prefix))
    return {
        "VK_ICD_FILENAMES": str(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"))),
        "GGML_VK_VISIBLE_DEVICES": "0",  # Otherwise llama.cpp skips a device that is a CPU.
        "LLAMA_CPP_LIB_PATH": libraries,
        "MTMD_CPP_LIB": libraries,
        "LD_LIBRARY_PATH": f"{libraries}:{prefix}/lib",
    }


def main(command: list[str]) -> None:
    from scheduler.backends.llama import devices

    gpus = devices.gpus()
    if gpus:
        print(f"The device is {devices.describe_devices(gpus)}.", flush=True)
    else:
        os.environ.update(environment())
        print("llama.cpp sees no GPU, so the device is Mesa's lavapipe.", flush=True)
    os.execvp(command[0], command)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (InstallError, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: {error}")
