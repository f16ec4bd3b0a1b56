"""Fetches compilers and other tools from conda-forge into .tools, which needs no root."""

from __future__ import annotations

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.install import ROOT, TOOLS, InstallError

# This is a conda client that pip can install. It gets a small virtual environment of its own.
_CLIENT = "py-rattler>=0.30,<0.31"


def fetch(name: str, packages: list[str]) -> Path:
    """Install the packages into .tools/NAME, unless they are there already, and return it."""
    prefix = TOOLS / name
    wanted = " ".join(packages)
    receipt = prefix / "fetched"
    if receipt.exists() and receipt.read_text() == wanted:
        return prefix
    print(f"Fetching from conda-forge into {prefix}: {wanted}", flush=True)
    shutil.rmtree(prefix, ignore_errors=True)
    python = TOOLS / "client/bin/python"
    commands: list[list[str | Path]] = [
        [sys.executable, "-m", "venv", TOOLS / "client"],
        [python, "-m", "pip", "install", "--quiet", _CLIENT],
        [python, "-m", __name__, prefix, *packages],
    ]
    for command in commands:
        if subprocess.run(command, cwd=ROOT).returncode:
            raise InstallError(
                f"Could not fetch {wanted}. Check that PyPI and conda-forge can be reached, and "
                "that Python has its venv module (python3-venv), or install those tools yourself."
            )
    receipt.write_text(wanted)
    return prefix


async def _install(prefix: str, packages: list[str]) -> None:
    """Solve and install the packages. This runs in the client's environment, which has rattler."""
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    try:
        asyncio.run(_install(sys.argv[1], sys.argv[2:]))
    except Exception as error:  # rattler's own message names the package or the address.
        sys.exit(str(error))
