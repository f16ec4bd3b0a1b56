"""Measures the time and memory to read a large trace, both streamed and held in memory.

The argument is the CSV of Azure's conversation trace, which is repeated ten times.
"""

from __future__ import annotations

import resource
import sys
import tempfile
import time
from pathlib import Path

from workloads.readers import read_rows, read_workload


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(trace: Path, folder: Path) -> None:
    header, rows = trace.read_text().split("\n", 1)
    path = folder / "ten.csv"
    with path.open("w") as file:
        file.write(f"{header}\n")
        for _ in range(10):
            file.write(f"{rows.strip()}\n")
    before = _peak_mib()
    for name, read in (("streamed", read_rows), ("held", read_workload)):
        started = time.perf_counter()
        count = sum(1 for _ in read(path))
        print(
            f"{count} rows {name}: {time.perf_counter() - started:.1f} s, "
            f"+{_peak_mib() - before:.0f} MiB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
