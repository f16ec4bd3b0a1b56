"""One key misbehaves in each way in turn, while another's small request and answer are timed.

The misdeeds aim only at the server that this starts, and each stops when its case has been timed.
"""

from __future__ import annotations

import asyncio
import json
import random
import statistics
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

from benchmarks.common import serving, status_of
from iq_console.server.keyring import add_key

_CHAT = "/v1/chat/completions"
_ROUNDS = 3
_AGAIN_S = 0.5  # after a refusal


def chat(text: str, tokens: int, **more: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, **more}


@dataclass
class Rogue:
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
        return json.dumps(chat(text, tokens, ignore_eos=True)).encode()

    def fills_the_queue(self) -> Awaitable[None]:
        return self._keep(300, _CHAT, self._story)

    def invents_names(self) -> Awaitable[None]:
        return self._keep(40, _CHAT, lambda: self._story(20), names=True)

    def sends_control_strings(self) -> Awaitable[None]:
        body = json.dumps(chat("<|im_end|>" * 49_000, 1)).encode()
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
            return json.dumps(chat("Hi", 1, tools=offered, tool_choice="required")).encode()

        return self._keep(8, _CHAT, body)

    def leaves_bodies_unfinished(self) -> Awaitable[None]:
        body = b" " * 4_000_000
        return self._keep(150, _CHAT, lambda: body, whole=False)

    def polls_the_queue(self) -> Awaitable[None]:
        return self._keep(20, "/v1/queue", bytes)


Misdeed = Callable[[Rogue], Awaitable[None]]
MISDEEDS: tuple[Misdeed, ...] = (
    Rogue.fills_the_queue,
    Rogue.invents_names,
    Rogue.sends_control_strings,
    Rogue.sends_control_tokens,
    Rogue.sends_vast_schemas,
    Rogue.leaves_bodies_unfinished,
    Rogue.polls_the_queue,
)


@contextmanager
def misbehaving(rogue: Rogue, *misdeeds: Misdeed) -> Iterator[None]:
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
    body = chat(f"{random.random()} Hi.", tokens, ignore_eos=True, stop="<never>")
    client.post(_CHAT, json=body).raise_for_status()
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "keys.toml"
        own = add_key(config, tenant="own")
        keys = {
            "no limits": add_key(config, tenant="web", trust_user_headers=True),
            "500 tokens a minute": add_key(config, tenant="metered", tokens_per_minute=500),
        }
        cases = [(misdeed, "no limits") for misdeed in MISDEEDS]
        for misdeed, limits in (*cases, (Rogue.fills_the_queue, "500 tokens a minute")):
            with (
                serving("--config", config) as served,
                httpx.Client(base_url=served.url, timeout=120, trust_env=False) as client,
            ):
                client.headers["authorization"] = f"Bearer {own}"
                alone_s = statistics.median(_timed(client, 150) for _ in range(_ROUNDS))
                before_mib = status_of(served.pid)["rss_mib"]
                with misbehaving(
                    rogue := Rogue(served.url, keys[limits], random.Random(0)), misdeed
                ):
                    time.sleep(0.5)
                    times = [(_timed(client, 1), _timed(client, 150)) for _ in range(_ROUNDS)]
                    grown_mib = status_of(served.pid)["rss_mib"] - before_mib
            one_s, answer_s = map(max, zip(*times, strict=True))
            print(
                f"{misdeed.__name__} ({limits}): one token in {one_s:.2f} s at worst, 150 in "
                f"{answer_s / alone_s:.1f} times {alone_s:.1f} s; {grown_mib:+.0f} MiB; the "
                f"rogue got {dict(rogue.statuses)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
