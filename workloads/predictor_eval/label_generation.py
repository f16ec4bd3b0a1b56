"""Makes training data for the length predictor, by answering prompts with a real model.

Each prompt is answered several times. Each answer's length is one label, and one line of a file.
"""

from __future__ import annotations

import hashlib
import json
import queue
import zlib
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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
from workloads.readers.json_csv_to_rows import LABELS_FORMAT
from workloads.workload_row import WorkloadRow

# A model is identified by a hash of this many bytes at the start of its file.
_FINGERPRINT_BYTES = 16 << 20
# Every line of a labels file begins so.
_LINE_START = b'{"labels_format"'

# A label is one line of the file: a prompt, the length of one answer, and how that was generated.
Label = dict[str, Any]


class LabelSummary(Struct, frozen=True):
    """How well the lengths of repeated answers to a prompt agree, which bounds any predictor.

    The fields are the keys of `iq-console label --json`.
    """

    source: str
    prompts: int
    labels: int
    censored: int
    repeat_tau: float | None  # Kendall's tau between the first two answers to each prompt.
    explainable: float | None  # The share of the variance in log length that is between prompts.


class _Job(NamedTuple):
    """One answer whose length is still to be measured: its prompt, repeat number and seed."""

    row: WorkloadRow
    repeat: int
    seed: int


def model_identity(path: Path) -> dict[str, Any]:
    """Returns a model file's name, its size and a hash of its first 16 MiB.

    These keep an interrupted measurement of answer lengths from resuming with a different model.
    """
    with path.open("rb") as file:
        digest = hashlib.sha256(file.read(_FINGERPRINT_BYTES)).hexdigest()
    return {"name": path.stem, "bytes": path.stat().st_size, "sha256_first_16_mib": digest}


