"""Makes the bundled recordings: real runs of the small model, with captions."""

from __future__ import annotations

import queue
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import recordings
from iq_console.server import commands
from iq_console.server.lifecycle import Server
from iq_console.server.options import ServerOptions
from scheduler.backends.engine_factory import EngineOptions
from scheduler.core.events import Sample
from scheduler.core.settings import Settings
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.models.sources.pull import STARTER_MODELS
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.serving.requests.request_state import RequestUpdate
from scheduler.task import Caller, ConversationHints, SamplingParams, Task
from workloads.traffic import built_in_prompts
from workloads.traffic.synthetic_agents import SyntheticAgents
from workloads.workload_row import WorkloadRow

_AGENTS = ("lint", "tests", "docs", "review", "deps", "triage")
SHORT, MEDIUM, LONG = built_in_prompts.by_answer_size().values()


class Stage:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.service = server.service

    def caption(self, text: str) -> None:
        self.service.publish_mark("caption", text)

    def send(
        self, rows: list[WorkloadRow], cap: int, tenant: str = "local", kind: str = "default"
    ) -> list[int]:
        jobs = [
            Task(
                tokens=self.service.catalog.find().codec.encode_chat(row.messages),
                prompt_summary=row.prompt_summary,
                sampling=SamplingParams(seed=1),
                max_tokens=cap,
                caller=Caller(tenant=tenant, service_class=kind, origin="injected"),
            )
            for row in rows
        ]
        return self.service.submit(jobs)

    def until(
        self, condition: Callable[[], object], meanwhile: Callable[[], object] = lambda: None
    ) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError("The run did not go as its story says. Run the script again.")
            meanwhile()
            time.sleep(0.02)

    def finish(self, caption: str) -> None:
        self.until(lambda: not self.service.in_flight)
        self.caption(caption)
        time.sleep(3)


@contextmanager
def staged(path: Path, settings: Settings) -> Iterator[Stage]:
    path.unlink(missing_ok=True)
    engine = EngineOptions(
        model=STARTER_MODELS[0], slots=settings.slots, kv_tokens=settings.kv_tokens
    )
    with tempfile.TemporaryDirectory() as state:
        server = Server(
            ServerOptions(state_dir=Path(state), engine=engine, settings=settings, record=path)
        )
        server.start()
        stage = Stage(server)
        try:
            stage.until(lambda: server.service.ready)
            yield stage
        finally:
            server.send(commands.Stop(0))
            server.stopped.wait()


def blocked_fifo(path: Path) -> None:
    with staged(path, Settings(policy="fifo", slots=1)) as stage:
        stage.caption("One slot, under FIFO. Long jobs arrive, and short ones just behind them.")
        rows = [*LONG[:4], *SHORT[:14]]
        stage.service.publish_mark("burst", f"burst of {len(rows)} mixed")
        stage.send(rows, 700)
        time.sleep(4)
        stage.caption("Each short job needs a fraction of a second, and waits for every long one.")
        time.sleep(4)
        stage.caption("Switch to boost: the long job is paused, and the short ones clear.")
        stage.server.send(commands.SetPolicy("boost"))
        stage.until(lambda: stage.service.in_flight <= 4)
        stage.caption("The long jobs go on where they stopped. Nothing was lost.")
        stage.finish("All done. In the Timeline view, s sets it beside FIFO.")


