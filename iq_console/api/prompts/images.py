"""A request's images. Each stands in its text as a mark, until the text becomes tokens."""

from __future__ import annotations

import base64
import hashlib
import re
import secrets
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from iq_console.api.errors import ApiError, invalid, unsupported
from scheduler.errors import ContextLengthError, RequestError
from scheduler.models import image_decoding
from scheduler.serving.registry.catalog import ServedModel
from scheduler.task import ImageInput

MEDIA_MARKER = "<__media__>"  # llama-server's mark
_TAG = f"image{secrets.token_hex(8)}"  # no client learns it, so no text can pass for a mark
_MARK = re.compile(f"({_TAG}[0-9a-f]{{32}})")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_MAX_CHARS = image_decoding.MAX_BYTES * 7 // 5  # of base64, with line breaks


class TokenizedPrompt(NamedTuple):
    tokens: array[int]
    pictures: tuple[ImageInput, ...] = ()
    image_tokens: int = 0


def unmarked(text: str, stand_in: str = "[image]") -> str:
    return _MARK.sub(stand_in, text)


class PromptImages:
    def __init__(self, param: str) -> None:
        self._param = param
        self._data = dict[str, bytes]()
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._data)

    def add(self, given: object) -> str:
        """From base64, bare or as a `data:` URL. Returns its mark."""
        if not isinstance(given, str) or not given:
            raise invalid(self._param, "an image lacks its data. Send it inline, as base64")
        start = found.end() if (found := _DATA_URL.match(given)) else 0
        if not start and ":" in given[:16]:
            why = "an image by its address. This server fetches nothing: send it inline, as base64."
            raise unsupported(self._param, why)
        self._count += 1
        if self._count > image_decoding.MAX_IMAGES:
            raise invalid(self._param, f"it holds over {image_decoding.MAX_IMAGES} images")
        try:
            data = base64.b64decode(given[start : start + _MAX_CHARS] + "==")
        except ValueError:
            raise invalid(self._param, "an image is not in base64") from None
        if len(data) > image_decoding.MAX_BYTES or len(given) > start + _MAX_CHARS:
            message = f"An image is over {image_decoding.MAX_BYTES >> 20} MiB. Scale it down."
            raise ApiError(413, message, "request_too_large", self._param)
        mark = _TAG + hashlib.blake2b(data, digest_size=16).hexdigest()
        self._data[mark] = data
        return mark

    def check_seen_by(self, served_model: ServedModel) -> None:
        if self and not served_model.codec.supports_images:
            why = f"an image. {served_model.name} reads only text: send none, or name a model that sees."
            raise unsupported(self._param, why)

    def encode(self, mark: str, served_model: ServedModel, scope: str | None) -> array[int]:
        """The tokens of one image. It raises RequestError if the model cannot take the image."""
        try:
            return served_model.codec.encode_image(
                image_decoding.validate_image(self._data[mark], scope or "")
            )
        except RequestError as error:
            raise RequestError(str(error), self._param, "invalid_image") from None

    def prompt(
        self, spans: Sequence[str], served_model: ServedModel, scope: str | None
    ) -> TokenizedPrompt:
        codec = served_model.codec
        context = served_model.context_tokens
        if not self:
            return TokenizedPrompt(codec.encode_spans(spans, scope))
        self.check_seen_by(served_model)
        runs = [list[str]()]
        marks = list[str]()
        for span in spans:
            first, *rest = _MARK.split(span)
            runs[-1].append(first)
            marks += rest[::2]
            runs += [[text] for text in rest[1::2]]
        tokens = codec.encode_spans(runs[0], scope)
        pictures = list[ImageInput]()
        cells = 0
        for mark, run in zip(marks, runs[1:], strict=True):
            if len(tokens) > context:  # so the rest need no decoding
                about = len(tokens) * len(marks) // max(1, len(pictures))
                raise ContextLengthError(about, context, self._param, exact=False)
            own = self.encode(mark, served_model, scope)
            pictures.append(ImageInput(len(tokens), self._data[mark]))
            cells += sum(token < 0 for token in own)
            tokens += own
            for text in run:
                tokens += codec.encode_continuation(text, scope)
        if tokens[-1] < 0:
            raise invalid(self._param, "it ends in an image. Put some text after it")
        return TokenizedPrompt(tokens, tuple(pictures), cells)
