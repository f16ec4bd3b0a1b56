"""Installs InferQueue into .venv, with llama.cpp built for this machine's GPU.

`__main__` has the steps. `packages` installs what pip only has to download, and `llama_build`
compiles llama.cpp meanwhile, as `quick-build.cmake` directs. Each runs as one of `jobs`, which
show their progress. `deferred_parts` lets `make run` leave the large parts out until their first
use. `gpu_detection` chooses the back end, `toolchains` finds what compiles it, and `conda_forge`
fetches the tools that the machine lacks. `venv_swap` leaves a running server's environment as it
is. `lavapipe` builds a Vulkan device that runs on the CPU, for `make test-device`.

Nothing is installed yet when these run, so they use only the standard library of Python 3.10.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"


class InstallError(Exception):
    """The installation cannot go on. The message names the cause and the fix."""
