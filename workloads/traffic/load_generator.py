"""Submits test traffic to the server in this process: bursts, a steady rate, or a workload file."""

from __future__ import annotations

import heapq
import itertools
import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec

from scheduler.backends.interface import Codec
from scheduler.core.events import Origin
from scheduler.errors import InferQueueError, RequestError
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.requests.request_state import RequestUpdate
from scheduler.serving.service import Service
from scheduler.serving.upstream.forwarded_task import forwarded_task
from scheduler.task import Caller, ConversationHints, Task
from scheduler.upstream.answer_reader import AnswerReader
from scheduler.upstream.request_facts import describe
from scheduler.upstream.routes import find_route
from workloads.traffic import built_in_prompts
from workloads.traffic.built_in_prompts import PromptMix
from workloads.traffic.send_schedule import ScheduledRequest, TrafficSpec, build_schedule
from workloads.traffic.synthetic_agents import filler_text, text_for_blocks
from workloads.workload_row import WorkloadRow, user_turn

# A row that has only token counts gets a prompt of tokens drawn from this sentence.
_FILLER = "Filler text stands in for a prompt that the trace does not hold, one word after another."
# Such a prompt is this long if the row does not give a length either.
_FILLER_PROMPT_TOKENS = 32
# The mock engine's answer to a built-in prompt is about this long, by the size that it asks for.
_MOCK_ANSWER_TOKENS = {"short": 10, "medium": 110, "long": 420}
# The timer thread sleeps for at most this long, since a far-off time would overflow its wait.
_MAX_SLEEP_S = 3600.0


