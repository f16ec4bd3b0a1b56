"""Times a vision model as it names the colours of three circles, and of the first from the cache.

The arguments are the model's GGUF and its projector. The run fails if an answer is wrong.
"""

from __future__ import annotations

import base64
import io
import sys
import time

import httpx
from PIL import Image, ImageDraw

from benchmarks.harness.servers import run_server

_COLOURS = ("red", "green", "blue")


def _circle_url(colour: str) -> str:
    image = Image.new("RGB", (384, 384), "white")
    ImageDraw.Draw(image).ellipse((60, 60, 324, 324), colour)
    png = io.BytesIO()
    image.save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _answers_correctly(url: str, colour: str) -> bool:
    content = [
        {"type": "image_url", "image_url": {"url": _circle_url(colour)}},
        {"type": "text", "text": "What color is the circle?"},
    ]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0}
    started = time.perf_counter()
    response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600, trust_env=False)
    reply = response.raise_for_status().json()
    answer = reply["choices"][0]["message"]["content"]
    usage = reply["usage"]
    print(
        f"{colour}: {answer!r} in {time.perf_counter() - started:.1f} s, with "
        f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']} cached"
    )
    return [named for named in _COLOURS if named in answer.lower()] == [colour]


def main(model: str, mmproj: str) -> None:
    with run_server("--mmproj", mmproj, model=model) as server:
        correct = [_answers_correctly(server.url, colour) for colour in (*_COLOURS, _COLOURS[0])]
    if not all(correct):
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
