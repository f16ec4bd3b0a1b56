"""The answers to one HTTP request, carried from the runtime to the event loop."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from iq_console.api.access import Caller
from iq_console.api.dialects.openai.conversation import Prompt
from iq_console.api.errors import error_of
from iq_console.api.reading import Listening
from scheduler.backends.engine import Logprob
from scheduler.models.chat.parts import Part
from scheduler.serving.job import Job, Result, Update
from scheduler.serving.runtime import Runtime


@dataclass(frozen=True)
class Delta:
    """What one answer has gained. The last has a `finish`."""

    index: int
    parts: Sequence[Part]
    logprobs: Sequence[Logprob]
    finish: str | None


class Generation:
    """What waits unread is bounded by the ceiling on an answer's length."""

    def __init__(
        self, runtime: Runtime, caller: Caller, prompts: Sequence[Prompt], n: int, id_prefix: str
    ) -> None:
        self.id = id_prefix + secrets.token_hex(12)
        self.created = int(time.time())
        self.model = runtime.engine.info.name
        self.pieces = runtime.engine.codec.pieces
        self.caller = caller
        self.prompts = [prompt for prompt in prompts for _ in range(n)]
        self.request_ids: list[int] = []
        self.results: dict[int, Result] = {}
        self._runtime, self._n = runtime, n
        self._readings = [Listening(p, runtime.engine.codec.chat) for p in self.prompts]
        self._loop = asyncio.get_running_loop()
        self._updates: deque[tuple[int, Update]] = deque()
        self._arrived = asyncio.Event()

    def jobs(self, cap: int | None, streams: bool) -> list[Job]:
        caller, jobs = self.caller, []
        for index, prompt in enumerate(self.prompts):
            seed, tokens = prompt.sampling.seed, prompt.tokens
            jobs.append(
                Job(
                    tokens=tokens,
                    question=replace(
                        prompt.question, prompt_tokens=len(tokens), tenant=caller.tenant
                    ),
                    sampling=replace(
                        prompt.sampling, seed=None if seed is None else seed + index % self._n
                    ),
                    max_tokens=cap,
                    tenant=caller.tenant,
                    service_class=caller.service_class,
                    weight=caller.weight,
                    cache_scope=caller.cache_scope,
                    origin="api",
                    text=prompt.question.text,
                    streams=streams,
                    marked=prompt.stage is not None,
                    listener=partial(self._from_worker, index),
                )
            )
        return jobs

    async def start(self, jobs: Sequence[Job]) -> None:
        """Returns once every answer is in the queue, and raises if any was refused."""
        self.request_ids = self._runtime.submit_all(jobs)
        self.caller.allowance.begin(len(jobs), sum(len(job.tokens) for job in jobs))
        while len({index for index, _ in self._updates}) < len(jobs):
            await self._wait()
        for result in self.results.values():
            if result.outcome != "completed":
                raise error_of(result)

    def cancel(self, reason: str) -> None:
        for index, id in enumerate(self.request_ids):
            if index not in self.results:
                self._runtime.cancel(id, reason)

    def _from_worker(self, index: int, update: Update) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._receive, index, update)

    def _receive(self, index: int, update: Update) -> None:
        if index in self.results:
            return
        if (result := update.result) is not None:
            self.results[index] = result
            served = result.service_s > 0
            self.caller.allowance.end(result.output_tokens if served else -result.prompt_tokens)
        self._updates.append((index, update))
        self._arrived.set()

    async def _wait(self) -> None:
        await self._arrived.wait()
        self._arrived.clear()

    async def deltas(self) -> AsyncIterator[Delta]:
        while self._updates or len(self.results) < len(self.prompts):
            if not self._updates:
                await self._wait()
                continue
            index, update = self._updates.popleft()
            result, finish = update.result, None
            if result is not None and result.outcome != "completed":
                raise error_of(result)
            reading = self._readings[index]
            parts = await reading.parts(update.text, result.reason if result else None)
            if result is not None:
                called = reading.calls and result.reason == "stop"
                finish = "tool_calls" if called else result.reason
            if parts or update.logprobs or finish:
                yield Delta(index, parts, update.logprobs, finish)

    def counts(self) -> tuple[int, int, int]:
        """Prompt, cached and output tokens. A prompt counts once, however many answers it has."""
        firsts = [result for index, result in self.results.items() if index % self._n == 0]
        return (
            sum(result.prompt_tokens for result in firsts),
            sum(result.cached_tokens for result in firsts),
            sum(result.output_tokens for result in self.results.values()),
        )

    def usage(self) -> dict[str, Any]:
        prompt, cached, output = self.counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def timing(self) -> dict[str, Any]:
        """Of the answer that ended last."""
        result = max(self.results.values(), key=lambda result: result.wait_s + result.service_s)
        return {
            "request_id": self.id,
            "source": self._runtime.engine.source,
            "wait_s": round(result.wait_s, 4),
            "service_s": round(result.service_s, 4),
        }
