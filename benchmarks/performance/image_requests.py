"""Asks one question about three pictures in a row. Give a model's GGUF, and its projector."""

from __future__ import annotations

import base64
import io
import sys
import time

import httpx
from PIL import Image, ImageDraw

from benchmarks.harness.servers import run_server

_COLOURS = ("red", "green", "blue")


def _circle(colour: str) -> str:
    picture = Image.new("RGB", (384, 384), "white")
    ImageDraw.Draw(picture).ellipse((60, 60, 324, 324), colour)
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def main(model: str, mmproj: str) -> bool:
    right = True
    with run_server("--mmproj", mmproj, model=model) as served:
        for colour in (*_COLOURS, _COLOURS[0]):
            content = [
                {"type": "image_url", "image_url": {"url": _circle(colour)}},
                {"type": "text", "text": "What color is the circle?"},
            ]
            body = {"messages": [{"role": "user", "content": content}], "temperature": 0}
            url = f"{served.url}/v1/chat/completions"
            began = time.perf_counter()
            reply = (
                httpx.post(url, json=body, timeout=600, trust_env=False).raise_for_status().json()
            )
            said = reply["choices"][0]["message"]["content"]
            usage = reply["usage"]
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            right &= [one for one in _COLOURS if one in said.lower()] == [colour]
            print(
                f"{colour}: {said!r} in {time.perf_counter() - began:.1f} s, with "
                f"{cached} of {usage['prompt_tokens']} cached"
            )
    return right


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
