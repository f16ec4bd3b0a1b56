"""What NVIDIA's driver says of the GPUs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml

REBUILD = (
    'CMAKE_ARGS="-DGGML_CUDA=on" pip install --force-reinstall --no-cache-dir --no-deps '
    "llama-cpp-python==0.3.38"
)


@dataclass(frozen=True)
class Gpu:
    """All the GPUs together, since llama.cpp spreads a model over them."""

    name: str
    used_bytes: int
    total_bytes: int
    busy_percent: int

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.used_bytes


@cache
def _handles() -> list[Any]:
    try:
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def find_gpu() -> Gpu | None:
    if not (handles := _handles()):
        return None
    try:
        memory = [pynvml.nvmlDeviceGetMemoryInfo(handle) for handle in handles]
        name = pynvml.nvmlDeviceGetName(handles[0])
    except pynvml.NVMLError:
        return None
    try:
        busy = max(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in handles)
    except pynvml.NVMLError:  # a partitioned GPU does not report it
        busy = 0
    return Gpu(name, sum(m.used for m in memory), sum(m.total for m in memory), busy)


def build_warning(gpu: Gpu | None, build_offloads: bool) -> str:
    if gpu is None or build_offloads:
        return ""
    return f"GPU NOT USED: {gpu.name} is here, but llama.cpp was built without CUDA. Fix: {REBUILD}"
