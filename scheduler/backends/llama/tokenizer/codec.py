"""A model's vocabulary, chat format and grammars."""

from __future__ import annotations

import ctypes
import re
import threading
import unicodedata
import weakref
from array import array
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scheduler.backends.interface import Compiled, Pooling
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.open_gguf import open_model, read_metadata
from scheduler.backends.llama.metadata.model_card import card_of, fim_of
from scheduler.backends.llama.metadata.sampling_defaults import own_sampling, suppressed_tokens
from scheduler.backends.llama.tokenizer.embedding_special_tokens import around_pair, around_text
from scheduler.backends.llama.tokenizer.large_stack import with_stack
from scheduler.backends.llama.tokenizer.model_kind import purpose_of
from scheduler.backends.llama.tokenizer.tokenization_cache import TokenizationCache
from scheduler.backends.llama.tokenizer.wordpiece import WordPiece, is_wordpiece
from scheduler.errors import InferQueueError, RequestError
from scheduler.models.chat.chat_format import ChatFormat, SpecialVocabulary
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.models.chat.special_tokens import trie_regex
from scheduler.models.image_decoding import Image
from scheduler.task import DryParams, SamplingParams

if TYPE_CHECKING:
    from scheduler.backends.llama.multimodal.projector import Projector

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
# Many vocabularies split words with std::regex, which recurses for each character of a word.
_STACK_PER_CHAR = 2048
_PART_CHARS = 1024
# These normalize text to NFC in `transformers`, but not in llama.cpp.
_NFC_TOKENIZERS = ("modern-bert", "qwen2")
# llguidance recurses along a chain of references, as long as a schema of 64 KiB can make it.
_GRAMMAR_STACK = 256 << 20


def gguf_chat_template(model: Any, name: bytes | None = None) -> str | None:
    source = llama.llama_model_chat_template(model, name)
    return source.decode(errors="replace") if source else None


