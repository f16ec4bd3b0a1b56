"""Drives any OpenAI-compatible server with open-loop traffic, and times it from outside."""

from __future__ import annotations

import json
import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import anyio
import httpx
from msgspec import Struct

from scheduler.core.events import Outcome
from scheduler.errors import InferQueueError
from scheduler.telemetry.stats.percentiles import Percentiles
from workloads.traffic.send_schedule import TrafficSpec, build_schedule, repeat_numbers
from workloads.traffic.synthetic_agents import text_for_blocks
from workloads.workload_row import WorkloadRow, user_turn


@dataclass
class RequestTiming:
    """One request as its client saw it. Times are seconds since the run began."""

    due_s: float
    outcome: Outcome = "failed"
    ended_s: float = 0.0
    chunks_s: list[float] = field(default_factory=list)
    tokens: int = 0
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    follows: bool = False  # it is the next turn of the one before it


class BenchResult(Struct, frozen=True):
    """Times count from when a request was due, so a slow client cannot hide a slow server."""

    source: str
    offered: int
    completed: int
    rejected: int
    cancelled: int
    timed_out: int
    failed: int
    latency: Percentiles
    ttft: Percentiles
    gap: Percentiles  # between chunks of text, of which one may hold several tokens
    last_answer_s: float
    tokens: int
    tokens_per_s: float
    conversation: Percentiles  # from a first turn's being due to the last one's end, of whole ones
    prompt_tokens: int  # these two as the server says
    cached_tokens: int


def summarize_timings(exchanges: Sequence[RequestTiming], source: str) -> BenchResult:
    counts = Counter(exchange.outcome for exchange in exchanges)
    done = [exchange for exchange in exchanges if exchange.outcome == "completed"]
    last_s = max(e.ended_s for e in exchanges) - min(e.due_s for e in exchanges)
    tokens = sum(exchange.tokens for exchange in done)
    firsts = [i for i, exchange in enumerate(exchanges) if not exchange.follows]
    chats = (exchanges[a:b] for a, b in pairwise([*firsts, len(exchanges)]))
    whole = [chat for chat in chats if all(e.outcome == "completed" for e in chat)]
    return BenchResult(
        source,
        len(exchanges),
        counts["completed"],
        counts["rejected"],
        counts["cancelled"],
        counts["timed_out"],
        counts["failed"],
        Percentiles.from_values([e.ended_s - e.due_s for e in done]),
        Percentiles.from_values([e.chunks_s[0] - e.due_s for e in done if e.chunks_s]),
        Percentiles.from_values([b - a for e in done for a, b in pairwise(e.chunks_s)]),
        last_s,
        tokens,
        tokens / last_s if last_s > 0 else 0.0,
        Percentiles.from_values([chat[-1].ended_s - chat[0].due_s for chat in whole]),
        sum(exchange.prompt_tokens for exchange in done),
        sum(exchange.cached_tokens for exchange in done),
    )


def _refusal(status: int, body: bytes) -> Outcome:
    if b"queue_timeout" in body or status in (408, 504):
        return "timed_out"
    if b'"cancelled"' in body:
        return "cancelled"
    return "rejected" if 400 <= status < 500 or status == 503 else "failed"


