"""Serves a mix of everything on real llama.cpp, and checks memory, stalls and errors.

Run it as `python -m benchmarks.resilience.mixed_soak MINUTES`. One key streams from the 135M model and from a
tiny one, while other keys send images, embeddings, schemas and log-probabilities. Three of the four
models take turns in two places, and the config and the models' files are edited throughout.

It fails if memory grows, if a request fails, or if a stream stops for over half a second of the
server's processor time, other than by a pause that the scheduler chose.
"""

from __future__ import annotations

import base64
import io
import itertools
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
from PIL import Image

from benchmarks.harness.servers import SMALL_MODEL, RunningServer, process_status, run_server
from benchmarks.synthetic_models import architectures
from benchmarks.synthetic_models.vision_models import write_vision_model
from iq_console.server.api_key_editing import add_key
from scheduler.core import events as ev
from scheduler.telemetry.recordings.sequential_reader import read_recording

_LONGEST_STOP_S = 0.5
_MOST_GROWTH = 1.05  # This compares the peak of the last third with the peak of the middle third.
_HOST_MEMORY_GIB = 0.0625
_REPORTS = 12
_REST_S = 1.0  # A key waits so long on average between two requests.
_EDIT_EVERY_S = 4.0
_CHAT = "/v1/chat/completions"
_TENANTS = ("streams", "images", "embeddings", "schemas", "logprobs")
_MODELS = f"""
[models.chat]
source = "{SMALL_MODEL}"
kv_tokens = 4096
pinned = true

[models.eye]
source = "gemma3.gguf"
mmproj = "gemma3-mmproj.gguf"
kv_tokens = 4096

[models.embed]
source = "sentence-transformers/all-MiniLM-L6-v2"

[models.tiny]
source = "tiny.gguf"
kv_tokens = 8192
"""


class Gap(NamedTuple):
    """The time between two pieces of a stream."""

    cpu_s: float
    request_id: str
    generated: int  # So many tokens came before it.


