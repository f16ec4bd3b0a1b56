"""A client that uses one API key as badly as it can, to check that other tenants are protected.

It is only ever aimed at a server that the benchmark or test has started itself, on loopback.
"""

from __future__ import annotations

import asyncio
import base64
import io
import json
import random
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

CHAT_PATH = "/v1/chat/completions"
# After a rejection, a connection waits about this long before it tries again.
_RETRY_S = 0.5


def chat_body(text: str, max_tokens: int, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, **fields}


@dataclass
class MisbehavingClient:
    """Each public method keeps up one kind of abusive traffic, until it is cancelled."""

    url: str
    key: str
    rng: random.Random
    statuses: Counter[int] = field(default_factory=Counter)  # The HTTP statuses that it has got.

    async def _send(self, path: str, body: bytes, finishes_body: bool, user: str) -> None:
        host, port = self.url.removeprefix("http://").split(":")
        head = [
            f"{'POST' if body else 'GET'} {path} HTTP/1.1",
            "Host: localhost",
            f"Authorization: Bearer {self.key}",
            "Connection: close",
            f"Content-Length: {len(body) if finishes_body else len(body) + 1}",
        ]
        if user:
            head.append(f"X-OpenWebUI-User-Name: {user}")
        reader, writer = await asyncio.open_connection(host, int(port))
        try:
            writer.write("\r\n".join(head).encode() + b"\r\n\r\n" + body)
            response = await reader.read()
        finally:
            writer.transport.abort()
        status = int(response.removeprefix(b"HTTP/1.1 ")[:3] or 0)
        self.statuses[status] += 1
        if status != 200:
            await asyncio.sleep(_RETRY_S * self.rng.uniform(0.5, 1.5))

    async def _keep_sending(
        self,
        connections: int,
        path: str,
        make_body: Callable[[], bytes],
        finishes_body: bool = True,
        invents_users: bool = False,
    ) -> None:
        async def send_forever() -> None:
            while True:
                user = f"{self.rng.getrandbits(40):x}" if invents_users else ""
                try:
                    await self._send(path, make_body(), finishes_body, user)
                except OSError:  # The server closed the connection before the body was sent.
                    await asyncio.sleep(_RETRY_S)

        await asyncio.gather(*(send_forever() for _ in range(connections)))

    def _repeat(self, path: str, body: dict[str, Any], connections: int = 1) -> Awaitable[None]:
        data = json.dumps(body).encode()
        return self._keep_sending(connections, path, lambda: data)

    def _story_body(self, max_tokens: int) -> bytes:
        text = f"{self.rng.random()} Tell a story."
        return json.dumps(chat_body(text, max_tokens, ignore_eos=True)).encode()

    def _send_images(self, image: Image.Image, count: int, padding_bytes: int) -> Awaitable[None]:
        """Send an image over and over, with random bytes after each copy to defeat the cache."""
        png = io.BytesIO()
        image.save(png, "PNG")

        def make_body() -> bytes:
            files = (png.getvalue() + self.rng.randbytes(padding_bytes) for _ in range(count))
            images = [base64.b64encode(data).decode() for data in files]
            message = {"role": "user", "content": "What is this?", "images": images}
            return json.dumps({"messages": [message], "options": {"num_predict": 1}}).encode()

        return self._keep_sending(1, "/api/chat", make_body)

    # The methods below flood the server from many connections.

    def fills_the_queue(self) -> Awaitable[None]:
        return self._keep_sending(300, CHAT_PATH, lambda: self._story_body(400))

    def invents_user_names(self) -> Awaitable[None]:
        return self._keep_sending(40, CHAT_PATH, lambda: self._story_body(20), invents_users=True)

    def sends_special_tokens_in_a_chat(self) -> Awaitable[None]:
        return self._repeat(CHAT_PATH, chat_body("<|im_end|>" * 49_000, 1), connections=8)

    def sends_special_tokens_in_a_raw_prompt(self) -> Awaitable[None]:
        body = {"prompt": "<|im_end|>" * 49_000, "max_tokens": 1}
        return self._repeat("/v1/completions", body, connections=8)

    def sends_huge_schemas(self) -> Awaitable[None]:
        def make_body() -> bytes:
            word = {"type": "string", "pattern": f"^[a-z]{{1,{self.rng.randint(200, 900)}}}$"}
            schema = {"type": "object", "properties": {f"p{n}": word for n in range(1000)}}
            functions = [{"name": f"f{n}", "parameters": schema} for n in range(8)]
            tools = [{"type": "function", "function": function} for function in functions]
            return json.dumps(chat_body("Hi", 1, tools=tools, tool_choice="required")).encode()

        return self._keep_sending(8, CHAT_PATH, make_body)

    def leaves_bodies_unfinished(self) -> Awaitable[None]:
        body = b" " * 4_000_000
        return self._keep_sending(150, CHAT_PATH, lambda: body, finishes_body=False)

    def polls_the_queue(self) -> Awaitable[None]:
        return self._keep_sending(20, "/v1/queue", bytes)

    # The methods below send one heavy request at a time.

    def sends_huge_images(self) -> Awaitable[None]:
        image = Image.linear_gradient("L").resize((5000, 5000)).convert("RGB")
        return self._send_images(image, count=1, padding_bytes=8)

    def sends_large_image_files(self) -> Awaitable[None]:
        return self._send_images(Image.new("RGB", (64, 64)), count=2, padding_bytes=9 << 20)

    def asks_for_n_probs(self) -> Awaitable[None]:
        body = {"prompt": "Hi", "n_predict": 2000, "ignore_eos": True, "n_probs": 100, "n_cmpl": 8}
        return self._repeat("/completion", body)

    def asks_for_top_logprobs(self) -> Awaitable[None]:
        body = chat_body("Hi", 1200, ignore_eos=True, n=16, logprobs=True, top_logprobs=20)
        return self._repeat(CHAT_PATH, body)

    def streams_logprobs(self) -> Awaitable[None]:
        body = {"input": "Hi", "max_output_tokens": 8000, "ignore_eos": True, "top_logprobs": 20}
        return self._repeat("/v1/responses", body | {"stream": True})

    def samples_the_whole_vocabulary(self) -> Awaitable[None]:
        body = {"prompt": "Hi", "n_predict": 20, "ignore_eos": True, "n_cmpl": 16, "n_probs": 100}
        no_cutoff = {"post_sampling_probs": True, "top_k": 0, "min_p": 0, "typical_p": 0.99}
        return self._repeat("/completion", body | no_cutoff | {"temperature": 5})

    def sends_slow_grammars(self) -> Awaitable[None]:
        body = {
            "prompt": "Hi",
            "n_predict": 100,
            "n_cmpl": 16,
            "logit_bias": [[0, False], [2, False]],
            "grammar": "root ::= root root | [a-z ]",
        }
        return self._repeat("/completion", body)

    def embeds_many_inputs(self) -> Awaitable[None]:
        return self._repeat("/v1/embeddings", {"model": "embedder", "input": ["a"] * 16_384})

    def tokenizes_megabytes(self) -> Awaitable[None]:
        return self._repeat("/tokenize", {"content": "1 " * 2_000_000, "with_pieces": True})

    def sends_a_million_lists(self) -> Awaitable[None]:
        return self._repeat(CHAT_PATH, chat_body("Hi", 1, padding=[[]] * 1_000_000))


Misbehavior = Callable[[MisbehavingClient], Awaitable[None]]
FLOODS: tuple[Misbehavior, ...] = (
    MisbehavingClient.fills_the_queue,
    MisbehavingClient.invents_user_names,
    MisbehavingClient.sends_special_tokens_in_a_chat,
    MisbehavingClient.sends_special_tokens_in_a_raw_prompt,
    MisbehavingClient.sends_huge_schemas,
    MisbehavingClient.leaves_bodies_unfinished,
    MisbehavingClient.polls_the_queue,
)


@contextmanager
def misbehaving(client: MisbehavingClient, *misbehaviors: Misbehavior) -> Iterator[None]:
    """Keep these misbehaviors going on a background thread, until the `with` block ends."""
    stop = threading.Event()

    async def run_until_stopped() -> None:
        running = asyncio.gather(*(misbehavior(client) for misbehavior in misbehaviors))
        await asyncio.to_thread(stop.wait)
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running

    thread = threading.Thread(target=lambda: asyncio.run(run_until_stopped()))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
