"""In every chat format, a stop string cuts the answer's text, and no thought or call."""

import random
from types import SimpleNamespace

import pytest
from family_samples import SAMPLES, TOOLS, format_of
from helpers import user

from scheduler.models.chat.parse.output_deltas import ArgumentsDelta, TextDelta
from scheduler.serving.requests.detokenizer import Detokenizer
from scheduler.task import SamplingParams, Task

SCHEMAS = {tool["name"]: tool["parameters"] for tool in TOOLS}
STOPS = ("\n\n", "\n", " ", "weather", "ü", '"', ">", "<", "e m", "nt.", "90210", "}")


def read(chat, stage, text):
    parts = chat.output_parser(SCHEMAS, stage).feed(text, last=True)
    texts = [part for part in parts if isinstance(part, TextDelta)]
    return (
        "".join(part.text for part in texts if part.kind == "reasoning"),
        "".join(part.text for part in texts if part.kind == "content"),
        [part.text for part in parts if isinstance(part, ArgumentsDelta)],
    )


def stopped(chat, stage, text, stop, draw):
    """What is sent on of a text that comes in tokens of random lengths."""
    first = len(chat.special_tokens.by_placeholder) + 1
    pieces = []
    tokens = []
    for run in chat.special_tokens.split(text):
        tokens += [run] if isinstance(run, int) else []
        rest = "" if isinstance(run, int) else run
        while rest:
            size = draw.randint(1, 5)
            tokens.append(first + len(pieces))
            pieces.append(rest[:size].encode())
            rest = rest[size:]
    codec = SimpleNamespace(chat=chat, pieces=[b""] * first + pieces)
    task = Task(tokens=[], sampling=SamplingParams(stop=(stop,)), stage=stage, tools=tuple(SCHEMAS))
    answer = Detokenizer(task, codec)
    return answer.add(tokens) + answer.finish()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_stop_string_counts_in_the_text_alone(name):
    chat = format_of(name)
    sample = SAMPLES[name]
    draw = random.Random(name)
    stage = chat.render(user("Hi"), TOOLS).stage
    for said in (
        sample.one,
        sample.beside.format("One moment.") + (sample.two or sample.one),
        sample.text.format("One moment.\n\nThe weather <b>is</b> fine."),
    ):
        text = chat.special_tokens.to_placeholders(sample.thinking() + said)
        thought, content, calls = read(chat, stage, text)
        for stop in STOPS:
            before, found, _ = content.partition(stop)
            got = read(chat, stage, stopped(chat, stage, text, stop, draw))
            assert got == (thought, before, [] if found else calls), (said, stop)
