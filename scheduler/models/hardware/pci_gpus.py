"""Finds the GPUs on the PCI bus, whether or not llama.cpp was built to use them.

The installer imports this before any dependency is installed, so it uses only the standard library.
"""

from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
_VENDORS_BY_ID = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_DISPLAY_CLASS = "0x03"
_ACCELERATOR_CLASS = "0x12"
_INTEL_INTEGRATED_ADDRESS = "0000:00:02.0"


def gpu_vendors() -> set[str]:
    """Returns the makers of this machine's GPUs, without Intel's slow integrated GPU."""
    vendors = set()
    for device in PCI_DEVICES.glob("*"):
        is_gpu = (device / "class").read_text().startswith((_DISPLAY_CLASS, _ACCELERATOR_CLASS))
        vendor = _VENDORS_BY_ID.get((device / "vendor").read_text().strip())
        is_integrated = vendor == "Intel" and device.name == _INTEL_INTEGRATED_ADDRESS
        if is_gpu and vendor and not is_integrated:
            vendors.add(vendor)
    return vendors
