"""Drops a chat's oldest messages so that it fits the context, if the request asks for that."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate

from scheduler.models.chat.render.normalize_messages import Message


def message_chars(message: Message) -> int:
    """Estimates a message's size in characters, including its reasoning and its tool calls."""
    return len(str([value for value in message.values() if value]))


def drop_oldest_messages(
    messages: Sequence[Message], fits: Callable[[Sequence[Message]], bool]
) -> Sequence[Message]:
    """Returns a chat's system prompt and as many of its newest messages as fit the context.

    `fits` tests a list of messages, and a binary search finds the earliest one from which the chat
    fits. The last user message is always kept. The cut is then rounded up to a multiple of a
    stride, which is a power of two and at most a quarter of the kept text. The next few requests of
    the chat are therefore cut at the same message, and hit the prefix cache.
    """
    roles = [message["role"] for message in messages]
    system_end = next((i for i, role in enumerate(roles) if role != "system"), 0)
    last_user = max((i for i, role in enumerate(roles) if role == "user"), default=len(roles))
    # An agent's tool calls can fill the context by themselves, so they can be cut as well.
    cut_points = [
        i
        for i, role in enumerate(roles)
        if role == "user" or (role == "assistant" and i > last_user)
    ]

    def cut_at(cut: int) -> list[Message]:
        kept = list(messages[:system_end])
        if last_user < cut:
            kept.append(messages[last_user])
        return [*kept, *messages[cut:]]

    if not cut_points or fits(cut_at(system_end)):
        return messages

    first_fitting = bisect_left(cut_points[:-1], True, key=lambda cut: fits(cut_at(cut)))
    chars_before = [0, *accumulate(map(message_chars, messages))]
    min_dropped_chars = chars_before[cut_points[first_fitting]]
    kept_chars = chars_before[-1] - min_dropped_chars
    stride = 1 << (kept_chars // 8).bit_length()
    dropped_chars = math.ceil(min_dropped_chars / stride) * stride
    cut = next((i for i in cut_points if chars_before[i] >= dropped_chars), cut_points[-1])
    return cut_at(cut)
