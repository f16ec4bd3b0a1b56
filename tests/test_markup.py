"""Reasoning and tool calls, however the text is cut into pieces."""

import random

import pytest

from iq_console.api.choices import joined
from iq_console.api.markup import Call, Markup

TOOLS = {"f": {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}}}
CALL = '{"name": "f", "arguments": {"a": "x"}}'
F = Call("f", {"a": "x"})


@pytest.mark.parametrize(
    ("text", "thinking", "reasoning", "content", "calls"),
    [
        (" Plain <b>text</b> <tool ", False, "", " Plain <b>text</b> <tool ", []),
        ("<think>\nSo.\n</think>\n\nYes.", False, "So.", "Yes.", []),
        ("So.\n</think>\nYes.", True, "So.", "Yes.", []),
        ("<think>Cut off", False, "Cut off", "", []),
        ("Use <think> tags.", False, "", "Use <think> tags.", []),
        (
            f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            False,
            "",
            "Wait.",
            [F, F],
        ),
        ('{"name": "f", "parameters": {"a": "x"}}; ' + CALL, False, "", "", [F, F]),
        (
            "<tool_call>\n<function=f>\n<parameter=a>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n</function>\n</tool_call>",
            False,
            "",
            "",
            [Call("f", {"a": "12", "n": 12})],
        ),
        ('{"name": "Ada", "age": 36}', False, "", '{"name": "Ada", "age": 36}', []),
        ("<tool_call>{broken</tool_call>", False, "", "<tool_call>{broken</tool_call>", []),
    ],
)
def test_parts(text, thinking, reasoning, content, calls):
    for seed in range(15):
        cuts = sorted(random.Random(seed).choices(range(len(text)), k=seed * 2))
        markup = Markup(TOOLS, thinking)
        parts = [
            p
            for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)
            for p in markup.feed(text[a:b])
        ]
        parts += markup.feed("", last=True)
        assert (joined(parts, "reasoning"), joined(parts, "content")) == (reasoning, content)
        assert [part for part in parts if isinstance(part, Call)] == calls
