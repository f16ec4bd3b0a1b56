"""The installer's commands. BACKEND is llama.cpp's back end, or `auto`.

python -m scripts.install all BACKEND                  for `make install`
python -m scripts.install run BACKEND                  for `make run`
python -m scripts.install add BACKEND PART [MODEL...]  for a part that `make run` left out
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from pathlib import Path

from scripts.install import ROOT, InstallError, deferred_parts, gpu_detection, llama_build, packages
from scripts.install.jobs import Job, announce
from scripts.install.packages import DEV, LLAMA, PREDICTOR, RAY, python_of
from scripts.install.venv_swap import venv_to_change

_ANNOUNCEMENTS = {
    PREDICTOR: "Installing torch and DistilBERT, which predict answers' lengths (500 MB or more). "
    "Where a command has `--predictor prompt-length`, that needs neither.",
    RAY: "Installing Ray",
}


def install(venv: Path, requested_backend: str, everything: bool) -> None:
    """Install or upgrade InferQueue, with every part or only with those that it already has."""
    parts = [*deferred_parts.PARTS, DEV] if everything else deferred_parts.installed(venv)
    if LLAMA in parts or requested_backend != "auto":  # Either may be wrong, which is said at once.
        gpu_detection.choose_backend(requested_backend)
    announce("Installing InferQueue into .venv")
    packages.make_venv(venv)
    deferred_parts.defer_missing(venv, requested_backend)
    packages.install_base(venv)
    if parts:
        _install_parts(venv, requested_backend, parts)


def _install_parts(venv: Path, requested_backend: str, parts: list[str]) -> None:
    """Install llama.cpp, if it is among the parts, and the others at the same time."""
    command = [python_of(venv), "-m", packages.__name__, str(venv)]
    command += [part for part in parts if part != LLAMA]
    others = Job("Installing the other packages", command, venv / "packages.log")
    try:
        if LLAMA in parts:
            llama_build.install(venv, requested_backend)
    finally:
        has_passed = others.follow()  # Ending pip would leave broken packages behind.
    if not has_passed:
        raise others.error("pip could not install the other packages.")
    for part in parts:
        deferred_parts.mark_installed(venv, part)


def add(venv: Path, requested_backend: str, part: str, models: list[str]) -> None:
    """Install one part that was left out. `models` are downloaded while llama.cpp compiles."""
    if part != LLAMA:
        announce(_ANNOUNCEMENTS[part])
        packages.install_part(venv, part)
        return
    backend, _ = gpu_detection.choose_backend(requested_backend)
    with ExitStack() as unfinished:
        downloads = _start_downloads(venv, [model or _default_model(backend) for model in models])
        for download in downloads:
            unfinished.callback(download.close)
        llama_build.install(venv, requested_backend)
        for download in downloads:
            download.follow()  # If it fails, iq-console tries again and explains why.


def _start_downloads(venv: Path, models: list[str]) -> list[Job]:
    pull = [python_of(venv), "-m", "iq_console", "pull", "--"]
    return [
        Job(f"Fetching {model}", [*pull, model], venv / f"download-{number}.log")
        for number, model in enumerate(filter(None, models))
    ]


def _default_model(backend: str) -> str:
    """Return the model that is served without `--model`, or "" if only llama.cpp can tell."""
    from scheduler.models.sources.pull import default_model  # `add` runs in the environment.

    free_bytes = gpu_detection.free_gpu_bytes(backend)
    return "" if free_bytes is None else default_model(free_bytes)


def main(command: str, backend: str, part: str = "", *models: str) -> None:
    venv = ROOT / ".venv"
    if command == "add":
        with deferred_parts.adding(venv, part) as is_missing:
            if is_missing:
                add(venv, backend, part, list(models))
    else:
        with venv_to_change(venv) as target:
            install(target, backend, everything=command == "all")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (InstallError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("\nThe installation was interrupted. Run the same command to go on with it.")
