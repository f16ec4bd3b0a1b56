"""A chat's images and files, between reading its messages and knowing which model answers.

Clients send a whole conversation again at each turn, so refusing an attachment of an earlier turn
or of a tool's result would end that conversation. A line of text tells the model of it instead.
One that the user has just sent is refused, since the answer would be about something unseen.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from iq_console.api.errors import unsupported
from iq_console.api.prompts.pictures import Album
from scheduler.models.chat.history import Message
from scheduler.serving.catalog import Listing

_TAG = f"attachment{secrets.token_hex(8)}"  # No client learns it, so no text can pass for one.
_PLACEHOLDER = re.compile(rf"{_TAG}(\d+);(\n?)")
_ADDRESS = re.compile(r"(?!data:)[a-z]+:", re.IGNORECASE)


class _Image(NamedTuple):
    data: object


class _File(NamedTuple):
    kind: str  # The type of its part or block.
    name: str


def _newest(messages: Sequence[Message]) -> Message | None:
    """The message that the user has just written. One that follows a tool's result belongs to it,
    since agents pass on a result's images so where the protocol has no other way."""
    turns = [message for message in messages if message["role"] != "system"]
    if turns and turns[-1]["role"] == "assistant" and not turns[-1].get("tool_calls"):
        turns.pop()  # It is the start of the answer.
    roles = [turn["role"] for turn in turns[-2:]]
    return turns[-1] if roles[-1:] == ["user"] and "tool" not in roles else None


class Attachments:
    """Adding one returns a placeholder, which stands in its message's text until `resolve`."""

    def __init__(self, param: str) -> None:
        self._param = param
        self._items: list[_Image | _File] = []
        self._old = 0

    @property
    def has_images(self) -> bool:
        return any(isinstance(item, _Image) for item in self._items)

    def add_image(self, data: object) -> str:
        return self._add(_Image(data))

    def add_file(self, kind: str, name: object = "") -> str:
        """Add something that no model here reads, such as a PDF or audio."""
        return self._add(_File(kind[:40], name[:200] if isinstance(name, str) else ""))

    def _add(self, item: _Image | _File) -> str:
        self._items.append(item)
        return f"{_TAG}{len(self._items) - 1};"

    def mark_old(self) -> None:
        """Count all that were added so far as an earlier turn's, whichever message holds them."""
        self._old = len(self._items)

    def resolve(self, messages: Sequence[Message], listing: Listing) -> tuple[list[Message], Album]:
        """Replace each placeholder by the mark of an image in the album, or by a line of text."""
        album, newest = Album(self._param), _newest(messages)

        def replacement(in_newest: bool, found: re.Match[str]) -> str:
            number, newline = int(found[1]), found[2]
            item, is_new = self._items[number], in_newest and number >= self._old
            if isinstance(item, _File):
                if is_new:
                    why = f"content of type {item.kind!r}. Send text, or an image as base64."
                    raise unsupported(self._param, why)
                what = ": ".join(filter(None, item))
                return f"[An attachment ({what}) was left out here, because you cannot read it.]\n"
            if is_new or (listing.codec.sees and not _ADDRESS.match(str(item.data)[:16])):
                return album.add(item.data) + newline
            return "[An image was left out here, because you cannot see it.]\n"

        def resolved(message: Message) -> Message:
            if _TAG not in (text := message.get("content") or ""):
                return message
            text = _PLACEHOLDER.sub(partial(replacement, message is newest), text)
            return {**message, "content": text}

        return list(map(resolved, messages)), album
