"""The GPUs on the PCI bus, whether llama.cpp sees them or not. The installer imports this too."""

from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_DISPLAY_CLASS = "0x03"
_ACCELERATOR_CLASS = "0x12"
_INTEL_INTEGRATED_ADDRESS = "0000:00:02.0"


def gpu_vendors() -> set[str]:
    """Intel's integrated GPU is left out, since it is no faster than its CPU."""
    vendors = set()
    for device in PCI_DEVICES.glob("*"):
        is_gpu = (device / "class").read_text().startswith((_DISPLAY_CLASS, _ACCELERATOR_CLASS))
        vendor = _VENDORS.get((device / "vendor").read_text().strip())
        if is_gpu and vendor and (vendor, device.name) != ("Intel", _INTEL_INTEGRATED_ADDRESS):
            vendors.add(vendor)
    return vendors