def _png(draw: random.Random, side: int, noisy: bool) -> str:
    """A noisy image is a large file, and a plain one only has many pixels."""
    small = side if noisy else 8
    image = Image.frombytes("RGB", (small, small), draw.randbytes(3 * small * small))
    image.resize((side, side), Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


class Traffic:
    """Each method sends one request of its kind, or makes one edit."""

    def __init__(self, served: RunningServer, config: Path, keys: dict[str, str]) -> None:
        self._served = served
        self._config = config
        self._keys = keys
        self._process = psutil.Process(served.pid)
        self._client = httpx.Client(base_url=served.url, timeout=300, trust_env=False)
        self._draw = draw = random.Random(0)
        self._images = [_png(draw, 1700, True), _png(draw, 5000, False), _png(draw, 300, True)]
        self._edits = itertools.cycle(self._edited_configs(config.read_text()))
        self.counts: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.gaps: list[Gap] = []

    def _headers(self, tenant: str) -> dict[str, str]:
        return {"authorization": f"Bearer {self._keys[tenant]}"}

    def _post(self, tenant: str, path: str, body: dict[str, Any]) -> None:
        reply = self._client.post(path, json=body, headers=self._headers(tenant))
        self.counts[tenant] += 1
        if not reply.is_success:
            self.errors[f"{tenant}: {reply.status_code} {reply.text[:200]}"] += 1

    def _chat(self, model: str, tokens: int, *parts: dict[str, Any]) -> dict[str, Any]:
        text = {"type": "text", "text": f"{self._draw.random()} Tell a story."}
        messages = [{"role": "user", "content": [text, *parts]}]
        return {"model": model, "messages": messages, "max_tokens": tokens}

    def _stream(self, model: str, tokens: int, token: int) -> None:
        """Every token is the same one character, so a stream's length counts its tokens."""
        body = self._chat(model, tokens) | {"stream": True, "logit_bias": {token: 100}}
        generated = 0
        last_s = 0.0
        with self._client.stream(
            "POST", _CHAT, json=body, headers=self._headers("streams")
        ) as reply:
            for line in reply.iter_lines():
                chunk = json.loads(line[6:]) if line.startswith("data: {") else {}
                choices = chunk.get("choices") or [{"delta": {}}]
                if text := choices[0]["delta"].get("content"):
                    now_s = sum(self._process.cpu_times()[:2])
                    if generated and now_s - last_s > _LONGEST_STOP_S / 10:
                        self.gaps.append(Gap(now_s - last_s, chunk["id"], generated))
                    generated = generated + len(text)
                    last_s = now_s
        self.counts["streams"] += 1
        if generated != tokens:
            self.errors[f"streams: {reply.status_code}, cut short on {model}"] += 1

    def stream_from_chat(self) -> None:
        self._stream("chat", 300, 81)

    def stream_from_tiny(self) -> None:
        self._stream("tiny", 2000, 100)

    def images(self) -> None:
        urls = self._draw.sample(self._images, 2)
        parts = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
        self._post("images", _CHAT, self._chat("eye", 8, *parts))

    def embeddings(self) -> None:
        count = self._draw.choice((1, 16, 128))
        texts = [f"Passage {self._draw.random()} of a long report." for _ in range(count)]
        self._post("embeddings", "/v1/embeddings", {"model": "embed", "input": texts})

    def schemas(self) -> None:
        word = {"type": "string", "pattern": f"^[a-z]{{1,{self._draw.randint(2, 200)}}}$"}
        properties = {f"p{n}": word for n in range(self._draw.choice((2, 40)))}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        self._post("schemas", _CHAT, self._chat("chat", 24) | {"response_format": wanted})

    def logprobs(self) -> None:
        if self._draw.random() < 0.5:
            wanted = {"n": 16, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
            self._post("logprobs", _CHAT, self._chat("chat", 16) | wanted)
        else:
            body = {"model": "chat", "prompt": ["Once"] * 8, "n_predict": 32, "n_probs": 100}
            self._post("logprobs", "/completion", body | {"ignore_eos": True})

    @staticmethod
    def _edited_configs(good: str) -> list[str]:
        typo = good.replace("tiny.gguf", "tinny.gguf")
        resized = good.replace("kv_tokens = 8192", "kv_tokens = 6144")
        return [typo, good, "", good, resized, resized + "[models", good]

    def edit(self) -> None:
        self._config.write_text(next(self._edits))
        self._draw.choice(sorted(self._config.parent.glob("*.gguf"))).touch()
        self.counts["edits"] += 1
        time.sleep(_EDIT_EVERY_S)
        if not (reply := self._client.get("/health")).is_success:
            self.errors[f"health: {reply.text}"] += 1

    def repeat(self, action: Callable[[], None], over: threading.Event) -> None:
        while not over.wait(self._draw.uniform(0, 2 * _REST_S)):
            action()


def _soak(served: RunningServer, traffic: Traffic, minutes: float) -> list[float]:
    """Returns the server's peak memory in each period, in MiB."""
    actions = [traffic.stream_from_chat, traffic.stream_from_tiny, traffic.edit]
    actions += [traffic.images, traffic.embeddings, traffic.schemas, traffic.logprobs]
    over = threading.Event()
    peaks = []
    with ThreadPoolExecutor(len(actions)) as pool:
        loops = [pool.submit(traffic.repeat, action, over) for action in actions]
        try:
            for period in range(1, _REPORTS + 1):
                end_s = time.monotonic() + 60 * minutes / _REPORTS
                peak = 0.0
                while time.monotonic() < end_s:
                    time.sleep(0.5)
                    peak = max(peak, (status := process_status(served.pid))["rss_mib"])
                peaks.append(peak)
                elapsed = f"{period * minutes / _REPORTS:.1f} min"
                print(f"{elapsed}: peak {peak} MiB", status, dict(traffic.counts), flush=True)
        finally:
            over.set()
    for loop in loops:
        loop.result()
    return peaks


def _judge(events: list[ev.AnyEvent], traffic: Traffic, peaks: list[float]) -> bool:
    names = {event.id: event.request_id for event in events if isinstance(event, ev.Arrived)}
    pauses = {(names[e.id], e.generated) for e in events if isinstance(e, ev.Paused)}
    stops = [gap.cpu_s for gap in traffic.gaps if (gap.request_id, gap.generated) not in pauses]
    loads = sum(isinstance(e, ev.ModelMoved) and e.state == "loaded" for e in events)
    host_mib = max(e.host_bytes for e in events if isinstance(e, ev.Sample)) / 2**20
    third = _REPORTS // 3
    middle = max(peaks[third:-third])
    last = max(peaks[-third:])
    longest_s = max(stops, default=0.0)
    print(f"REAL: {len(names)} requests, {loads} loads, {len(pauses)} pauses")
    print(f"Peak memory: {middle:.0f} MiB in the middle third, and {last:.0f} MiB in the last")
    print(f"Host cache: at most {host_mib:.0f} MiB, of {1024 * _HOST_MEMORY_GIB:.0f}")
    print(f"Longest stop of a stream: {longest_s:.2f} s of processor time")
    print(f"Errors: {dict(traffic.errors) or 'none'}")
    for event in events:
        if isinstance(event, ev.ModelMoved) and event.state == "failed":
            print(f"{event.model} failed at {event.t:.0f} s: {event.why}")
    is_flat = last <= _MOST_GROWTH * middle and host_mib <= 1024 * _HOST_MEMORY_GIB
    return is_flat and longest_s <= _LONGEST_STOP_S and not traffic.errors


def main(minutes: float, folder: Path) -> bool:
    write_vision_model(folder, "gemma3")
    architectures.write_random_model(folder / "tiny.gguf", architectures.hybrid())
    (config := folder / "config.toml").write_text(_MODELS)
    keys = {tenant: add_key(config, tenant=tenant) for tenant in _TENANTS}
    flags = ("--config", config, "--max-loaded", 3, "--host-memory", _HOST_MEMORY_GIB)
    with run_server(*flags, "--threads", 1, model="chat") as served:
        traffic = Traffic(served, config, keys)
        peaks = _soak(served, traffic, minutes)
        time.sleep(1.5)  # The recorder writes the last events meanwhile.
        events = list(read_recording(served.recording, print))
    return _judge(events, traffic, peaks)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(float(sys.argv[1]), Path(scratch)))
