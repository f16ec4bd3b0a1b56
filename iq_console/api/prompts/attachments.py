"""Decides which of a chat's images and files reach the model, and which are replaced by a note.

Clients resend the whole conversation at each turn, so rejecting an attachment from an earlier turn
or from a tool's result would end that conversation for good. If the model cannot read such an
attachment, a line of text takes its place. An unreadable attachment that the user has just sent is
rejected, because the answer would be about something that the model never saw.
"""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Sequence, Set
from typing import NamedTuple

from iq_console.api.errors import ApiError, unsupported_parameter
from iq_console.api.prompts.images import PromptImages
from scheduler.errors import RequestError
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.models.image_decoding import MAX_IMAGES
from scheduler.serving.registry.catalog import ServedModel

# The tag is random and is never sent to clients, so no prompt can forge a placeholder.
_TAG = f"attachment{secrets.token_hex(8)}"
_PLACEHOLDER = re.compile(rf"{_TAG}(\d+);(\n?)")
_REMOTE_URL = re.compile(r"(?!data:)[a-z]+:", re.IGNORECASE)
_ATTACHMENT_TYPE = re.compile(r"image|screenshot|audio|video|file|document|resource|upload")
# Dropping an image invalidates the prefix cache from there on, so many are dropped at once.
_IMAGES_DROPPED_AT_ONCE = MAX_IMAGES // 2


class _Image(NamedTuple):
    data: object

    @property
    def is_inline(self) -> bool:
        """Whether the request holds the image's bytes, as opposed to a URL to fetch them from."""
        return not _REMOTE_URL.match(str(self.data)[:16])


class _File(NamedTuple):
    part_type: str
    name: str


def is_attachment(part_type: str) -> bool:
    """Whether a content part's `type` means media or a file, in any provider's API or in MCP."""
    return bool(_ATTACHMENT_TYPE.search(part_type))


class Attachments:
    """Collects a chat's images and files while its messages are parsed, before the model is known.

    Each `add_` method returns a placeholder, which stays in the message's text until `resolve`.
    """

    def __init__(self, param: str) -> None:
        self._param = param  # An error about an attachment names this request field.
        self._items: list[_Image | _File] = []
        self._old_count = 0

    @property
    def has_images(self) -> bool:
        return any(isinstance(item, _Image) for item in self._items)

    def add_image(self, data: object) -> str:
        return self._add(_Image(data))

    def add_file(self, part_type: str, name: object = "") -> str:
        """Adds an attachment that no served model can read, such as a PDF or audio."""
        return self._add(_File(part_type[:40], name[:200] if isinstance(name, str) else ""))

    def _add(self, item: _Image | _File) -> str:
        self._items.append(item)
        return f"{_TAG}{len(self._items) - 1};"

    def mark_all_old(self) -> None:
        """Marks every attachment added so far as belonging to an earlier message of the chat.

        If the model cannot read one of them, a note replaces it, and the request does not get a
        400.
        """
        self._old_count = len(self._items)

    def resolve(
        self, messages: Sequence[Message], served_model: ServedModel, cache_scope: str | None
    ) -> tuple[list[Message], PromptImages]:
        """Returns the messages with their attachments' placeholders filled in, and the images.

        An image that the model can read gets a marker, where its tokens will go. Any other
        attachment becomes a note that it was left out, or raises a 400 if the user has just sent
        it.
        """
        images = PromptImages(self._param)
        in_newest = _placeholder_numbers(_newest_user_message(messages) or {})
        new = {number for number in in_newest if number >= self._old_count}
        surplus = self._surplus_images(messages, new)

        def replacement(placeholder: re.Match[str]) -> str:
            number = int(placeholder[1])
            newline = placeholder[2]
            item = self._items[number]
            if isinstance(item, _File):
                if number in new:
                    advice = "Send text, or an image as base64."
                    why = f"content of type {item.part_type!r}. {advice}"
                    raise unsupported_parameter(self._param, why)
                what = ": ".join(filter(None, (item.part_type, item.name)))
                return f"[An attachment ({what}) was left out here, because you cannot read it.]\n"
            if number in new:
                return images.add(item.data) + newline
            if not (served_model.codec.supports_images and item.is_inline):
                return "[An image was left out here, because you cannot see it.]\n"
            if number in surplus:
                return "[An image was left out here, to make room for newer ones.]\n"
            try:
                marker = images.add(item.data)
                images.tokenize_image(marker, served_model, cache_scope)
            except (ApiError, RequestError) as error:
                return f"[An image was left out here, because it could not be read. {error}]\n"
            return marker + newline

        resolved = []
        for message in messages:
            text = message.get("content") or ""
            if _TAG in text:
                message = {**message, "content": _PLACEHOLDER.sub(replacement, text)}
            resolved.append(message)
        return resolved, images

    def _surplus_images(self, messages: Sequence[Message], new: Set[int]) -> set[int]:
        """Returns the indexes of the oldest images, to leave out of a chat with over `MAX_IMAGES`.

        They are left out several at a time. Those in `new`, which the user has just sent, are kept.
        """
        inline = []
        for message in messages:
            for number in _placeholder_numbers(message):
                item = self._items[number]
                if isinstance(item, _Image) and item.is_inline:
                    inline.append(number)
        batches = math.ceil(max(0, len(inline) - MAX_IMAGES) / _IMAGES_DROPPED_AT_ONCE)
        old = [number for number in inline if number not in new]
        return set(old[: batches * _IMAGES_DROPPED_AT_ONCE])


def _newest_user_message(messages: Sequence[Message]) -> Message | None:
    """Returns the message that the user has just written, if the chat ends with one.

    A user message right after a tool's result does not count. Agents use one to pass on a result's
    images, where the API allows none in the result itself.
    """
    turns = [message for message in messages if message["role"] != "system"]
    if turns and turns[-1]["role"] == "assistant" and not turns[-1].get("tool_calls"):
        turns.pop()  # This is the start of the answer, which the model will continue.
    if not turns or turns[-1]["role"] != "user":
        return None
    follows_tool_result = len(turns) > 1 and turns[-2]["role"] == "tool"
    return None if follows_tool_result else turns[-1]


def _placeholder_numbers(message: Message) -> list[int]:
    return [int(match[1]) for match in _PLACEHOLDER.finditer(message.get("content") or "")]
