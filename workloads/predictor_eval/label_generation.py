"""Generates each prompt several times on the real model, and writes down the lengths."""

from __future__ import annotations

import hashlib
import json
import queue
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from tqdm import tqdm

from scheduler.errors import InferQueueError, RequestError
from scheduler.file_utils import describe_os_error
from scheduler.serving.requests.request_state import RequestUpdate
from scheduler.serving.service import Service
from scheduler.task import Caller, SamplingParams, Task
from scheduler.telemetry.recordings.sequential_reader import Warn
from workloads.predictor_eval.accuracy_metrics import kendall_tau
from workloads.readers.record_to_row import LABELS_FORMAT
from workloads.workload_row import WorkloadRow

_FINGERPRINT_BYTES = 16 << 20
Label = dict[str, Any]


class LabelSummary(Struct, frozen=True):
    source: str
    prompts: int
    labels: int
    censored: int
    repeat_tau: float | None  # between two answers to the same prompts
    explainable: float | None  # the share of variance in log length that lies between prompts


def model_identity(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.sha256(file.read(_FINGERPRINT_BYTES)).hexdigest()
    return {"name": path.stem, "bytes": path.stat().st_size, "sha256_first_16_mib": digest}


def _key(label: Label) -> str:
    return json.dumps(label["messages"], sort_keys=True)


@dataclass(frozen=True)
class LabelGenerator:
    path: Path
    model: dict[str, Any]
    repeats: int
    max_tokens: int
    temperature: float
    seed: int

    @property
    def _settings(self) -> dict[str, Any]:
        usual = SamplingParams()
        return {
            "temperature": self.temperature,
            "top_k": usual.top_k,
            "top_p": usual.top_p,
            "min_p": usual.min_p,
            "max_tokens": self.max_tokens,
            "seed": self.seed,
        }

    def read_existing(self) -> list[Label]:
        """The labels of an earlier run. A line that a kill cut short is removed."""
        try:
            data = self.path.read_bytes() if self.path.exists() else b""
            whole = data[: data.rfind(b"\n") + 1]
            labels = [json.loads(line) for line in whole.splitlines() if line.strip()]
            alike = all(
                (label["labels_format"], label["model"], label["sampling"])
                == (LABELS_FORMAT, self.model, self._settings)
                for label in labels
            )
            if not labels and not b'{"labels_format"'.startswith(data[:16]):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise InferQueueError(
                f"{self.path} holds something other than labels. Give another --out."
            ) from None
        except OSError as error:
            raise InferQueueError(f"Cannot read {self.path}: {describe_os_error(error)}.") from None
        if not alike:
            raise InferQueueError(
                f"{self.path} holds labels of another model or other sampling settings. "
                "Repeat those settings to resume it, or give another --out."
            )
        if whole != data:
            with self.path.open("r+b") as file:
                file.truncate(len(whole))
        return labels

    def run(self, service: Service, rows: Sequence[WorkloadRow], warn: Warn) -> LabelSummary:
        labels = self.read_existing()
        done = {(_key(label), label["repeat"]) for label in labels}
        prompts = {_key({"messages": row.messages}): row for row in rows}
        todo = [
            (row, repeat, zlib.crc32(f"{self.seed} {repeat} {key}".encode()))
            for repeat in range(self.repeats)
            for key, row in prompts.items()
            if (key, repeat) not in done
        ]
        total = len(prompts) * self.repeats
        ended: queue.SimpleQueue[tuple[WorkloadRow, int, RequestUpdate]] = queue.SimpleQueue()

        def listen(row: WorkloadRow, repeat: int, _: int, update: RequestUpdate) -> None:
            if update.result is not None:
                ended.put((row, repeat, update))

        todo.reverse()
        running = 0
        with (
            self.path.open("a") as file,
            tqdm(desc="Labelling", total=total, initial=total - len(todo)) as bar,
        ):
            while todo or running:
                if todo and running < 2 * service.bus.header.settings.slots:
                    row, repeat, seed = todo.pop()
                    try:
                        service.submit(
                            [self._task(service, row, seed)], partial(listen, row, repeat)
                        )
                        running += 1
                    except RequestError as error:
                        warn(f"Line {row.line} is not labelled: {error}")
                        bar.update()
                    continue
                labels.append(self._label(*ended.get()))
                print(json.dumps(labels[-1]), file=file, flush=True)
                running -= 1
                bar.update()
        return summarize_labels(labels)

    def _task(self, service: Service, row: WorkloadRow, seed: int) -> Task:
        return Task(
            tokens=service.catalog.find().codec.encode_chat(row.messages),
            prompt_summary=row.prompt_summary,
            sampling=SamplingParams(temperature=self.temperature, seed=seed),
            max_tokens=self.max_tokens,
            # Reuse changes how a prompt is chunked, and so the answer.
            caller=Caller(cache_scope=None, origin="workload"),
        )

    def _label(self, row: WorkloadRow, repeat: int, update: RequestUpdate) -> Label:
        result = update.result
        assert result is not None
        if result.outcome != "completed":
            raise InferQueueError(f"Line {row.line} failed: {result.reason}. Run again to resume.")
        return {
            "labels_format": LABELS_FORMAT,
            "messages": row.messages,
            "repeat": repeat,
            "prompt_tokens": result.prompt_tokens,
            "output_tokens": result.output_tokens,
            "censored": result.reason != "stop",
            "model": self.model,
            "sampling": self._settings,
        }


def summarize_labels(labels: Sequence[Label]) -> LabelSummary:
    lengths = defaultdict(list)
    for label in sorted(labels, key=lambda label: label["repeat"]):
        lengths[_key(label)].append(np.log(label["output_tokens"]))
    repeated = [logs for logs in lengths.values() if len(logs) > 1]
    explainable = None
    if len(repeated) > 1 and (total := np.var(np.concatenate(repeated), ddof=1)) > 0:
        within = np.mean([np.var(logs, ddof=1) for logs in repeated])
        explainable = max(0.0, float(1 - within / total))
    tau = kendall_tau([logs[0] for logs in repeated], [logs[1] for logs in repeated])
    censored = sum(label["censored"] for label in labels)
    return LabelSummary("real", len(lengths), len(labels), censored, tau, explainable)
