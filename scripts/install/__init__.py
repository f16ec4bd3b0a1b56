"""Installs InferQueue into .venv, with llama.cpp built for this box's GPU.

`__main__` has the steps. `hardware` chooses the back end, `toolchains` finds what compiles it, and
`conda_forge` fetches the tools that the box lacks. `lavapipe` builds a Vulkan device that runs on
the CPU, for `make test-device`.

These run before anything is installed, so they use only the standard library of Python 3.10.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"


class InstallError(Exception):
    """Its message names the cause and the fix."""
