"""Decodes a request's base64 images, and tokenizes a prompt that has images among its text.

An image is represented in the text by a marker, so that it can pass through the chat template.
"""

from __future__ import annotations

import base64
import hashlib
import re
import secrets
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from iq_console.api.errors import ApiError, invalid_value, unsupported_parameter
from scheduler.errors import ContextLengthError, RequestError
from scheduler.models import image_decoding
from scheduler.serving.registry.catalog import ServedModel
from scheduler.task import ImageInput

# llama-server's clients put this in a raw prompt, where an image goes.
MEDIA_MARKER = "<__media__>"
# The tag is random and is never sent to clients, so no prompt can forge an image's marker.
_TAG = f"image{secrets.token_hex(8)}"
_MARKER = re.compile(f"({_TAG}[0-9a-f]{{32}})")
_DATA_URL_PREFIX = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
# Base64 takes 4/3 of an image's size, and a little more if it has line breaks.
_MAX_BASE64_CHARS = image_decoding.MAX_BYTES * 7 // 5


class TokenizedPrompt(NamedTuple):
    """A prompt's token ids and images. Negative ids fill the positions that an image occupies."""

    tokens: array[int]
    images: tuple[ImageInput, ...] = ()
    image_tokens: int = 0


def replace_image_markers(text: str, replacement: str) -> str:
    return _MARKER.sub(replacement, text)


class PromptImages:
    """The decoded images of one prompt, keyed by the strings that stand for them in its text."""

    def __init__(self, param: str) -> None:
        self._param = param  # An error about an image names this request field.
        self._data_by_marker: dict[str, bytes] = {}
        self._count = 0  # An image that is sent twice counts twice.

    def __bool__(self) -> bool:
        return bool(self._data_by_marker)

    def add(self, encoded: object) -> str:
        """Stores an image given as base64 or a `data:` URL, and returns its marker string.

        The caller puts the marker in the prompt's text where the image belongs. Invalid or
        oversized data raises an HTTP error.
        """
        if not isinstance(encoded, str) or not encoded:
            raise invalid_value(self._param, "an image lacks its data. Send it inline, as base64")
        prefix = _DATA_URL_PREFIX.match(encoded)
        if not prefix and ":" in encoded[:16]:
            why = "an image by its address. This server fetches nothing: send it inline, as base64."
            raise unsupported_parameter(self._param, why)
        self._count += 1
        if self._count > image_decoding.MAX_IMAGES:
            raise invalid_value(self._param, f"it holds over {image_decoding.MAX_IMAGES} images")

        start = prefix.end() if prefix else 0
        end = start + _MAX_BASE64_CHARS
        try:
            data = base64.b64decode(encoded[start:end] + "==")  # Some clients omit the padding.
        except ValueError:
            raise invalid_value(self._param, "an image is not in base64") from None
        if len(data) > image_decoding.MAX_BYTES or len(encoded) > end:
            message = f"An image is over {image_decoding.MAX_BYTES >> 20} MiB. Scale it down."
            raise ApiError(413, message, "request_too_large", self._param)
        marker = _TAG + hashlib.blake2b(data, digest_size=16).hexdigest()
        self._data_by_marker[marker] = data
        return marker

    def require_vision_model(self, served_model: ServedModel) -> None:
        """Raises a 400 if the prompt has images and the model reads only text."""
        if self and not served_model.codec.supports_images:
            advice = "send none, or name a vision model."
            why = f"an image. {served_model.name} reads only text: {advice}"
            raise unsupported_parameter(self._param, why)

    def tokenize_image(
        self, marker: str, served_model: ServedModel, cache_scope: str | None
    ) -> array[int]:
        """Returns one image's tokens, or raises RequestError if the model cannot take the image."""
        try:
            image = image_decoding.validate_image(self._data_by_marker[marker], cache_scope or "")
            return served_model.codec.encode_image(image)
        except RequestError as error:
            raise RequestError(str(error), self._param, "invalid_image") from None

    def tokenize(
        self, spans: Sequence[str], served_model: ServedModel, cache_scope: str | None
    ) -> TokenizedPrompt:
        """Tokenizes a prompt, putting each image's tokens where its marker string stands.

        The prompt is given as spans of text, and no token crosses from one span into the next.
        """
        codec = served_model.codec
        if not self:
            return TokenizedPrompt(codec.encode_spans(spans, cache_scope))
        self.require_vision_model(served_model)

        markers, span_runs = _split_at_markers(spans)
        tokens = codec.encode_spans(span_runs[0], cache_scope)
        images: list[ImageInput] = []
        image_token_count = 0
        for marker, following_spans in zip(markers, span_runs[1:], strict=True):
            if len(tokens) > served_model.context_tokens:
                # The prompt is too long already, so the other images are not decoded.
                estimate = len(tokens) * len(markers) // max(1, len(images))
                context = served_model.context_tokens
                raise ContextLengthError(estimate, context, self._param, exact=False)
            image_tokens = self.tokenize_image(marker, served_model, cache_scope)
            images.append(ImageInput(len(tokens), self._data_by_marker[marker]))
            image_token_count += sum(1 for token in image_tokens if token < 0)
            tokens += image_tokens
            for span in following_spans:
                tokens += codec.encode_continuation(span, cache_scope)
        if tokens[-1] < 0:
            raise invalid_value(self._param, "it ends in an image. Put some text after it")
        return TokenizedPrompt(tokens, tuple(images), image_token_count)


def _split_at_markers(spans: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """Splits a prompt at its images, into their marker strings and the text around them."""
    markers: list[str] = []
    span_runs: list[list[str]] = [[]]
    for span in spans:
        first_text, *alternating = _MARKER.split(span)
        span_runs[-1].append(first_text)
        markers += alternating[::2]
        span_runs += [[text] for text in alternating[1::2]]
    return markers, span_runs
