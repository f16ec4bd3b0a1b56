"""Sends rows to a live service: a burst, steady traffic, or a workload at its own times."""

from __future__ import annotations

import heapq
import itertools
import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import msgspec

from scheduler.core.events import Origin
from scheduler.errors import InferQueueError, RequestError
from scheduler.serving.requests.request_state import RequestUpdate
from scheduler.serving.service import Service
from scheduler.task import Caller, ConversationHints, Task
from workloads.traffic import built_in_prompts
from workloads.traffic.send_schedule import TrafficSpec, build_schedule
from workloads.traffic.synthetic_agents import text_for_blocks
from workloads.workload_row import WorkloadRow, user_turn

_FILLER = "Filler text stands in for a prompt that the trace does not hold, one word after another."
_FILLER_PROMPT_TOKENS = 32
_MOCK_TOKENS = {"short": 10, "medium": 110, "long": 420}


class LoadGenerator:
    """Its own thread tokenizes and keeps time, so neither the screen nor the worker does."""

    def __init__(self, service: Service, seed: int = 0) -> None:
        self._pending = 0  # requests of a workload that have yet to be sent
        self._last_burst: list[Task] = []
        self._service = service
        self._random = random.Random(seed)
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._changed = threading.Condition()
        self._steady_epoch = 0
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="driver", daemon=True)
        self._thread.start()

    @property
    def workload_sent(self) -> bool:
        """Whether its workload has all been sent."""
        return not self._pending

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(5)

    def send_typed_prompt(self, text: str) -> None:
        self._after(0, lambda: self._send([WorkloadRow(messages=user_turn(text))], "typed"))

    def send_burst(
        self,
        count: int,
        mix: built_in_prompts.PromptMix = "mixed",
        rows: Sequence[WorkloadRow] = (),
    ) -> None:
        """From `rows` if there are any, and otherwise from the built-in prompts."""

        def send() -> None:
            own = self._random.sample(rows, len(rows))
            chosen = list(itertools.islice(itertools.cycle(own), count))
            chosen = chosen or built_in_prompts.draw(count, mix, self._random)
            self._last_burst = self._send(chosen, "injected")

        self._after(0, send)

    def repeat_burst(self) -> int:
        """The same prompts with the same seeds. Returns how many."""
        if not self._last_burst:
            raise InferQueueError("There has been no burst to repeat. Press b first.")
        return len(self._service.submit(self._last_burst))

    def set_steady_rate(self, rate_per_s: float) -> None:
        """Poisson arrivals of built-in prompts, until the next call. A rate of 0 stops them."""
        self._steady_epoch = epoch = self._steady_epoch + 1

        def arrive() -> None:
            if epoch == self._steady_epoch:
                self._send(built_in_prompts.draw(1, "mixed", self._random), "injected")
                self._after(self._random.expovariate(rate_per_s), arrive)

        if rate_per_s > 0:
            self._after(0, arrive)

    def play_workload(self, rows: Sequence[WorkloadRow], traffic: TrafficSpec, seed: int) -> None:
        plan = build_schedule(rows, traffic, seed)
        self._pending += len(plan)

        def send(steps: list[int], first: WorkloadRow | None = None) -> None:
            tasks: list[Task] = []
            chats = {}
            leaving = {}
            for step in steps:
                row = first or rows[plan[step][0]]
                continues = step + 1 < len(plan) and plan[step + 1][2] is not None
                refused = row.early_exit is not None and row.early_exit.outcome == "rejected"
                if not refused and (task := self._task(row, "workload")):
                    if row.early_exit is not None:
                        leaving[len(tasks)] = row.early_exit.after_s
                    if continues:
                        chats[len(tasks)] = step, row
                    tasks.append(task)
                elif continues:
                    follow(step, row, "")
            ids = self._service.submit(tasks, partial(answered, chats))
            for index, after_s in leaving.items():
                self._after(after_s, partial(self._service.cancel, ids[index], "client"))
            self._pending -= len(steps)

        def answered(
            chats: dict[int, tuple[int, WorkloadRow]], index: int, update: RequestUpdate
        ) -> None:
            if update.result is not None and index in chats:
                follow(*chats[index], update.text)

        def follow(step: int, row: WorkloadRow, answer: str) -> None:
            position, _, think_s = plan[step + 1]
            following = rows[position]
            history = [*row.messages, {"role": "assistant", "content": answer}]
            if following.blocks is None:
                following = replace(following, messages=[*history, following.messages[-1]])
            self._after(think_s or 0.0, partial(send, [step + 1], following))

        firsts = sorted(
            (at_s, step) for step, (_, at_s, think_s) in enumerate(plan) if think_s is None
        )
        for at_s, together in itertools.groupby(firsts, key=lambda first: first[0]):
            self._after(at_s, partial(send, [step for _, step in together]))

    def _send(self, rows: Sequence[WorkloadRow], origin: Origin) -> list[Task]:
        tasks = [task for row in rows if (task := self._task(row, origin))]
        self._service.submit(tasks)
        return tasks

    def _task(self, row: WorkloadRow, origin: Origin) -> Task | None:
        if row.inputs:
            return None  # a recording keeps none of their text
        catalog = self._service.catalog
        question = row.prompt_summary
        forced = None if row.messages else max(1, row.output_tokens or 1)
        if self._service.bus.header.source == "mock":
            forced = forced or row.output_tokens or self._mock_tokens(row)
        try:
            # A file may name models of another server's.
            served_model = catalog.find(row.model if catalog.has_model(row.model) else "")
            codec = served_model.codec
            if row.messages:
                tokens = codec.encode_chat(row.messages)
            elif row.blocks is not None:
                tokens = codec.encode(text_for_blocks(row, salt=0))[: row.prompt_length]
            else:
                count = max(1, row.prompt_tokens or _FILLER_PROMPT_TOKENS)
                tokens = self._random.choices(codec.encode(_FILLER), k=count)
            task = Task(
                model=served_model.name,
                model_version=served_model.version,
                tokens=tokens,
                prompt_summary=replace(question, prompt_tokens=len(tokens)),
                sampling=msgspec.structs.replace(
                    codec.default_sampling, seed=self._random.getrandbits(31), forced_tokens=forced
                ),
                max_tokens=row.max_tokens,
                conversation=ConversationHints(
                    key=row.conversation and f"{row.cache_scope} {row.conversation}"
                ),
                caller=Caller(
                    tenant=row.tenant,
                    service_class=row.service_class,
                    weight=row.weight,
                    origin=origin,
                ),
            )
            self._service.validate_prompt(task)
        except RequestError as error:
            self._service.bus.log("error", f"Line {row.line}: {error}" if row.line else str(error))
            return None
        return task

    def _mock_tokens(self, row: WorkloadRow) -> int | None:
        """So that a built-in prompt's mock answer is about as long as the prompt asks."""
        for size, rows in built_in_prompts.by_answer_size().items():
            if row in rows:
                return 1 + round(_MOCK_TOKENS[size] * self._random.lognormvariate(0, 0.4))
        return None

    def _after(self, delay_s: float, action: Callable[[], object]) -> None:
        with self._changed:
            heapq.heappush(self._timers, (time.monotonic() + delay_s, next(self._order), action))
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                wait_s = self._timers[0][0] - time.monotonic() if self._timers else 3600.0
                if self._closed:
                    return
                if wait_s > 0:
                    self._changed.wait(min(wait_s, 3600.0))
                    continue
                action = heapq.heappop(self._timers)[2]
            action()
