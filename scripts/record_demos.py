"""Records the bundled demos: real runs of the smallest starter model, with captions.

Usage: python -m scripts.record_demos [NAME...]

With no name it records them all. The captions are timed for an idle machine with two CPU cores.
"""

from __future__ import annotations

import queue
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import recordings
from iq_console.server import operator_command_types
from iq_console.server.lifecycle import Server
from iq_console.server.options import ServerOptions
from scheduler.backends.interface import EngineOptions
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

_SHORT, _MEDIUM, _LONG = built_in_prompts.by_answer_size().values()
_AGENTS = ("lint", "tests", "docs", "review", "deps", "triage")
_TURNS_PER_AGENT = 5
_TIMEOUT_S = 120.0


class Demo:
    """A server that is being recorded, with the steps that the demos' scripts have in common."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.service = server.service
        self.request_log = server.service.bus.request_log

    def caption(self, text: str) -> None:
        """Put a line of text in the replay's header, until the next caption."""
        self.service.publish_mark("caption", text)

    def send(
        self,
        rows: list[WorkloadRow],
        max_tokens: int,
        tenant: str = "local",
        service_class: str = "default",
    ) -> list[int]:
        """Submit prompts without waiting for their answers, and return the requests' ids."""
        codec = self.service.catalog.find().codec
        tasks = [
            Task(
                tokens=codec.encode_chat(row.messages),
                prompt_summary=row.prompt_summary,
                sampling=SamplingParams(seed=1),
                max_tokens=max_tokens,
                caller=Caller(tenant=tenant, service_class=service_class, origin="injected"),
            )
            for row in rows
        ]
        return self.service.submit(tasks)

    def chat(self, agent: str, messages: list[Message], output_tokens: int | None) -> str:
        """Run one turn of an agent's conversation, and return the answer."""
        task = Task(
            tokens=self.service.catalog.find().codec.encode_chat(messages),
            prompt_summary=PromptSummary.from_messages(messages),
            sampling=SamplingParams(seed=1, ignore_eos=True),
            max_tokens=output_tokens,
            caller=Caller(tenant=agent, origin="injected"),
            conversation=ConversationHints(key=agent),
        )
        updates = queue.SimpleQueue[RequestUpdate]()
        self.service.submit([task], lambda _, update: updates.put(update))
        while True:
            update = updates.get(timeout=_TIMEOUT_S)
            if update.result is not None:
                return update.text

    def wait_until(
        self, condition: Callable[[], object], meanwhile: Callable[[], object] = lambda: None
    ) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError("The run did not go as its captions say. Run the script again.")
            meanwhile()
            time.sleep(0.02)

    def finish(self, caption: str) -> None:
        """Wait for every request to end, and leave a last caption up for long enough to read."""
        self.wait_until(lambda: not self.service.in_flight)
        self.caption(caption)
        time.sleep(3)


@contextmanager
def recording_to(path: Path, settings: Settings) -> Iterator[Demo]:
    """Run a server that records to `path`, replacing any file there, until the block ends."""
    path.unlink(missing_ok=True)
    engine = EngineOptions(
        model=STARTER_MODELS[0], slots=settings.slots, kv_tokens=settings.kv_tokens
    )
    with tempfile.TemporaryDirectory() as state_dir:
        server = Server(
            ServerOptions(state_dir=Path(state_dir), engine=engine, settings=settings, record=path)
        )
        server.start()
        demo = Demo(server)
        try:
            demo.wait_until(lambda: server.service.ready)
            yield demo
        finally:
            server.send(operator_command_types.Stop(0))
            server.stopped.wait()


def record_blocked_fifo(path: Path) -> None:
    """Show head-of-line blocking under FIFO, and a switch to boost that clears it."""
    with recording_to(path, Settings(policy="fifo", slots=1)) as demo:
        demo.caption("One slot, under FIFO. Long requests arrive, and short ones just behind them.")
        rows = [*_LONG[:4], *_SHORT[:14]]
        demo.service.publish_mark("burst", f"burst of {len(rows)} mixed")
        demo.send(rows, 700)
        time.sleep(4)
        demo.caption("Each short request needs under a second, and waits for every long one.")
        time.sleep(4)
        demo.caption("Switch to boost: the long request is preempted, and the short ones clear.")
        demo.server.send(operator_command_types.SetPolicy("boost"))
        demo.wait_until(lambda: demo.service.in_flight <= 4)
        demo.caption("The long requests resume where they stopped. Nothing was lost.")
        demo.finish("All done. In the Timeline view, s shows this run beside FIFO.")


