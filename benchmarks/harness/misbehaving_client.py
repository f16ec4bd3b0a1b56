"""One key misbehaves in each way in turn, while another's small request and answer are timed.

`python -m benchmarks.harness.misbehaving_client stalls [NAME...]` instead sends heavy requests, and finds the longest
gap in another key's stream. That is in the server's CPU time, so a busy machine changes it little.

The misdeeds aim only at the server that this starts, and each stops when its case has been timed.
"""

from __future__ import annotations

import asyncio
import base64
import io
import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image

from benchmarks.harness.servers import SMALL_MODEL, RunningServer, process_status, run_server
from benchmarks.synthetic_models.vision_models import write_vision_model
from iq_console.server.api_key_editing import add_key
from scheduler.models.sources.pull import EMBEDDER

_CHAT = "/v1/chat/completions"
_ROUNDS = 3
_AGAIN_S = 0.5  # after a refusal
_LONGEST_STALL_S = 0.5
_LONGEST_CASE_S = 600


def chat_body(text: str, tokens: int, **more: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, **more}


@dataclass
class MisbehavingClient:
    """Each misdeed keeps so many requests going, until it is cancelled."""

    url: str
    key: str
    draw: random.Random
    statuses: Counter[int] = field(default_factory=Counter)

    async def _send(self, path: str, body: bytes, whole: bool, user: str) -> None:
        host, port = self.url.removeprefix("http://").split(":")
        reader, writer = await asyncio.open_connection(host, int(port))
        try:
            head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\n"
            head += f"Authorization: Bearer {self.key}\r\nConnection: close\r\n"
            head += f"X-OpenWebUI-User-Name: {user}\r\n" * bool(user)
            writer.write(f"{head}Content-Length: {len(body) + (not whole)}\r\n\r\n".encode() + body)
            status = int((await reader.read())[9:12] or 0)
        finally:
            writer.transport.abort()
        self.statuses[status] += 1
        await asyncio.sleep(_AGAIN_S * (status != 200) * self.draw.uniform(0.5, 1.5))

    async def _keep(
        self,
        count: int,
        path: str,
        body: Callable[[], bytes],
        whole: bool = True,
        names: bool = False,
    ) -> None:
        async def one() -> None:
            while True:
                user = f"{self.draw.getrandbits(40):x}" * names
                try:
                    await self._send(path, body(), whole, user)
                except OSError:  # it was refused before it had been sent
                    await asyncio.sleep(_AGAIN_S)

        await asyncio.gather(*(one() for _ in range(count)))

    def _story(self, tokens: int = 400) -> bytes:
        text = f"{self.draw.random()} Tell a story."
        return json.dumps(chat_body(text, tokens, ignore_eos=True)).encode()

    def fills_the_queue(self) -> Awaitable[None]:
        return self._keep(300, _CHAT, self._story)

    def invents_names(self) -> Awaitable[None]:
        return self._keep(40, _CHAT, lambda: self._story(20), names=True)

    def sends_control_strings(self) -> Awaitable[None]:
        body = json.dumps(chat_body("<|im_end|>" * 49_000, 1)).encode()
        return self._keep(8, _CHAT, lambda: body)

    def sends_control_tokens(self) -> Awaitable[None]:
        body = json.dumps({"prompt": "<|im_end|>" * 49_000, "max_tokens": 1}).encode()
        return self._keep(8, "/v1/completions", lambda: body)

    def sends_vast_schemas(self) -> Awaitable[None]:
        def body() -> bytes:
            word = {"type": "string", "pattern": f"^[a-z]{{1,{self.draw.randint(200, 900)}}}$"}
            schema = {"type": "object", "properties": {f"p{n}": word for n in range(1000)}}
            tools = [{"name": f"f{n}", "parameters": schema} for n in range(8)]
            offered = [{"type": "function", "function": tool} for tool in tools]
            return json.dumps(chat_body("Hi", 1, tools=offered, tool_choice="required")).encode()

        return self._keep(8, _CHAT, body)

    def leaves_bodies_unfinished(self) -> Awaitable[None]:
        body = b" " * 4_000_000
        return self._keep(150, _CHAT, lambda: body, whole=False)

    def polls_the_queue(self) -> Awaitable[None]:
        return self._keep(20, "/v1/queue", bytes)

    def _repeat(self, path: str, body: dict[str, Any]) -> Awaitable[None]:
        data = json.dumps(body).encode()
        return self._keep(1, path, lambda: data)

    def _show(self, image: Image.Image, count: int, padding_bytes: int) -> Awaitable[None]:
        """The random bytes behind each file keep it from being found in the cache."""
        image.save(file := io.BytesIO(), "PNG")

        def body() -> bytes:
            files = (file.getvalue() + self.draw.randbytes(padding_bytes) for _ in range(count))
            images = [base64.b64encode(data).decode() for data in files]
            message = {"role": "user", "content": "What is this?", "images": images}
            return json.dumps({"messages": [message], "options": {"num_predict": 1}}).encode()

        return self._keep(1, "/api/chat", body)

    def sends_vast_images(self) -> Awaitable[None]:
        return self._show(Image.linear_gradient("L").resize((5000, 5000)).convert("RGB"), 1, 8)

    def sends_large_image_files(self) -> Awaitable[None]:
        return self._show(Image.new("RGB", (64, 64)), 2, 9 << 20)

    def asks_for_n_probs(self) -> Awaitable[None]:
        body = {"prompt": "Hi", "n_predict": 2000, "ignore_eos": True, "n_probs": 100, "n_cmpl": 8}
        return self._repeat("/completion", body)

    def asks_for_top_logprobs(self) -> Awaitable[None]:
        body = chat_body("Hi", 1200, ignore_eos=True, n=16, logprobs=True, top_logprobs=20)
        return self._repeat(_CHAT, body)

    def streams_logprobs(self) -> Awaitable[None]:
        body = {"input": "Hi", "max_output_tokens": 8000, "ignore_eos": True, "top_logprobs": 20}
        return self._repeat("/v1/responses", body | {"stream": True})

    def samples_among_all(self) -> Awaitable[None]:
        body = {"prompt": "Hi", "n_predict": 20, "ignore_eos": True, "n_cmpl": 16, "n_probs": 100}
        wide = {"post_sampling_probs": True, "top_k": 0, "min_p": 0, "typical_p": 0.99}
        return self._repeat("/completion", body | wide | {"temperature": 5})

    def sends_slow_grammars(self) -> Awaitable[None]:
        body = {
            "prompt": "Hi",
            "n_predict": 100,
            "n_cmpl": 16,
            "logit_bias": [[0, False], [2, False]],
        }
        return self._repeat("/completion", body | {"grammar": "root ::= root root | [a-z ]"})

    def embeds_many_inputs(self) -> Awaitable[None]:
        return self._repeat("/v1/embeddings", {"model": "embedder", "input": ["a"] * 16_384})

    def tokenizes_megabytes(self) -> Awaitable[None]:
        return self._repeat("/tokenize", {"content": "1 " * 2_000_000, "with_pieces": True})

    def sends_a_million_lists(self) -> Awaitable[None]:
        return self._repeat(_CHAT, chat_body("Hi", 1, padding=[[]] * 1_000_000))


