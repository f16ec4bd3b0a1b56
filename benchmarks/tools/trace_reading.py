"""Time and memory to read ten times a trace. Give it the Azure conversation trace's CSV."""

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
    with (path := folder / "ten.csv").open("w") as file:
        file.writelines([f"{header}\n", *[f"{rows.strip()}\n"] * 10])
    before = _peak_mib()
    for name, read in (("streamed", read_rows), ("held", read_workload)):
        began = time.perf_counter()
        count = sum(1 for _ in read(path))
        print(
            f"{count} rows {name}: {time.perf_counter() - began:.1f} s, "
            f"+{_peak_mib() - before:.0f} MiB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