def record_starved_sejf(path: Path) -> None:
    """Show shortest-first starving a long request, and boost bounding such a request's wait."""
    with recording_to(path, Settings(policy="sejf", slots=1, dial=2.0)) as demo:
        short_prompts = cycle(_SHORT)

        def keep_busy() -> None:
            if demo.service.in_flight < 4:
                demo.send([next(short_prompts)], 48, "chat")

        def keep_busy_for(seconds: float) -> None:
            end = time.monotonic() + seconds
            demo.wait_until(lambda: time.monotonic() > end, keep_busy)

        demo.caption("Shortest first. Three clients ask short questions back to back.")
        keep_busy_for(3)
        (first,) = demo.send([_LONG[1]], 300, "chat")
        demo.caption(
            f"Long request #{first} arrives. There is always a shorter one, so it starves."
        )
        keep_busy_for(12)
        demo.server.send(operator_command_types.SetPolicy("boost"))
        demo.caption(f"Switch to boost: #{first} has waited past the window, so it runs at once.")
        demo.wait_until(lambda: first not in demo.request_log.live, keep_busy)
        keep_busy_for(1)

        (second,) = demo.send([_LONG[2]], 300, "chat")
        samples = [event for event in demo.server.take_events() or () if isinstance(event, Sample)]
        window_s = samples[-1].window_s
        demo.caption(
            f"Another, #{second}. Nothing that arrives {window_s:.1f} s later overtakes it."
        )
        demo.wait_until(lambda: second not in demo.request_log.live, keep_busy)
        demo.finish(f"#{second} started within the window, while short requests kept coming.")


def record_full_kv_cache(path: Path) -> None:
    """Show three tenants sharing a KV cache that is too small for them, by preemption."""
    with recording_to(path, Settings(slots=4, kv_tokens=512)) as demo:
        demo.caption(
            "Three tenants share a KV cache of only 512 tokens. The batch tenant fills it."
        )
        demo.send(_LONG[4:9], 220, "etl", "batch")
        time.sleep(4)
        demo.caption("The KV cache is full, so requests are preempted to host memory. None fails.")
        time.sleep(2)
        demo.caption("Interactive tenants arrive, and go first without shutting the batch out.")
        for number in range(8):
            demo.send([_SHORT[20 + number]], 60, "ide", "interactive")
            if number % 2:
                demo.send([_MEDIUM[number]], 150, "chat")
            time.sleep(1.5)
        demo.finish("Every request completed. The People view shows each tenant's share.")


def record_agents(path: Path) -> None:
    """Show the prefix cache serving six multi-turn agents, one of which rewrites its history."""
    with recording_to(path, Settings(slots=4, kv_tokens=2048)) as demo:
        rows = SyntheticAgents(
            len(_AGENTS), _TURNS_PER_AGENT, system_tokens=500, task_tokens=300, result_tokens=80
        ).rows(0)

        def run_agent(index: int) -> None:
            name = _AGENTS[index]
            messages: list[Message] = []
            for turn in range(_TURNS_PER_AGENT):
                row = rows[index * _TURNS_PER_AGENT + turn]
                messages += row.messages
                if index == 0 and turn == 3:
                    demo.caption(
                        f"{name} rewrites an early message, and the cache miss says where."
                    )
                    messages[2] = {"role": "assistant", "content": "(summarized)"}
                answer = demo.chat(name, messages, row.max_tokens)
                messages.append({"role": "assistant", "content": answer})
                time.sleep(1)

        demo.caption(
            "Six agents share a system prompt, which is computed once. See the Cache view."
        )
        with ThreadPoolExecutor(len(_AGENTS)) as pool:
            agents = [pool.submit(run_agent, index) for index in range(len(_AGENTS))]
            demo.wait_until(lambda: demo.request_log.totals["completed"] >= 8)
            demo.caption("They outgrow the KV cache. Prefixes go to host memory, and are restored.")
        for agent in agents:
            agent.result()
        demo.finish("Each turn computed only its new tokens, except the rewritten one.")


_RECORDERS = {
    "blocked-fifo": record_blocked_fifo,
    "starved-sejf": record_starved_sejf,
    "full-pool": record_full_kv_cache,
    "agents": record_agents,
}


def main(names: list[str]) -> None:
    for path in recordings.bundled():
        if not names or path.stem in names:
            _RECORDERS[path.stem](path)
            # llama.cpp logs the model's path, which would name the user who made the recording.
            path.write_text(path.read_text().replace(f"{Path.home()}/", "~/"))
            path.chmod(0o644)


if __name__ == "__main__":
    main(sys.argv[1:])
