"""Finds the machine's GPUs, and chooses llama.cpp's back end for them."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from scheduler.models.hardware import pci_gpus
from scripts.install import InstallError

BACKENDS = ("cuda", "rocm", "vulkan", "metal", "cpu")
ROCM_PROGRAMS = Path("/opt/rocm/bin")
# llama.cpp sees about this much less memory free than the driver does, since it takes some itself.
_CONTEXT_BYTES = 400 << 20

Version = tuple[int, int]


class NvidiaDriver(NamedTuple):
    """What `nvidia-smi` says about the driver and its cards."""

    cuda: Version | None  # The newest CUDA toolkit whose code the driver runs.
    capabilities: tuple[Version, ...]  # The cards' compute capabilities.


def output_of(*command: str) -> str:
    """Return what a command prints, or "" if the command is missing or fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout


def versions_in(text: str, after: str) -> list[Version]:
    """Find every version such as "12.8" that follows a match of the pattern `after`."""
    found = re.findall(after + r"(\d+)\.(\d+)", text, re.MULTILINE)
    return [(int(major), int(minor)) for major, minor in found]


def nvidia_driver() -> NvidiaDriver | None:
    """Ask `nvidia-smi` about the driver. The result is None if it lists no GPU."""
    if not re.search("^GPU", output_of("nvidia-smi", "-L"), re.MULTILINE):
        return None
    cuda = versions_in(output_of("nvidia-smi"), r"CUDA (?:UMD )?Version *: *")
    cards = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return NvidiaDriver(max(cuda, default=None), tuple(sorted(set(versions_in(cards, "^")))))


def free_gpu_bytes(backend: str) -> int | None:
    """Estimate the free memory that llama.cpp will see on the GPUs, or return None if unknown."""
    if backend == "cpu":
        return 0
    if any(f"{prefix}_VISIBLE_DEVICES" in os.environ for prefix in ("CUDA", "HIP", "GGML_VK")):
        return None
    if backend == "cuda":
        listed = output_of("nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader")
        cards = [int(mib) << 20 for mib in re.findall(r"(\d+) MiB", listed)]
    else:  # Only AMD's driver has these files.
        cards = [
            int(total.read_text()) - int(total.with_name("mem_info_vram_used").read_text())
            for total in pci_gpus.PCI_DEVICES.glob("*/mem_info_vram_total")
        ]
    return sum(free - _CONTEXT_BYTES for free in cards) if cards else None


def hipconfig() -> str | None:
    """Return the path of ROCm's `hipconfig`, which shows that its compiler is installed."""
    return shutil.which("hipconfig") or shutil.which("hipconfig", path=ROCM_PROGRAMS)


def choose_backend(named: str) -> tuple[str, str]:
    """Return the back end that BACKEND names, or that suits the GPU if it is "auto", and why."""
    if named in BACKENDS:
        return named, "BACKEND names it"
    if named != "auto":
        raise InstallError(f"BACKEND={named} is unknown. Choose auto, {', '.join(BACKENDS)}.")
    if sys.platform == "darwin":
        return "metal", "this is a Mac"
    if nvidia_driver():
        return "cuda", "nvidia-smi lists a GPU"
    vendors = pci_gpus.gpu_vendors()
    if "NVIDIA" in vendors:
        raise InstallError(
            "This machine has an NVIDIA card, but `nvidia-smi -L` does not list it. Install "
            "NVIDIA's driver, or start the container with `--gpus all`. To do without the card, "
            "add BACKEND=cpu to this command."
        )
    has_amd = "AMD" in vendors or "gfx" in output_of("rocminfo")
    if has_amd and hipconfig():
        return "rocm", "this machine has an AMD GPU and ROCm"
    if has_amd:
        return "vulkan", "this machine has an AMD GPU, and no ROCm compiler"
    if "Intel" in vendors:
        return "vulkan", "this machine has an Intel GPU"
    return "cpu", "no NVIDIA, AMD or Intel card was found"