@dataclass(frozen=True)
class BenchTarget:
    url: str
    api_key: str | None = None
    model: str | None = None
    max_tokens: int | None = None
    ignore_eos: bool = False
    timeout_s: float = 600.0
    stop: str | None = None

    def run(self, rows: Sequence[WorkloadRow], traffic: TrafficSpec, seed: int) -> BenchResult:
        exchanges, source = anyio.run(self.send_all, rows, traffic, seed)
        return summarize_timings(exchanges, source)

    async def send_all(
        self, rows: Sequence[WorkloadRow], traffic: TrafficSpec, seed: int
    ) -> tuple[list[RequestTiming], str]:
        plan = build_schedule(rows, traffic, seed)
        exchanges = [RequestTiming(at_s, follows=think_s is not None) for _, at_s, think_s in plan]
        firsts = [step for step, exchange in enumerate(exchanges) if not exchange.follows]
        later = deque(step for step in firsts if plan[step][1] == math.inf)
        plays = repeat_numbers(plan)
        async with self._client() as client:
            model, source = await self._identify(client)
            began = time.perf_counter()

            async def chat(step: int) -> None:
                history: list[Any] = []
                while True:
                    row = rows[plan[step][0]]
                    exchange = exchanges[step]
                    await anyio.sleep(max(0.0, began + exchange.due_s - time.perf_counter()))
                    salt = seed, plays[step]  # a row that comes again must not find itself cached
                    body = self._body(row, history, model, seed * 1_000_003 + step, salt)
                    await self._send(client, body, exchange, began)
                    step += 1
                    history = [*body["messages"], {"role": "assistant", "content": exchange.text}]
                    if step == len(plan) or (think_s := plan[step][2]) is None:
                        if not later:
                            return
                        step = later.popleft()
                        history = []
                        think_s = 0.0
                    exchanges[step].due_s = exchange.ended_s + think_s

            async with anyio.create_task_group() as tasks:
                for step in firsts:
                    if plan[step][1] < math.inf:
                        tasks.start_soon(chat, step)
        return exchanges, source

    def _client(self) -> httpx.AsyncClient:
        try:
            return httpx.AsyncClient(
                base_url=self.url.rstrip("/").removesuffix("/v1"),
                headers={"authorization": f"Bearer {self.api_key}"} if self.api_key else {},
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                timeout=None,
                trust_env=False,
            )
        except (httpx.InvalidURL, UnicodeError):
            raise InferQueueError("The URL or the API key cannot be sent. Check both.") from None

    async def _identify(self, client: httpx.AsyncClient) -> tuple[str, str]:
        try:
            served_model = (await client.get("/v1/models", timeout=10)).raise_for_status().json()
            generating = [
                m for m in served_model["data"] if m.get("kind") not in ("embeds", "reranks")
            ]
            model = self.model or generating[0]["id"]
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            cause = str(error).splitlines()[0] if str(error) else type(error).__name__
            raise InferQueueError(
                "No OpenAI-compatible server answers at "
                f"{client.base_url.copy_with(userinfo=b'')} ({cause}). "
                "Give a URL like http://127.0.0.1:8765, and --api-key if it needs one."
            ) from None
        return model, "mock" if served_model["data"] and served_model["data"][0][
            "id"
        ] == "mock" else "real"

    def _body(
        self, row: WorkloadRow, history: list[Any], model: str, seed: int, salt: object
    ) -> dict[str, Any]:
        forced = not row.messages
        if row.blocks is not None:  # its prompt is whole
            messages = list(row.messages) if row.messages else user_turn(text_for_blocks(row, salt))
        elif history:
            messages = [*history, row.messages[-1]]
        else:
            messages = list(
                row.messages or user_turn(f"{seed}" + " word" * (row.prompt_tokens or 1))
            )
        caps = (self.max_tokens, row.max_tokens, max(1, row.output_tokens or 1) if forced else None)
        body = {
            "model": model,
            "messages": messages,
            "max_tokens": min(filter(None, caps), default=None),
            "ignore_eos": forced or self.ignore_eos or None,
            "stop": self.stop,
            "seed": seed % 2**31,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return {name: value for name, value in body.items() if value is not None}

    async def _send(
        self, client: httpx.AsyncClient, body: Any, exchange: RequestTiming, began: float
    ) -> None:
        try:
            with anyio.fail_after(self.timeout_s):
                async with client.stream("POST", "/v1/chat/completions", json=body) as response:
                    if response.status_code != 200:
                        exchange.outcome = _refusal(response.status_code, await response.aread())
                        return
                    async for line in response.aiter_lines():
                        if line.startswith("data:") and line[5:].strip() != "[DONE]":
                            _note(exchange, line[5:], time.perf_counter() - began)
        except TimeoutError:
            exchange.outcome = "timed_out"
        except (httpx.HTTPError, ValueError, AttributeError, LookupError, TypeError):
            exchange.outcome = "failed"
        finally:
            exchange.ended_s = time.perf_counter() - began


def _note(exchange: RequestTiming, data: str, now: float) -> None:
    chunk = json.loads(data)
    if chunk.get("error"):
        exchange.outcome = _refusal(500, data.encode())
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        if text := delta.get("content") or delta.get("reasoning_content"):
            exchange.chunks_s.append(now)
            exchange.text += text
            exchange.tokens += 1  # until usage says better
        if choice.get("finish_reason"):
            exchange.outcome = "completed"
    if usage := chunk.get("usage"):
        exchange.tokens = int(usage["completion_tokens"])
        exchange.prompt_tokens = int(usage.get("prompt_tokens") or 0)
        details = usage.get("prompt_tokens_details") or {}
        exchange.cached_tokens = int(details.get("cached_tokens") or 0)


def headline_figures(measurement: BenchResult) -> dict[str, float | None]:
    m = measurement
    return {
        "latency_mean": m.latency.mean,
        "latency_p50": m.latency.p50,
        "latency_p95": m.latency.p95,
        "ttft_mean": m.ttft.mean,
        "ttft_p95": m.ttft.p95,
        "gap_p95": m.gap.p95,
        "last_answer_s": m.last_answer_s,
        "tokens": m.tokens,
        "tokens_per_s": m.tokens_per_s,
        "conversation_mean": m.conversation.mean,
        "prompt_tokens_read": m.prompt_tokens - m.cached_tokens,
    }


def figure_ratios(
    own: Sequence[BenchResult], peer: Sequence[BenchResult]
) -> dict[str, dict[str, float]]:
    """For each figure: the ratio of its sums over the rounds, and the least and most of a round."""
    found = {}
    for name in headline_figures(own[0]):
        pairs = [
            (headline_figures(a)[name], headline_figures(b)[name])
            for a, b in zip(own, peer, strict=True)
        ]
        if known := [(a, b) for a, b in pairs if a is not None and b]:
            each = [a / b for a, b in known]
            whole = sum(a for a, _ in known) / sum(b for _, b in known)
            found[name] = {"ratio": whole, "min": min(each), "max": max(each)}
    return found