class LlamaCodec:
    def __init__(
        self,
        path: Path,
        template: str | None = None,
        mmproj: Path | None = None,
        pooling: Pooling | None = None,
        modelfile_template: str | None = None,
    ) -> None:
        """It loads only the vocabulary. `template` and `pooling` replace the model's own.

        So does `modelfile_template`, but it knows no tools, so the model's own writes those.
        """
        model = open_model(path, vocab_only=True)
        weakref.finalize(self, llama.llama_model_free, model).atexit = False
        self._vocab = vocab = llama.llama_model_get_vocab(model)
        self._wordpiece = WordPiece(model) if is_wordpiece(model) else None
        self.purpose = purpose_of(path, model, pooling)
        self.kind = self.purpose.kind
        self.supports_images = mmproj is not None
        is_nfc = read_metadata(model, "tokenizer.ggml.pre") in _NFC_TOKENIZERS
        self._composes_accents = is_nfc and self.kind != "generates"
        spellings: list[bytes] = []
        self.pieces_with_special: Sequence[bytes] = spellings
        controls = {}
        defined = {}
        greedy = set()  # these take the spaces before them, so no part may begin with one
        buffer: Any = ctypes.create_string_buffer(4096)
        for id in range(llama.llama_vocab_n_tokens(vocab)):
            piece = buffer[: llama.llama_token_to_piece(vocab, id, buffer, len(buffer), 0, True)]
            spellings.append(piece)
            kind = llama.llama_vocab_get_attr(vocab, id) if piece else 0
            if kind & llama.LLAMA_TOKEN_ATTR_LSTRIP:
                greedy.add(piece.decode(errors="replace"))
            if kind & (llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN):
                controls[piece.decode(errors="replace")] = id
            elif kind & llama.LLAMA_TOKEN_ATTR_USER_DEFINED:
                defined[piece.decode(errors="replace")] = id
        self._control = re.compile(trie_regex({*controls, *filter(str.strip, defined)} - greedy))
        self._memo = TokenizationCache()
        bos = llama.llama_vocab_bos(vocab)
        eos = llama.llama_vocab_eos(vocab)
        adds_bos = llama.llama_vocab_get_add_bos(vocab) and bos >= 0
        self.bos_tokens: Sequence[int] = [bos] if adds_bos else []
        names = {id: text for text, id in (controls | defined).items()}
        self.eog_tokens = [
            id for id in range(len(self.pieces_with_special)) if llama.llama_vocab_is_eog(vocab, id)
        ]
        # SentencePiece puts a space before a text, which a span that continues one must not get.
        newline = self._tokenize("\n").tolist()
        self._lead = (
            newline if b"".join(self.pieces_with_special[id] for id in newline) == b" \n" else []
        )
        start = names.get(bos, "")
        end = names.get(eos, "")
        own = gguf_chat_template(model)
        tool_source = gguf_chat_template(model, b"tool_use")
        if modelfile_template and own and re.search(r"\btools\b", own):
            tool_source = tool_source or own
        self.has_template = bool(template or modelfile_template or own)
        source = template or modelfile_template or own or _CHATML
        self.card = card_of(path, model)._replace(template=source, bos_text=start, eos_text=end)
        if modelfile_template and tool_source:
            notice = "The Modelfile's TEMPLATE has no tools, so chats with tools use the GGUF's."
            self.card = self.card._replace(notices=(notice,))
        self.fim = fim_of(vocab, controls)
        self._path = path
        self._model = model
        self._mmproj = mmproj
        self._projector: Projector | None = None
        self.chat = ChatFormat(
            source,
            SpecialVocabulary(
                controls, defined, start, end, self.eog_tokens, adds_space_prefix=bool(self._lead)
            ),
            None if template else tool_source,
        )
        if template and self.chat.template_error:
            raise InferQueueError(self.chat.template_error)
        shown = {
            special.token
            for special in self.chat.special_tokens.by_placeholder.values()
            if special.visible
        }
        hidden = {*controls.values()} - shown | {*self.eog_tokens}
        self.pieces: Sequence[bytes] = [
            b"" if id in hidden else piece for id, piece in enumerate(self.pieces_with_special)
        ]
        self.text_affixes: tuple[Sequence[int], Sequence[int]] = around_text(model)
        self.pair_affixes: Sequence[Sequence[int]] = around_pair(model)
        self.default_sampling = own_sampling(model)
        self.suppressed_tokens = suppressed_tokens(vocab)
        self._grammar_tokenizer: Any = None
        self._compiled = weakref.WeakValueDictionary[str | DryParams, Compiled]()
        self._making = threading.Lock()

    def _tokenize(self, text: str, scope: str | None = None) -> array[int]:
        """In parts that begin at control tokens, and are the same from one turn to the next.

        That also spares llama.cpp, whose time goes by the square of the control tokens.
        """
        if self._wordpiece:
            return self._wordpiece.encode(text.encode(errors="replace").decode())
        if self._composes_accents:
            text = unicodedata.normalize("NFC", text)
        cuts = [0]
        for found in self._control.finditer(text):
            if found.start() - cuts[-1] >= _PART_CHARS:
                cuts.append(found.start())
        ids = array("i")
        for start, end in pairwise([*cuts, len(text)]):
            data = text[start:end].encode(errors="replace")
            if scope is None or len(data) < _PART_CHARS:
                ids += self._tokenize_part(data)
            else:
                ids += self._memo.get_or_tokenize(data, scope, self._tokenize_part)
        return ids

    def _tokenize_part(self, data: bytes) -> array[int]:
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()  # at worst, a space is three bytes
        arguments = (self._vocab, data, len(data), ids, len(ids), False, True)
        count = with_stack(_STACK_PER_CHAR * len(data), partial(llama.llama_tokenize, *arguments))
        return array("i", ctypes.string_at(ids, count * ctypes.sizeof(ctypes.c_int32)))

    def encode_continuation(self, text: str, scope: str | None = None) -> array[int]:
        """The tokens of text that follows other text."""
        return self._tokenize("\n" * bool(self._lead) + text, scope)[len(self._lead) :]

    def encode(self, text: str) -> list[int]:
        """A raw prompt. Its writer does the templating, so its control strings are tokens."""
        return self.encode_spans([text]).tolist()

    def encode_part(self, text: str, controls: bool) -> array[int]:
        return self._joined([text] if controls else self.chat.split_special_spellings(text), None)

    def encode_spans(self, spans: Sequence[str], scope: str | None = None) -> array[int]:
        ids = self._joined(spans, scope)
        if self.bos_tokens and self.bos_tokens[0] not in ids[:1]:
            ids.insert(0, self.bos_tokens[0])
        return ids

    def _joined(self, spans: Sequence[str], scope: str | None) -> array[int]:
        ids = self._tokenize(spans[0], scope)
        for span in spans[1:]:
            ids += self.encode_continuation(span, scope)
        return ids

    def encode_image(self, image: Image) -> array[int]:
        """Its own projector stays on the host, to price images while the model is away."""
        from scheduler.backends.llama.multimodal.projector import Projector

        assert self._mmproj is not None
        with self._making:
            self._projector = self._projector or Projector(self._mmproj, self._model, False, 1)
        return self._projector.tokens(image)

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        return self.encode_spans(self.chat.render(messages, (), variables).spans).tolist()

    def prepare_sampling(self, sampling: SamplingParams) -> list[Compiled]:
        held = [self.dry_sampler(sampling.dry)] if sampling.dry else []
        if sampling.grammar:
            held.append(self.compile_grammar(sampling.grammar))
        return held

    def dry_sampler(self, dry: DryParams) -> Compiled:
        """One to clone. Making it looks through the whole vocabulary for each breaker."""
        if (compiled := self._compiled.get(dry)) is None:
            breakers = (ctypes.c_char_p * len(dry.breakers))(*map(str.encode, dry.breakers))
            made = llama.llama_sampler_init_dry(self._vocab, *dry[:4], breakers, len(breakers))
            compiled = self._compiled[dry] = Compiled(made)
            weakref.finalize(compiled, llama.llama_sampler_free, made).atexit = False
        return compiled

    def infill_sampler(self) -> Any:
        return llama.llama_sampler_init_infill(self._vocab)

    def compile_grammar(self, lark: str) -> Compiled:
        """llguidance reports a bad grammar as an error, where llama.cpp's sampler can abort."""
        if (compiled := self._compiled.get(lark)) is None:
            matcher = with_stack(_GRAMMAR_STACK, partial(self._compile, lark))
            compiled = self._compiled[lark] = Compiled(matcher)
        return compiled

    def _compile(self, lark: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        with self._making:
            if self._grammar_tokenizer is None:
                self._grammar_tokenizer = self._tokenizer_for_grammars()
        # Looking ahead for forced text can hold a step for seconds, as for a{1000}{1000}.
        lark = f'%llguidance {{"no_forcing": true}}\n{lark}'
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._grammar_tokenizer, lark, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            cause = matcher.get_error().strip().splitlines()[0][:300].partition(" Enable ")[0]
            raise RequestError(f"It cannot become a grammar: {cause}")
        return matcher

    def _tokenizer_for_grammars(self) -> Any:
        """It must take for special the same tokens as the reader. A first byte of 255 says so."""
        from llguidance import LLTokenizer

        marked = self.chat.special_tokens.placeholder_by_token
        tokens = [
            b"\xff" + spelling if spelling and (id in marked or not self.pieces[id]) else spelling
            for id, spelling in enumerate(self.pieces_with_special)
        ]
        tokenize = ctypes.cast(llama.llama_cpp._lib.llama_tokenize, ctypes.c_void_p).value
        make: Any = getattr(LLTokenizer, "from_llamacpp")  # noqa: B009  (its stubs lack it)
        return make(
            tokens=tokens,
            vocab_ptr=self._vocab,
            tokenize_fptr=tokenize,
            eos_token=self.eog_tokens,
            slices=None,
        )
