"""Checks a GPU box, with no network, and writes a report that you can send us.

The model is random weights in the shape of Llama 3.1 8B at 4 bits, which take as long as real
ones. Where llama.cpp sees no GPU it is a small shape. A failed check ends it with status 1.
"""

from __future__ import annotations

import argparse
import platform
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import TextIO

from benchmarks.gpu import backend_checks, offload_checks, serving_checks
from benchmarks.gpu.harness import Check, GpuHarness
from benchmarks.synthetic_models.gguf_writer import LlamaShape, write_quantized_model
from scheduler.backends.llama.bindings import llama_cpp_commit
from scheduler.backends.llama.devices import gpus
from scheduler.backends.llama.loading.open_gguf import default_threads
from scheduler.errors import InferQueueError, describe_error
from scheduler.models.hardware import host_memory_limits
from scheduler.models.sizing.format_sizes import format_bytes
from scheduler.models.sources.pull import pull

Part = Callable[[GpuHarness], Iterator[Check]]
_LLAMA_8B = LlamaShape(32, 4096, 32, 8, 14336, 128256, 131072)
_LIMIT_S, _PEER_S = 460, 90  # The whole run, and the part of that which is kept for the peer.
_PARTS: tuple[Part, ...] = (
    *(
        offload_checks.offloading,
        offload_checks.pauses,
        backend_checks.abort,
        backend_checks.prompt_beside_streams,
    ),
    *(
        backend_checks.idle_prefixes,
        backend_checks.quantized_pool,
        backend_checks.sliding_window,
        backend_checks.large_restore,
    ),
    *(backend_checks.experts_on_the_cpu, backend_checks.second_model, backend_checks.graph_replay),
    *(
        serving_checks.batch,
        serving_checks.throughput,
        serving_checks.speculation,
        serving_checks.loop,
    ),
)


class Report:
    """Each line is written at once, so that a crash leaves all that came before it."""

    def __init__(self, file: TextIO) -> None:
        self.failures = 0
        self._file = file
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def say(self, line: str) -> None:
        print(line, flush=True)
        print(line, file=self._file, flush=True)

    def run(self, part: Part, box: GpuHarness, until_s: float) -> None:
        for passed, text in self._checks(part, box, until_s - self.seconds):
            self.failures += passed is False
            verdict = {None: "", True: "ok", False: "FAILED"}[passed]
            self.say(f"{self.seconds:4.0f} s  {part.__name__:<23}{verdict:<7}{text}")

    def _checks(self, part: Part, box: GpuHarness, left_s: float) -> Iterator[Check]:
        if left_s <= 0:
            yield False, "not run, for lack of time"
            return
        signal.signal(signal.SIGALRM, _time_is_up)
        signal.setitimer(signal.ITIMER_REAL, left_s)
        try:
            yield from part(box)
        except Exception as error:  # The other parts still say something.
            yield False, f"it stopped: {describe_error(error)}"
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _time_is_up(*_: object) -> None:
    raise RuntimeError("time is up")


def _about(path: Path, is_random: bool) -> Iterator[str]:
    ours = version("inferqueue")
    python = platform.python_version()
    yield f"InferQueue {ours}, llama.cpp {llama_cpp_commit()}, Python {python}"
    yield f"{platform.platform()}, {default_threads()} cores, {format_bytes(host_memory_limits.total_bytes())}"
    for device in gpus():
        free = f"{format_bytes(device.free_bytes)} of {format_bytes(device.total_bytes)} free"
        yield f"{device.name}: {device.description}, {free}"
    name = "random weights" if is_random else path.name
    yield f"REAL, on {name} ({format_bytes(path.stat().st_size)})"


def _check(given: argparse.Namespace, report: Report, folder: Path) -> None:
    if given.model:
        path = pull(given.model)
    else:
        shape = offload_checks.SMALL_SHAPE if given.small or not gpus() else _LLAMA_8B
        path = write_quantized_model(folder / "random.gguf", shape)
    for line in _about(path, not given.model):
        report.say(line)
    with closing(GpuHarness(path, folder, given.llama_server)) as box:
        with box.keeping_weights():
            for part in _PARTS:
                report.run(part, box, _LIMIT_S - (_PEER_S if given.llama_server else 0))
        if given.llama_server:
            report.run(serving_checks.peer, box, _LIMIT_S)
    verdict = f"{report.failures} checks FAILED" if report.failures else "All passed"
    report.say(f"{verdict}, in {report.seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", help="use this model, and not random weights")
    parser.add_argument("--small", action="store_true", help="use the small shape even on a GPU")
    parser.add_argument("--llama-server", metavar="PROGRAM", help="send it the same burst")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), metavar="FILE")
    given = parser.parse_args()
    if given.llama_server and not shutil.which(given.llama_server):
        parser.error(f"{given.llama_server} is not a program. Give the path of llama-server.")
    try:
        with given.report.open("w") as file, tempfile.TemporaryDirectory() as folder:
            _check(given, report := Report(file), Path(folder))
    except (InferQueueError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"The report is in {given.report}.")
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
