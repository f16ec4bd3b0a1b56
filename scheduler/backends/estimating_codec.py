"""Stands in for the tokenizer of a model that an upstream runs, which only the upstream has."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from scheduler.backends.interface import CompiledSampler, FimTokens, ModelCard
from scheduler.core.settings import ModelKind
from scheduler.errors import RequestError
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.models.chat.render_and_parse import ChatFormat, SpecialVocabulary
from scheduler.models.image_decoding import Image
from scheduler.task import SamplingParams

BYTES_PER_TOKEN = 4
# This clears each byte's top bit, since a negative token would be taken for part of an image.
_SEVEN_BITS = bytes(range(128)) * 2
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def estimate_tokens(text: str | bytes) -> array[int]:
    """Returns one token for each 4 bytes of a text, so that equal prefixes give equal tokens."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return array("i", data.translate(_SEVEN_BITS) + bytes(-len(data) % BYTES_PER_TOKEN))


class EstimatingCodec:
    """A `Codec` whose tokens tell a prompt's rough size and its prefixes, and cannot be decoded."""

    pieces: Sequence[bytes] = ()
    pieces_with_special = pieces
    bos_tokens: Sequence[int] = ()
    chat = ChatFormat(_TEMPLATE, SpecialVocabulary())
    default_sampling = SamplingParams()
    fim: FimTokens | None = None
    supports_images = False
    text_affixes: tuple[Sequence[int], Sequence[int]] = ((), ())
    pair_affixes: Sequence[Sequence[int]] = ((), (), ())

    def __init__(self, kind: ModelKind, card: ModelCard) -> None:
        self.kind = kind
        self.card = card

    def encode(self, text: str) -> list[int]:
        return estimate_tokens(text).tolist()

    def encode_part(self, text: str, controls: bool) -> array[int]:
        return estimate_tokens(text)

    def encode_spans(self, spans: Sequence[str], scope: str | None = None) -> array[int]:
        return estimate_tokens("".join(spans))

    def encode_continuation(self, text: str, scope: str | None = None) -> array[int]:
        return estimate_tokens(text)

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        return self.encode("".join(self.chat.render(messages).spans))

    def encode_image(self, image: Image) -> array[int]:
        raise RequestError("Only the upstream can read an image for this model.")

    def compile_grammar(self, lark: str) -> CompiledSampler:
        raise RequestError("Only the upstream can compile a grammar for this model.")

    def prepare_sampling(self, sampling: SamplingParams) -> list[CompiledSampler]:
        return []
