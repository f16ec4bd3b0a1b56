"""Lists the GPUs that llama.cpp sees, on any of its back ends, and reads their memory use."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from scheduler.backends.llama.bindings import POINTER, native_function
from scheduler.models.hardware.gpu_status import gpu_utilization_percent
from scheduler.models.sizing.fit_to_memory import usable_bytes

# These are values of ggml's `ggml_backend_dev_type`.
_DISCRETE_GPU = 1
_INTEGRATED_GPU = 2


class _DeviceProperties(ctypes.Structure):
    """The `ggml_backend_dev_props` struct, with spare room for its capability flags."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("free", ctypes.c_size_t),
        ("total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("bus_id", ctypes.c_char_p),
        ("capabilities", ctypes.c_bool * 32),
    )


_device_count = native_function("ggml_backend_dev_count", ctypes.c_size_t)
_device_handle = native_function("ggml_backend_dev_get", POINTER, ctypes.c_size_t)
_device_type = native_function("ggml_backend_dev_type", ctypes.c_int, POINTER)
_device_back_end = native_function("ggml_backend_dev_backend_reg", POINTER, POINTER)
_device_properties = native_function("ggml_backend_dev_get_props", None, POINTER, POINTER)


def _decode(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


@dataclass(frozen=True)
class Device:
    """One GPU, with its free memory at the moment when it was read."""

    handle: int
    name: str
    description: str
    bus_id: str
    free_bytes: int
    total_bytes: int

    @classmethod
    def read(cls, handle: int) -> Device:
        properties = _DeviceProperties()
        _device_properties(handle, ctypes.byref(properties))
        return cls(
            handle=handle,
            name=_decode(properties.name),
            description=_decode(properties.description),
            bus_id=_decode(properties.bus_id),
            free_bytes=properties.free,
            total_bytes=properties.total,
        )

    @property
    def usable_bytes(self) -> int:
        """The free memory that a model may use, which leaves a margin for scratch buffers."""
        return usable_bytes(self.free_bytes, self.total_bytes)


def _handles_of_type(device_type: int) -> list[int]:
    handles = map(_device_handle, range(_device_count()))
    return [handle for handle in handles if _device_type(handle) == device_type]


def gpus() -> list[Device]:
    """Returns the GPUs that llama.cpp would use by default.

    A card that two back ends offer is listed once. Integrated GPUs are used only if there is no
    discrete one, and then only those of the first back end.
    """
    handles = _handles_of_type(_DISCRETE_GPU)
    if not handles:
        integrated = _handles_of_type(_INTEGRATED_GPU)
        handles = [h for h in integrated if _device_back_end(h) == _device_back_end(integrated[0])]
    unique: dict[str | int, Device] = {}
    for device in map(Device.read, handles):
        unique.setdefault(device.bus_id or device.handle, device)
    return list(unique.values())


def gpu_usage(devices: Sequence[Device]) -> tuple[int, int, int] | None:
    """Returns the GPUs' used bytes, total bytes and highest utilization in percent, if any."""
    if not devices:
        return None
    current = [Device.read(device.handle) for device in devices]
    total_bytes = sum(device.total_bytes for device in current)
    used_bytes = max(0, total_bytes - sum(device.free_bytes for device in current))
    return used_bytes, total_bytes, max(gpu_utilization_percent(d.bus_id) for d in current)


def describe_devices(devices: Sequence[Device]) -> str:
    """Names a set of devices for the operator, as in "2 x RTX 4090". An empty set is "CPU"."""
    counts = Counter(device.description or device.name for device in devices)
    return " + ".join(f"{n} x {name}" if n > 1 else name for name, n in counts.items()) or "CPU"
