"""Fetches compilers and other tools from conda-forge into .tools, which needs no root."""

from __future__ import annotations

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.install import ROOT, TOOLS, InstallError

_CLIENT = "py-rattler>=0.30,<0.31"  # conda's own library, which pip can install


def fetch(name: str, packages: list[str]) -> Path:
    """The folder that holds these packages. They are fetched only once."""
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
    import rattler

    box = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=box)
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    try:
        asyncio.run(_install(sys.argv[1], sys.argv[2:]))
    except Exception as error:  # its own message names the package or the address
        sys.exit(str(error))
