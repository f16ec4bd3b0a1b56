"""What llama.cpp cannot say: that a card is there though unused, and how busy one is.

Which devices are used, and their memory, are llama.cpp's to say.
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
    """0 where the driver does not say, as for another maker's card or a partitioned one."""
    if not bus_id or not _nvidia_gpu_count():
        return 0
    try:
        card = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
        return int(pynvml.nvmlDeviceGetUtilizationRates(card).gpu)
    except pynvml.NVMLError:
        return 0


def unused_gpu_warning() -> str:
    """For when llama.cpp sees no device."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    if _nvidia_gpu_count():
        return (
            "GPU NOT USED: an NVIDIA card is here, but llama.cpp sees none. If it was built "
            f"without CUDA, run `make install BACKEND=cuda` in a clone, or else: {CUDA_REBUILD_COMMAND}"
        )
    if others := sorted(gpu_vendors() - {"NVIDIA"}):
        return (
            f"GPU NOT USED: an {others[0]} GPU is here, but llama.cpp sees none. Run `make install "
            "BACKEND=vulkan` in a clone, or give --gpu-layers 0 to use the CPU on purpose."
        )
    return ""