@dataclass(frozen=True)
class LabelGenerator:
    """Measures a model's answer lengths, and appends each to a JSON Lines file as a label.

    A run that was stopped can therefore resume.
    """

    path: Path
    model: dict[str, Any]  # This comes from `model_identity`.
    repeats: int
    max_tokens: int
    temperature: float
    seed: int

    def read_existing(self) -> list[Label]:
        """Returns the answer lengths already in the file, and removes a last line cut short.

        It raises if the file holds anything else, or lengths from another model or other sampling
        parameters.
        """
        try:
            data = self.path.read_bytes() if self.path.exists() else b""
            whole_lines = data[: data.rfind(b"\n") + 1]
            labels = [json.loads(line) for line in whole_lines.splitlines() if line.strip()]
            made_alike = all(map(self._was_made_alike, labels))
            if not labels and not _LINE_START.startswith(data[: len(_LINE_START)]):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise InferQueueError(
                f"{self.path} holds something other than labels. Give another --out."
            ) from None
        except OSError as error:
            raise InferQueueError(f"Cannot read {self.path}: {describe_os_error(error)}.") from None
        if not made_alike:
            raise InferQueueError(
                f"{self.path} holds labels of another model or other sampling settings. "
                "Repeat those settings to resume it, or give another --out."
            )
        if whole_lines != data:
            with self.path.open("r+b") as file:
                file.truncate(len(whole_lines))
        return labels

    def run(self, service: Service, rows: Sequence[WorkloadRow], warn: Warn) -> LabelSummary:
        """Generates the answers whose lengths the file lacks, and summarises the whole file."""
        labels = self.read_existing()
        prompts = {_prompt_key(row.messages): row for row in rows}
        jobs = self._missing_jobs(prompts, labels)
        total = len(prompts) * self.repeats
        finished: queue.SimpleQueue[tuple[_Job, RequestUpdate]] = queue.SimpleQueue()

        def on_update(job: _Job, _task_index: int, update: RequestUpdate) -> None:
            if update.result is not None:
                finished.put((job, update))

        # With twice as many requests as slots, a slot that frees up never stands empty.
        max_in_flight = 2 * service.bus.header.settings.slots
        in_flight = 0
        with (
            self.path.open("a") as file,
            tqdm(desc="Labelling", total=total, initial=total - len(jobs)) as progress,
        ):
            while jobs or in_flight:
                if jobs and in_flight < max_in_flight:
                    job = jobs.popleft()
                    try:
                        service.submit([self._task(service, job)], partial(on_update, job))
                        in_flight += 1
                    except RequestError as error:
                        warn(f"Line {job.row.line} is not labelled: {error}")
                        progress.update()
                else:
                    label = self._label(*finished.get())
                    labels.append(label)
                    print(json.dumps(label), file=file, flush=True)
                    in_flight -= 1
                    progress.update()
        return summarize_labels(labels)

    @property
    def _sampling(self) -> dict[str, Any]:
        defaults = SamplingParams()
        return {
            "temperature": self.temperature,
            "top_k": defaults.top_k,
            "top_p": defaults.top_p,
            "min_p": defaults.min_p,
            "max_tokens": self.max_tokens,
            "seed": self.seed,
        }

    def _was_made_alike(self, label: Label) -> bool:
        made_with = (label["labels_format"], label["model"], label["sampling"])
        return made_with == (LABELS_FORMAT, self.model, self._sampling)

    def _missing_jobs(self, prompts: dict[str, WorkloadRow], labels: list[Label]) -> deque[_Job]:
        """Lists the answers that are still to be generated, each with its sampling seed.

        A seed depends on the prompt and not on its position, so a resumed run gets the same ones.
        """
        done = {(_prompt_key(label["messages"]), label["repeat"]) for label in labels}
        return deque(
            _Job(row, repeat, seed=zlib.crc32(f"{self.seed} {repeat} {key}".encode()))
            for repeat in range(self.repeats)
            for key, row in prompts.items()
            if (key, repeat) not in done
        )

    def _task(self, service: Service, job: _Job) -> Task:
        return Task(
            tokens=service.catalog.find().codec.encode_chat(job.row.messages),
            prompt_summary=job.row.prompt_summary,
            sampling=SamplingParams(temperature=self.temperature, seed=job.seed),
            max_tokens=self.max_tokens,
            # A prefix cache hit changes how the prompt is chunked, which can change the answer.
            caller=Caller(cache_scope=None, origin="workload"),
        )

    def _label(self, job: _Job, update: RequestUpdate) -> Label:
        result = update.result
        assert result is not None
        if result.outcome != "completed":
            raise InferQueueError(
                f"Line {job.row.line} failed: {result.reason}. Run again to resume."
            )
        return {
            "labels_format": LABELS_FORMAT,
            "messages": job.row.messages,
            "repeat": job.repeat,
            "prompt_tokens": result.prompt_tokens,
            "output_tokens": result.output_tokens,
            "censored": result.reason != "stop",
            "model": self.model,
            "sampling": self._sampling,
        }


def summarize_labels(labels: Sequence[Label]) -> LabelSummary:
    """Counts the measured answers, and how well repeated answers to a prompt agree in length."""
    log_lengths = defaultdict(list)
    for label in sorted(labels, key=lambda label: label["repeat"]):
        log_lengths[_prompt_key(label["messages"])].append(np.log(label["output_tokens"]))
    repeated = [logs for logs in log_lengths.values() if len(logs) > 1]
    explainable = None
    if len(repeated) > 1:
        total_variance = np.var(np.concatenate(repeated), ddof=1)
        within_prompts = np.mean([np.var(logs, ddof=1) for logs in repeated])
        if total_variance > 0:
            explainable = max(0.0, float(1 - within_prompts / total_variance))
    return LabelSummary(
        source="real",
        prompts=len(log_lengths),
        labels=len(labels),
        censored=sum(label["censored"] for label in labels),
        repeat_tau=kendall_tau([logs[0] for logs in repeated], [logs[1] for logs in repeated]),
        explainable=explainable,
    )


def _prompt_key(messages: object) -> str:
    return json.dumps(messages, sort_keys=True)
