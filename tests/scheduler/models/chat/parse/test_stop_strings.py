"""In every chat format, a stop string ends the content, but never reasoning or a tool call."""

import random
from types import SimpleNamespace

import pytest
from helpers import user
from samples.family_samples import SAMPLES, TOOL_SCHEMAS, TOOLS, format_of

from scheduler.models.chat.parse.output_deltas import ArgumentsDelta, TextDelta
from scheduler.serving.requests.detokenizer import Detokenizer
from scheduler.task import SamplingParams, Task

STOPS = ("\n\n", "\n", " ", "weather", "ü", '"', ">", "<", "e m", "nt.", "90210", "}")


def parse(chat, stage, text):
    """Returns the reasoning, the content and the tool calls' arguments in a model's output."""
    deltas = chat.output_parser(TOOL_SCHEMAS, stage).feed(text, last=True)
    texts = [delta for delta in deltas if isinstance(delta, TextDelta)]
    return (
        "".join(delta.text for delta in texts if delta.kind == "reasoning"),
        "".join(delta.text for delta in texts if delta.kind == "content"),
        [delta.text for delta in deltas if isinstance(delta, ArgumentsDelta)],
    )


def detokenize_until_stop(chat, stage, text, stop, rng):
    """Cuts a text into tokens of random lengths, and returns what the detokenizer lets through."""
    first_text_token = len(chat.special_tokens.by_placeholder) + 1
    pieces = []
    tokens = []
    for run in chat.special_tokens.split(text):
        if isinstance(run, int):
            tokens.append(run)
            continue
        rest = run
        while rest:
            size = rng.randint(1, 5)
            tokens.append(first_text_token + len(pieces))
            pieces.append(rest[:size].encode())
            rest = rest[size:]
    codec = SimpleNamespace(chat=chat, pieces=[b""] * first_text_token + pieces)
    task = Task(
        tokens=[], sampling=SamplingParams(stop=(stop,)), stage=stage, tools=tuple(TOOL_SCHEMAS)
    )
    detokenizer = Detokenizer(task, codec)
    return detokenizer.add(tokens) + detokenizer.finish()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_stop_string_applies_only_to_content(name):
    chat = format_of(name)
    sample = SAMPLES[name]
    rng = random.Random(name)
    stage = chat.render(user("Hi"), TOOLS).stage
    for output in (
        sample.one,
        sample.beside.format("One moment.") + (sample.two or sample.one),
        sample.text.format("One moment.\n\nThe weather <b>is</b> fine."),
    ):
        text = chat.special_tokens.to_placeholders(sample.thinking() + output)
        reasoning, content, calls = parse(chat, stage, text)
        for stop in STOPS:
            before, found, _ = content.partition(stop)
            actual = parse(chat, stage, detokenize_until_stop(chat, stage, text, stop, rng))
            assert actual == (reasoning, before, [] if found else calls), (output, stop)