class LoadGenerator:
    """Submits test traffic straight to the scheduler, from the terminal UI or a `--workload` file.

    Its methods return at once. A thread of its own keeps time and tokenizes the prompts, so that
    neither the UI nor the engine's thread has to.
    """

    def __init__(self, service: Service, seed: int = 0) -> None:
        self._service = service
        self._random = random.Random(seed)
        self._timer = _TimerThread()
        self._unsent = 0  # The requests of a workload that have yet to be sent.
        self._last_burst: list[Task] = []
        self._steady_version = 0  # Each change of rate stops the arrivals of the rate before.

    @property
    def workload_sent(self) -> bool:
        """Whether every request of the workload has been sent."""
        return not self._unsent

    def close(self) -> None:
        self._timer.close()

    def send_typed_prompt(self, text: str) -> None:
        self._timer.after(0, partial(self._send, [WorkloadRow(messages=user_turn(text))], "typed"))

    def send_burst(
        self, count: int, mix: PromptMix = "mixed", rows: Sequence[WorkloadRow] = ()
    ) -> None:
        """Submits `count` test requests at once, chosen at random from a workload file's `rows`.

        With no rows, it uses the built-in prompts of the kind that `mix` names.
        """

        def send() -> None:
            shuffled = self._random.sample(rows, len(rows))
            chosen = list(itertools.islice(itertools.cycle(shuffled), count))
            chosen = chosen or built_in_prompts.draw(count, mix, self._random)
            self._last_burst = self._send(chosen, "injected")

        self._timer.after(0, send)

    def repeat_burst(self) -> int:
        """Submits the last burst of test requests again, with the same sampling seeds.

        It returns the number of requests, or raises `InferQueueError` if there has been no burst.
        """
        if not self._last_burst:
            raise InferQueueError("There has been no burst to repeat. Press b first.")
        return len(self._service.submit(self._last_burst))

    def set_steady_rate(self, rate_per_s: float) -> None:
        """Sends built-in prompts as Poisson arrivals, until the next call. A rate of 0 stops."""
        self._steady_version += 1
        version = self._steady_version

        def arrive() -> None:
            if version == self._steady_version:
                self._send(built_in_prompts.draw(1, "mixed", self._random), "injected")
                self._timer.after(self._random.expovariate(rate_per_s), arrive)

        if rate_per_s > 0:
            self._timer.after(0, arrive)

    def play_workload(self, rows: Sequence[WorkloadRow], traffic: TrafficSpec, seed: int) -> None:
        """Schedules a workload's requests to be submitted, and returns at once.

        A conversation's first request is sent at its arrival time. Each later one waits for the
        answer to the one before.
        """
        schedule = build_schedule(rows, traffic, seed)
        self._unsent += len(schedule)
        turns_by_time: dict[float, list[_Turn]] = {}
        for index, request in enumerate(schedule):
            if not request.is_follow_up:
                turn = _Turn(rows, schedule, index, rows[request.row_index])
                turns_by_time.setdefault(request.arrival_s, []).append(turn)
        # Requests with the same time are submitted together, so that they are ranked together.
        for arrival_s in sorted(turns_by_time):
            self._timer.after(arrival_s, partial(self._send_turns, turns_by_time[arrival_s]))

    def _send_turns(self, turns: list[_Turn]) -> None:
        """Submits workload requests that have the same arrival time, in one call.

        When an answer ends, the next request of its conversation is scheduled. A request that was
        cancelled in a recorded workload is cancelled again after the same delay.
        """
        sent: list[_Turn] = []
        tasks: list[Task] = []
        for turn in turns:
            early_exit = turn.row.early_exit
            was_rejected = early_exit is not None and early_exit.outcome == "rejected"
            task = None if was_rejected else self._make_task(turn.row, "workload")
            if task is None:
                self._schedule_next_turn(turn, answer="")
            else:
                sent.append(turn)
                tasks.append(task)

        readers = {
            index: AnswerReader(task.forwarded, "other", task.model, "", "text/event-stream")
            for index, task in enumerate(tasks)
            if task.forwarded
        }

        def on_update(task_index: int, update: RequestUpdate) -> None:
            reader = readers.get(task_index)
            if reader and update.forwarded:
                reader.feed(update.forwarded.body)
            if update.result is not None:
                answer = reader.take_text() if reader else update.text
                self._schedule_next_turn(sent[task_index], answer)

        request_ids = self._service.submit(tasks, on_update)
        for index, turn in enumerate(sent):
            early_exit = turn.row.early_exit
            if early_exit:  # Its client left in the recording, so it leaves.
                cancel = partial(self._service.cancel, request_ids[index], "client")
                self._timer.after(early_exit.after_s, cancel)
        self._unsent -= len(turns)

    def _schedule_next_turn(self, turn: _Turn, answer: str) -> None:
        following = turn.next_turn(answer)
        if following:
            think_s = following.schedule[following.position].think_s
            self._timer.after(think_s or 0.0, partial(self._send_turns, [following]))

    def _send(self, rows: Sequence[WorkloadRow], origin: Origin) -> list[Task]:
        made = (self._make_task(row, origin) for row in rows)
        tasks = [task for task in made if task is not None]
        self._service.submit(tasks)
        return tasks

    def _make_task(self, row: WorkloadRow, origin: Origin) -> Task | None:
        """Tokenizes a workload's request for the scheduler, or returns None if it cannot run."""
        if row.inputs:
            return None  # A recording does not keep the texts of an embedding request.
        catalog = self._service.catalog
        caller = Caller(
            tenant=row.tenant, service_class=row.service_class, weight=row.weight, origin=origin
        )
        key = f"{row.cache_scope} {row.conversation}" if row.conversation else ""
        try:
            # A file may name another server's models. Those rows go to the default model.
            model = catalog.find(row.model if catalog.has_model(row.model) else "")
            make_task = self._upstream_task if model.upstreams else self._local_task
            task = make_task(row, model, caller)
            task = msgspec.structs.replace(task, conversation=ConversationHints(key=key))
            self._service.validate_prompt(task)
        except RequestError as error:
            self._service.bus.log("error", f"Line {row.line}: {error}" if row.line else str(error))
            return None
        return task

    def _local_task(self, row: WorkloadRow, model: ServedModel, caller: Caller) -> Task:
        forced_tokens = self._forced_tokens(row)
        tokens = self._prompt_tokens(row, model.codec)
        sampling = msgspec.structs.replace(
            model.codec.default_sampling,
            seed=self._random.getrandbits(31),
            forced_tokens=forced_tokens,
        )
        return Task(
            model=model.name,
            model_version=model.version,
            tokens=tokens,
            prompt_summary=replace(row.prompt_summary, prompt_tokens=len(tokens)),
            sampling=sampling,
            max_tokens=row.max_tokens,
            caller=caller,
        )

    def _upstream_task(self, row: WorkloadRow, model: ServedModel, caller: Caller) -> Task:
        """Returns a row as a streamed chat completion, which every kind of upstream has.

        An upstream forces a length only by its limit, so the scheduler knows such a length too.
        """
        seed = self._random.getrandbits(31)
        body = {"messages": row.messages, "seed": seed, "stream": True}
        limits = [row.max_tokens, self._service.max_output_tokens]
        if not row.messages:
            if row.blocks is None:
                text = filler_text(seed, row.prompt_tokens or _FILLER_PROMPT_TOKENS)
            else:
                text = text_for_blocks(row, salt=0)
            body |= {"messages": user_turn(text), "ignore_eos": True}
            limits.append(row.output_tokens or 1)
        if any(limits):
            body["max_tokens"] = min(filter(None, limits))
        route = find_route("/v1/chat/completions")
        assert route is not None
        fields = {name: msgspec.json.encode(value) for name, value in body.items()}
        return forwarded_task(route, fields, describe(route, fields), model, caller)

    def _prompt_tokens(self, row: WorkloadRow, codec: Codec) -> list[int]:
        if row.messages:
            return codec.encode_chat(row.messages)
        if row.blocks is not None:
            return codec.encode(text_for_blocks(row, salt=0))[: row.prompt_length]
        count = max(1, row.prompt_tokens or _FILLER_PROMPT_TOKENS)
        return self._random.choices(codec.encode(_FILLER), k=count)

    def _forced_tokens(self, row: WorkloadRow) -> int | None:
        """Returns how many tokens a test request must generate, or None to let the model decide.

        A length is forced where there is no natural one: for a row with no messages, whose prompt
        is filler text, and on the mock engine.
        """
        if not row.messages:
            return max(1, row.output_tokens or 1)
        if self._service.bus.header.source != "mock":
            return None
        if row.output_tokens:
            return row.output_tokens
        for size, rows in built_in_prompts.by_answer_size().items():
            if row in rows:
                return 1 + round(_MOCK_ANSWER_TOKENS[size] * self._random.lognormvariate(0, 0.4))
        return None


