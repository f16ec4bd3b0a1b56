"""A chat's images and files, between reading its messages and knowing which model answers.

Clients send a whole conversation again at each turn, so refusing an attachment of an earlier turn
or of a tool's result would end that conversation. A line of text tells the model of it instead.
One that the user has just sent is refused, since the answer would be about something unseen.
"""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Sequence, Set
from typing import NamedTuple

from iq_console.api.errors import ApiError, unsupported
from iq_console.api.prompts.images import PromptImages
from scheduler.errors import RequestError
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.models.image_decoding import MAX_IMAGES
from scheduler.serving.registry.catalog import ServedModel

_TAG = f"attachment{secrets.token_hex(8)}"  # No client learns it, so no text can pass for one.
_PLACEHOLDER = re.compile(rf"{_TAG}(\d+);(\n?)")
_ADDRESS = re.compile(r"(?!data:)[a-z]+:", re.IGNORECASE)
_ATTACHMENT_TYPE = re.compile(r"image|screenshot|audio|video|file|document|resource|upload")
# Leaving an image out changes the prompt from there on, which the cache then has to compute again.
_IMAGES_DROPPED_AT_ONCE = MAX_IMAGES // 2


class _Image(NamedTuple):
    data: object

    @property
    def is_inline(self) -> bool:
        return not _ADDRESS.match(str(self.data)[:16])


class _File(NamedTuple):
    kind: str  # The type of its part or block.
    name: str


def is_attachment(part_type: str) -> bool:
    """Whether a content part holds media or a file, in any provider's or MCP's spelling."""
    return bool(_ATTACHMENT_TYPE.search(part_type))


def _newest(messages: Sequence[Message]) -> Message | None:
    """The message that the user has just written. One that follows a tool's result belongs to it,
    since agents pass on a result's images so where the protocol has no other way."""
    turns = [message for message in messages if message["role"] != "system"]
    if turns and turns[-1]["role"] == "assistant" and not turns[-1].get("tool_calls"):
        turns.pop()  # It is the start of the answer.
    roles = [turn["role"] for turn in turns[-2:]]
    return turns[-1] if roles[-1:] == ["user"] and "tool" not in roles else None


def _numbers_in(message: Message) -> list[int]:
    return [int(found[1]) for found in _PLACEHOLDER.finditer(message.get("content") or "")]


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

    def _surplus_images(self, messages: Sequence[Message], new: Set[int]) -> set[int]:
        """The oldest images, which go so that a prompt holds no more than it may."""
        inline = [
            number
            for message in messages
            for number in _numbers_in(message)
            if isinstance(item := self._items[number], _Image) and item.is_inline
        ]
        batches = math.ceil(max(0, len(inline) - MAX_IMAGES) / _IMAGES_DROPPED_AT_ONCE)
        old = [number for number in inline if number not in new]
        return set(old[: batches * _IMAGES_DROPPED_AT_ONCE])

    def resolve(
        self, messages: Sequence[Message], served_model: ServedModel, scope: str | None
    ) -> tuple[list[Message], PromptImages]:
        """Replace each placeholder by the mark of an image in the album, or by a line of text."""
        album = PromptImages(self._param)
        new = {number for number in _numbers_in(_newest(messages) or {}) if number >= self._old}
        surplus = self._surplus_images(messages, new)

        def replacement(found: re.Match[str]) -> str:
            number = int(found[1])
            newline = found[2]
            item = self._items[number]
            is_new = number in new
            if isinstance(item, _File):
                if is_new:
                    why = f"content of type {item.kind!r}. Send text, or an image as base64."
                    raise unsupported(self._param, why)
                what = ": ".join(filter(None, item))
                return f"[An attachment ({what}) was left out here, because you cannot read it.]\n"
            if is_new:
                return album.add(item.data) + newline
            if not (served_model.codec.supports_images and item.is_inline):
                return "[An image was left out here, because you cannot see it.]\n"
            if number in surplus:
                return "[An image was left out here, to make room for newer ones.]\n"
            try:
                mark = album.add(item.data)
                album.encode(mark, served_model, scope)
            except (ApiError, RequestError) as error:
                return f"[An image was left out here, because it could not be read. {error}]\n"
            return mark + newline

        def resolved(message: Message) -> Message:
            if _TAG not in (text := message.get("content") or ""):
                return message
            return {**message, "content": _PLACEHOLDER.sub(replacement, text)}

        return list(map(resolved, messages)), album