def starved_sejf(path: Path) -> None:
    with staged(path, Settings(policy="sejf", slots=1, dial=2.0)) as stage:
        request_log = stage.service.bus.request_log
        upcoming = iter(SHORT * 100)

        def keep_busy() -> None:
            if stage.service.in_flight < 4:
                stage.send([next(upcoming)], 48, "chat")

        def traffic_for(seconds: float) -> None:
            end = time.monotonic() + seconds
            stage.until(lambda: time.monotonic() > end, keep_busy)

        stage.caption("Shortest first. Three clients ask short questions back to back.")
        traffic_for(3)
        (long,) = stage.send(LONG[1:2], 300, "chat")
        stage.caption(
            f"Long job #{long} arrives. There is always a shorter one, so it never starts."
        )
        traffic_for(12)
        stage.server.send(commands.SetPolicy("boost"))
        stage.caption(f"Switch to boost: #{long} has waited past the window, so it runs at once.")
        stage.until(lambda: long not in request_log.live, keep_busy)
        traffic_for(1)
        (long,) = stage.send(LONG[2:3], 300, "chat")
        window_s = [e.window_s for e in stage.server.take_events() or () if isinstance(e, Sample)][
            -1
        ]
        stage.caption(
            f"Another, #{long}. The window is {window_s:.1f} s: nothing later can pass it."
        )
        stage.until(lambda: long not in request_log.live, keep_busy)
        stage.finish(f"#{long} started within the window, while the short jobs kept coming.")


def full_pool(path: Path) -> None:
    with staged(path, Settings(slots=4, kv_tokens=512)) as stage:
        stage.caption("Three tenants share a pool of only 512 tokens. The batch tenant fills it.")
        stage.send(LONG[4:9], 220, "etl", "batch")
        time.sleep(4)
        stage.caption("The pool is full, so answers are paused to host memory. Nobody fails.")
        time.sleep(2)
        stage.caption("Interactive tenants arrive, and go first without shutting the batch out.")
        for i in range(8):
            stage.send([SHORT[20 + i]], 60, "ide", "interactive")
            stage.send([MEDIUM[i]] * (i % 2), 150, "chat")
            time.sleep(1.5)
        stage.finish("Every request completed. The People view shows each tenant's share.")


def agents(path: Path) -> None:
    with staged(path, Settings(slots=4, kv_tokens=2048)) as stage:
        codec = stage.service.catalog.find().codec
        request_log = stage.service.bus.request_log
        rows = SyntheticAgents(
            len(_AGENTS), 5, system_tokens=500, task_tokens=300, result_tokens=80
        ).rows(0)

        def work(name: str, turns: list[WorkloadRow]) -> None:
            messages: list[Message] = []
            for number, row in enumerate(turns):
                messages += row.messages
                if name == _AGENTS[0] and number == 3:
                    stage.caption(f"{name} rewrites an early message, and the miss says where.")
                    messages[2] = {"role": "assistant", "content": "(summarized)"}
                task = Task(
                    tokens=codec.encode_chat(messages),
                    prompt_summary=PromptSummary.from_messages(messages),
                    sampling=SamplingParams(seed=1, ignore_eos=True),
                    max_tokens=row.max_tokens,
                    caller=Caller(tenant=name, origin="injected"),
                    conversation=ConversationHints(key=name),
                )
                updates = queue.SimpleQueue[RequestUpdate]()
                stage.service.submit([task], partial(_pass_on, updates))
                while (update := updates.get(timeout=120)).result is None:
                    pass
                messages.append({"role": "assistant", "content": update.text})
                time.sleep(1)

        stage.caption("Six agents share a system prompt, which is read once. See the Cache view.")
        with ThreadPoolExecutor(len(_AGENTS)) as pool:
            done = [pool.submit(work, n, rows[5 * i : 5 * i + 5]) for i, n in enumerate(_AGENTS)]
            stage.until(lambda: request_log.totals["completed"] >= 8)
            stage.caption("They outgrow the pool. What leaves goes to host memory, and comes back.")
        for one in done:
            one.result()
        stage.finish("Each turn read only what was new, but for the one that was rewritten.")


def _pass_on(updates: queue.SimpleQueue[RequestUpdate], _: int, update: RequestUpdate) -> None:
    updates.put(update)


if __name__ == "__main__":
    for story, target in zip(
        (blocked_fifo, starved_sejf, full_pool, agents), recordings.bundled(), strict=True
    ):
        if target.stem in (sys.argv[1:] or [target.stem]):
            story(target)
            target.chmod(0o644)
