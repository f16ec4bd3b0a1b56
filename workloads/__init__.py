"""Traffic in, evidence out. What is exported here is the public API; the rest is private."""

from os import PathLike
from pathlib import Path
from typing import Any
from warnings import warn

__all__ = ["report_recording"]


def report_recording(path: str | PathLike[str]) -> dict[str, Any]:
    """What `iq-console report --json` prints. Damage is reported through `warnings`."""
    from msgspec import json

    from workloads.analysis.recorded_run import RecordedRun
    from workloads.analysis.run_report import report_run

    figures: dict[str, Any] = json.decode(
        json.encode(report_run(RecordedRun.read(Path(path), warn)))
    )
    return figures
