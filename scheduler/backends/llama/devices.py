"""The devices that llama.cpp sees, on any back end."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from scheduler.backends.llama.bindings import POINTER, native_function
from scheduler.models.hardware.gpu_status import gpu_utilization_percent
from scheduler.models.sizing.fit_to_memory import usable_bytes

_GPU = 1
_INTEGRATED_GPU = 2


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("free", ctypes.c_size_t),
        ("total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("bus_id", ctypes.c_char_p),
        ("abilities", ctypes.c_bool * 32),
    )


_count = native_function("ggml_backend_dev_count", ctypes.c_size_t)
_get = native_function("ggml_backend_dev_get", POINTER, ctypes.c_size_t)
_type = native_function("ggml_backend_dev_type", ctypes.c_int, POINTER)
_back_end = native_function("ggml_backend_dev_backend_reg", POINTER, POINTER)
_properties = native_function("ggml_backend_dev_get_props", None, POINTER, POINTER)


@dataclass(frozen=True)
class Device:
    handle: int
    name: str
    description: str
    bus_id: str
    free_bytes: int
    total_bytes: int

    @classmethod
    def read(cls, handle: int) -> Device:
        found = _Properties()
        _properties(handle, ctypes.byref(found))
        name, description, bus_id = (
            (text or b"").decode(errors="replace")
            for text in (found.name, found.description, found.bus_id)
        )
        return cls(handle, name, description, bus_id, found.free, found.total)

    @property
    def room_bytes(self) -> int:
        return usable_bytes(self.free_bytes, self.total_bytes)


def _handles(kind: int) -> list[int]:
    return [handle for handle in map(_get, range(_count())) if _type(handle) == kind]


def gpus() -> list[Device]:
    """As llama.cpp chooses: a card that two back ends offer once, and a built-in GPU last."""
    handles = _handles(_GPU)
    if not handles:
        built_in = _handles(_INTEGRATED_GPU)
        handles = [handle for handle in built_in if _back_end(handle) == _back_end(built_in[0])]
    found: dict[str | int, Device] = {}
    for device in map(Device.read, handles):
        found.setdefault(device.bus_id or device.handle, device)
    return list(found.values())


def gpu_usage(devices: Sequence[Device]) -> tuple[int, int, int] | None:
    """Bytes used, bytes in all and percent busy."""
    if not (now := [Device.read(device.handle) for device in devices]):
        return None
    total = sum(device.total_bytes for device in now)
    used = max(0, total - sum(device.free_bytes for device in now))
    return used, total, max(gpu_utilization_percent(device.bus_id) for device in now)


def describe_devices(devices: Sequence[Device]) -> str:
    counts = Counter(device.description or device.name for device in devices)
    return " + ".join(f"{n} x {name}" if n > 1 else name for name, n in counts.items()) or "CPU"
