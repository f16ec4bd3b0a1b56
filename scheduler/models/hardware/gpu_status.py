"""Reads an NVIDIA GPU's utilization, and warns of a GPU that llama.cpp is not using.

The list of devices in use, and their free memory, come from llama.cpp and not from here.
"""

from __future__ import annotations

import os
from functools import cache

import pynvml

from scheduler.models.hardware.pci_gpus import gpu_vendors

CUDA_REBUILD_COMMAND = (
    'CMAKE_ARGS="-DGGML_CUDA=on" pip install --force-reinstall --no-cache-dir --no-deps '
    "llama-cpp-python==0.3.38"
)


@cache
def _nvidia_gpu_count() -> int:
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 0


def gpu_utilization_percent(bus_id: str) -> int:
    """Returns the utilization of the GPU at a PCI address, or 0 if it is not NVIDIA's or is MIG."""
    if not bus_id or not _nvidia_gpu_count():
        return 0
    try:
        gpu = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
        return int(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu)
    except pynvml.NVMLError:
        return 0


def unused_gpu_warning() -> str:
    """Returns a warning if the machine has a GPU, or else "". Call it when llama.cpp sees none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""  # The operator has hidden the GPUs on purpose.
    if _nvidia_gpu_count():
        return (
            "GPU NOT USED: an NVIDIA GPU is present, but llama.cpp sees none. If it was built "
            "without CUDA, run `make install BACKEND=cuda` in a clone, or else: "
            f"{CUDA_REBUILD_COMMAND}"
        )
    other_vendors = gpu_vendors() - {"NVIDIA"}
    if other_vendors:
        return (
            f"GPU NOT USED: an {min(other_vendors)} GPU is present, but llama.cpp sees none. Run "
            "`make install BACKEND=vulkan` in a clone, or give --gpu-layers 0 to use the CPU on "
            "purpose."
        )
    return ""