class _Turn(NamedTuple):
    """One request of a workload being played, with its place in the workload's list of requests.

    That place is how the next request of the same conversation is found.
    """

    rows: Sequence[WorkloadRow]
    schedule: Sequence[ScheduledRequest]
    position: int  # Its index in the schedule.
    row: WorkloadRow  # Its row, with the conversation so far in the messages.

    def next_turn(self, answer: str) -> _Turn | None:
        """Returns the conversation's next request, or None if this request was its last.

        `answer` is the model's reply to this request, and is added to the next one's chat history.
        """
        position = self.position + 1
        if position == len(self.schedule) or not self.schedule[position].is_follow_up:
            return None
        row = self.rows[self.schedule[position].row_index]
        if row.blocks is None:
            history = [*self.row.messages, {"role": "assistant", "content": answer}]
            row = replace(row, messages=[*history, row.messages[-1]])
        return self._replace(position=position, row=row)


class _TimerThread:
    """Runs actions on one thread, each after its delay. Actions that are due run in order."""

    def __init__(self) -> None:
        self._due: list[tuple[float, int, Callable[[], object]]] = []  # This is a heap.
        self._order = itertools.count()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="load-generator", daemon=True)
        self._thread.start()

    def after(self, delay_s: float, action: Callable[[], object]) -> None:
        with self._changed:
            heapq.heappush(self._due, (time.monotonic() + delay_s, next(self._order), action))
            self._changed.notify()

    def close(self) -> None:
        """Drops the actions that are not yet due, and waits briefly for the thread to end."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(5)

    def _run(self) -> None:
        while action := self._wait_for_action():
            action()

    def _wait_for_action(self) -> Callable[[], object] | None:
        with self._changed:
            while not self._closed:
                wait_s = self._due[0][0] - time.monotonic() if self._due else _MAX_SLEEP_S
                if wait_s <= 0:
                    _, _, action = heapq.heappop(self._due)
                    return action
                self._changed.wait(min(wait_s, _MAX_SLEEP_S))
        return None