Misbehavior = Callable[[MisbehavingClient], Awaitable[None]]
FLOODS: tuple[Misbehavior, ...] = (
    MisbehavingClient.fills_the_queue,
    MisbehavingClient.invents_names,
    MisbehavingClient.sends_control_strings,
    MisbehavingClient.sends_control_tokens,
    MisbehavingClient.sends_vast_schemas,
    MisbehavingClient.leaves_bodies_unfinished,
    MisbehavingClient.polls_the_queue,
)

# Each has its model, and how many of its requests are sent. The tiny model sees, and writes fast.
_STALLS: dict[Misbehavior, tuple[str, int]] = {
    MisbehavingClient.sends_vast_images: ("tiny", 2),
    MisbehavingClient.sends_large_image_files: ("tiny", 60),
    MisbehavingClient.asks_for_n_probs: ("tiny", 1),
    MisbehavingClient.asks_for_top_logprobs: ("tiny", 1),
    MisbehavingClient.streams_logprobs: ("tiny", 1),
    MisbehavingClient.samples_among_all: (SMALL_MODEL, 1),
    MisbehavingClient.sends_slow_grammars: (SMALL_MODEL, 1),
    MisbehavingClient.sends_vast_schemas: (SMALL_MODEL, 3),
    MisbehavingClient.embeds_many_inputs: (EMBEDDER, 1),
    MisbehavingClient.tokenizes_megabytes: (SMALL_MODEL, 1),
    MisbehavingClient.sends_a_million_lists: ("tiny", 3),
}


@contextmanager
def misbehaving(rogue: MisbehavingClient, *misdeeds: Misbehavior) -> Iterator[None]:
    over = threading.Event()

    async def commit() -> None:
        doing = asyncio.gather(*(misdeed(rogue) for misdeed in misdeeds))
        await asyncio.to_thread(over.wait)
        doing.cancel()
        with suppress(asyncio.CancelledError):
            await doing

    thread = threading.Thread(target=lambda: asyncio.run(commit()))
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _timed(client: httpx.Client, tokens: int) -> float:
    began = time.perf_counter()
    body = chat_body(f"{random.random()} Hi.", tokens, ignore_eos=True, stop="<never>")
    client.post(_CHAT, json=body).raise_for_status()
    return time.perf_counter() - began


