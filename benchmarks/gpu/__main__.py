"""Checks that InferQueue works on this machine's GPU, and writes a report that you can send us.

It needs no network. The model is random weights in the shape of Llama 3.1 8B at 4 bits, which take
as long as real ones, or a small shape if llama.cpp sees no GPU. If a check fails, the status is 1.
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
from scheduler.backends.llama.loading.create_model_and_context import default_threads
from scheduler.errors import InferQueueError, describe_error
from scheduler.models.hardware import host_memory_limits
from scheduler.models.sizing.describe_memory_use import format_bytes
from scheduler.models.sources.pull import pull

Part = Callable[[GpuHarness], Iterator[Check]]

_LLAMA_8B = LlamaShape(32, 4096, 32, 8, 14336, 128256, 131072)
_TIME_LIMIT_S = 460
# This much of the time limit is kept for llama-server, if it is to be run.
_LLAMA_SERVER_S = 90
_PARTS: tuple[Part, ...] = (
    offload_checks.offloading,
    offload_checks.pauses,
    backend_checks.abort,
    backend_checks.prompt_beside_streams,
    backend_checks.idle_prefixes,
    backend_checks.quantized_pool,
    backend_checks.sliding_window,
    backend_checks.large_restore,
    backend_checks.experts_on_the_cpu,
    backend_checks.second_model,
    backend_checks.graph_replay,
    serving_checks.batch,
    serving_checks.throughput,
    serving_checks.speculation,
    serving_checks.loop,
)
_VERDICTS = {None: "", True: "ok", False: "FAILED"}


class Report:
    """Runs the checks, and writes each line at once so that a crash keeps all the earlier ones."""

    def __init__(self, file: TextIO) -> None:
        self.failures = 0
        self._file = file
        self._started = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    def write(self, line: str) -> None:
        print(line, flush=True)
        print(line, file=self._file, flush=True)

    def run(self, part: Part, harness: GpuHarness, deadline_s: float) -> None:
        """Run one part, and stop it once the whole report has taken `deadline_s`."""
        for passed, text in _run_with_time_limit(part, harness, deadline_s - self.elapsed_s):
            if passed is False:
                self.failures += 1
            self.write(f"{self.elapsed_s:4.0f} s  {part.__name__:<23}{_VERDICTS[passed]:<7}{text}")


def _run_with_time_limit(part: Part, harness: GpuHarness, limit_s: float) -> Iterator[Check]:
    if limit_s <= 0:
        yield False, "not run, for lack of time"
        return
    signal.signal(signal.SIGALRM, _raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, limit_s)
    try:
        yield from part(harness)
    except Exception as error:  # The other parts are still worth running.
        yield False, f"it stopped: {describe_error(error)}"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _raise_timeout(*_: object) -> None:
    raise RuntimeError("time is up")


def _describe_machine(model: Path, is_random: bool) -> Iterator[str]:
    python = platform.python_version()
    yield f"InferQueue {version('inferqueue')}, llama.cpp {llama_cpp_commit()}, Python {python}"
    memory = format_bytes(host_memory_limits.total_bytes())
    yield f"{platform.platform()}, {default_threads()} cores, {memory}"
    for device in gpus():
        free = f"{format_bytes(device.free_bytes)} of {format_bytes(device.total_bytes)} free"
        yield f"{device.name}: {device.description}, {free}"
    name = "random weights" if is_random else model.name
    yield f"REAL, on {name} ({format_bytes(model.stat().st_size)})"


def _run_checks(args: argparse.Namespace, report: Report, folder: Path) -> None:
    if args.model:
        model = pull(args.model)
    else:
        shape = offload_checks.SMALL_SHAPE if args.small or not gpus() else _LLAMA_8B
        model = write_quantized_model(folder / "random.gguf", shape)
    for line in _describe_machine(model, is_random=not args.model):
        report.write(line)
    deadline_s = _TIME_LIMIT_S - _LLAMA_SERVER_S if args.llama_server else _TIME_LIMIT_S
    with closing(GpuHarness(model, folder, args.llama_server)) as harness:
        with harness.keeping_weights():
            for part in _PARTS:
                report.run(part, harness, deadline_s)
        if args.llama_server:
            report.run(serving_checks.peer, harness, _TIME_LIMIT_S)
    verdict = f"{report.failures} checks FAILED" if report.failures else "All passed"
    report.write(f"{verdict}, in {report.elapsed_s:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", help="use this model, and not random weights")
    parser.add_argument("--small", action="store_true", help="use the small shape even on a GPU")
    parser.add_argument("--llama-server", metavar="PROGRAM", help="send it the same burst")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), metavar="FILE")
    args = parser.parse_args()
    if args.llama_server and not shutil.which(args.llama_server):
        parser.error(f"{args.llama_server} is not a program. Give the path of llama-server.")
    try:
        with args.report.open("w") as file, tempfile.TemporaryDirectory() as folder:
            report = Report(file)
            _run_checks(args, report, Path(folder))
    except (InferQueueError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"The report is in {args.report}.")
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    main()