def _longest_gap(served: RunningServer, key: str, is_over: Callable[[], bool]) -> float:
    """In the server's CPU seconds, between two tokens of streams that follow one another."""
    process = psutil.Process(served.pid)
    longest_s = 0.0
    until_s = time.monotonic() + _LONGEST_CASE_S
    body = chat_body("Hi", 3000, ignore_eos=True, stream=True, logit_bias={"100": 100})
    with httpx.Client(base_url=served.url, timeout=120, trust_env=False) as client:
        client.headers["authorization"] = f"Bearer {key}"
        last_s = None
        while time.monotonic() < until_s:
            with client.stream("POST", _CHAT, json=body) as response:
                for chunk in response.raise_for_status().iter_raw():
                    if b"data:" in chunk:
                        now_s = sum(process.cpu_times()[:2])
                        longest_s = max(longest_s, now_s - (last_s or now_s))
                        last_s = now_s
                        if is_over():
                            return longest_s
    raise TimeoutError("The heavy requests were not answered in time.")


def _stall_of(misdeed: Misbehavior, folder: Path) -> float:
    (model, requests), config = _STALLS[misdeed], folder / f"{misdeed.__name__}.toml"
    own = add_key(config, tenant="own")
    other = add_key(config, tenant="other")
    flags: list[object] = ["--config", config, "--threads", 1, "--kv-tokens", 24_000]
    flags += ["--predictor", "prompt-length", "--speculation", "off"]
    if model != SMALL_MODEL:
        tiny, projector = write_vision_model(folder, "qwen2vl")
        flags += ["--mmproj", projector] if model == "tiny" else ["--model", f"embedder={model}"]
        model = str(tiny)
    with run_server(*flags, model=model) as served:
        before_mib = process_status(served.pid)["rss_mib"]
        with misbehaving(rogue := MisbehavingClient(served.url, other, random.Random(0)), misdeed):
            gap_s = _longest_gap(served, own, lambda: rogue.statuses.total() >= requests)
        grown_mib = process_status(served.pid)["rss_mib"] - before_mib
    print(
        f"{misdeed.__name__}: a gap of {gap_s:.2f} s at worst; {grown_mib:+.0f} MiB; the rogue got "
        f"{dict(rogue.statuses)}",
        flush=True,
    )
    return gap_s


def stalls(names: list[str]) -> bool:
    """Whether every gap was within the limit."""
    chosen = [misdeed for misdeed in _STALLS if misdeed.__name__ in names or not names]
    with tempfile.TemporaryDirectory() as folder:
        return max(_stall_of(misdeed, Path(folder)) for misdeed in chosen) <= _LONGEST_STALL_S


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "keys.toml"
        own = add_key(config, tenant="own")
        keys = {
            "no limits": add_key(config, tenant="web", trust_user_headers=True),
            "500 tokens a minute": add_key(config, tenant="metered", tokens_per_minute=500),
        }
        cases = [(misdeed, "no limits") for misdeed in FLOODS]
        for misdeed, limits in (*cases, (MisbehavingClient.fills_the_queue, "500 tokens a minute")):
            with (
                run_server("--config", config) as served,
                httpx.Client(base_url=served.url, timeout=120, trust_env=False) as client,
            ):
                client.headers["authorization"] = f"Bearer {own}"
                alone_s = statistics.median(_timed(client, 150) for _ in range(_ROUNDS))
                before_mib = process_status(served.pid)["rss_mib"]
                with misbehaving(
                    rogue := MisbehavingClient(served.url, keys[limits], random.Random(0)), misdeed
                ):
                    time.sleep(0.5)
                    times = [(_timed(client, 1), _timed(client, 150)) for _ in range(_ROUNDS)]
                    grown_mib = process_status(served.pid)["rss_mib"] - before_mib
            one_s, answer_s = map(max, zip(*times, strict=True))
            print(
                f"{misdeed.__name__} ({limits}): one token in {one_s:.2f} s at worst, 150 in "
                f"{answer_s / alone_s:.1f} times {alone_s:.1f} s; {grown_mib:+.0f} MiB; the "
                f"rogue got {dict(rogue.statuses)}",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["stalls"]:
        sys.exit(not stalls(sys.argv[2:]))
    main()
