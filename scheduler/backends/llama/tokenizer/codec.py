"""The `Codec` of a GGUF model: its tokenizer, chat template, sampling defaults and grammars."""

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
from typing import TYPE_CHECKING, Any, NamedTuple

from scheduler.backends.interface import CompiledSampler, Pooling
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.create_model_and_context import open_model, read_metadata
from scheduler.backends.llama.metadata.gguf_model_info import (
    gguf_chat_template,
    read_fim_tokens,
    read_model_card,
)
from scheduler.backends.llama.metadata.model_kind import detect_purpose, is_wordpiece
from scheduler.backends.llama.metadata.sampling_defaults import (
    read_default_sampling,
    read_suppressed_tokens,
)
from scheduler.backends.llama.tokenizer.embedding_special_tokens import pair_affixes, text_affixes
from scheduler.backends.llama.tokenizer.grammar_compiler import GrammarCompiler
from scheduler.backends.llama.tokenizer.run_on_large_stack import call_with_stack
from scheduler.backends.llama.tokenizer.tokenization_cache import TokenizationCache
from scheduler.backends.llama.tokenizer.wordpiece import WordPieceTokenizer
from scheduler.errors import InferQueueError
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.models.chat.render_and_parse import ChatFormat, SpecialVocabulary
from scheduler.models.chat.special_token_placeholders import trie_regex
from scheduler.models.image_decoding import Image
from scheduler.task import DryParams, SamplingParams

if TYPE_CHECKING:
    from scheduler.backends.llama.multimodal.projector import Projector

# A model that has no chat template gets ChatML.
_FALLBACK_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
# Many vocabularies split words with std::regex, which recurses for each character of a word.
_STACK_BYTES_PER_CHAR = 2048
# A prompt is tokenized and cached in parts of at least this length.
_MIN_PART_CHARS = 1024
# These tokenizers normalize text to NFC in `transformers`, but not in llama.cpp.
_NFC_TOKENIZERS = ("modern-bert", "qwen2")


class _Vocabulary(NamedTuple):
    """The text of every token, and the special tokens by their text."""

    pieces: list[bytes]
    control_tokens: dict[str, int]
    user_defined_tokens: dict[str, int]
    left_stripping: set[str]  # These tokens absorb the whitespace before them.


def _read_vocabulary(vocab: Any) -> _Vocabulary:
    vocabulary = _Vocabulary([], {}, {}, set())
    buffer: Any = ctypes.create_string_buffer(4096)
    for id in range(llama.llama_vocab_n_tokens(vocab)):
        length = llama.llama_token_to_piece(vocab, id, buffer, len(buffer), 0, True)
        piece = buffer[:length]
        vocabulary.pieces.append(piece)
        attributes = llama.llama_vocab_get_attr(vocab, id) if piece else 0
        if attributes & llama.LLAMA_TOKEN_ATTR_LSTRIP:
            vocabulary.left_stripping.add(piece.decode(errors="replace"))
        if attributes & (llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN):
            vocabulary.control_tokens[piece.decode(errors="replace")] = id
        elif attributes & llama.LLAMA_TOKEN_ATTR_USER_DEFINED:
            vocabulary.user_defined_tokens[piece.decode(errors="replace")] = id
    return vocabulary


class LlamaCodec:
    """A GGUF's tokenizer and chat template, loaded without its weights. Any thread may call it.

    `template` and `pooling` replace the model's own. So does `modelfile_template`, from Ollama,
    except in chats with tools, which it cannot render.
    """

    def __init__(
        self,
        path: Path,
        template: str | None = None,
        mmproj: Path | None = None,
        pooling: Pooling | None = None,
        modelfile_template: str | None = None,
    ) -> None:
        model = open_model(path, vocab_only=True)
        weakref.finalize(self, llama.llama_model_free, model).atexit = False
        self._model = model
        self._vocab = llama.llama_model_get_vocab(model)
        self.purpose = detect_purpose(path, model, pooling)
        self.kind = self.purpose.kind
        self.card = read_model_card(path, model)
        self.default_sampling = read_default_sampling(model)
        self.suppressed_tokens = read_suppressed_tokens(self._vocab)
        self.text_affixes: tuple[Sequence[int], Sequence[int]] = text_affixes(model)
        self.pair_affixes: Sequence[Sequence[int]] = pair_affixes(model)

        vocabulary = _read_vocabulary(self._vocab)
        self.pieces_with_special: Sequence[bytes] = vocabulary.pieces
        self.fim = read_fim_tokens(self._vocab, vocabulary.control_tokens)
        self.bos_tokens: Sequence[int] = self._read_bos_tokens()
        # Any of these end-of-generation tokens ends an answer.
        self.eog_tokens = [
            id for id in range(len(vocabulary.pieces)) if llama.llama_vocab_is_eog(self._vocab, id)
        ]
        self._set_up_tokenizer(vocabulary)
        self._set_up_chat(vocabulary, template, modelfile_template)
        self.pieces: Sequence[bytes] = self._visible_pieces(vocabulary)

        self.supports_images = mmproj is not None
        self._mmproj = mmproj
        self._projector: Projector | None = None
        self._projector_lock = threading.Lock()
        # A grammar must treat the same tokens as special that the output parser does.
        special_ids = {id for id, piece in enumerate(self.pieces) if not piece}
        special_ids.update(self.chat.special_tokens.placeholder_by_token)
        self._grammar_compiler = GrammarCompiler(
            self._vocab, vocabulary.pieces, special_ids, self.eog_tokens
        )
        self._compiled = weakref.WeakValueDictionary[str | DryParams, CompiledSampler]()

    def _read_bos_tokens(self) -> list[int]:
        bos = llama.llama_vocab_bos(self._vocab)
        return [bos] if llama.llama_vocab_get_add_bos(self._vocab) and bos >= 0 else []

    def _set_up_tokenizer(self, vocabulary: _Vocabulary) -> None:
        self._wordpiece = WordPieceTokenizer(self._model) if is_wordpiece(self._model) else None
        is_nfc = read_metadata(self._model, "tokenizer.ggml.pre") in _NFC_TOKENIZERS
        self._normalizes_to_nfc = is_nfc and self.kind != "generates"
        # Cutting a text before one of these tokens does not change how either part is tokenized.
        cut_points = {*vocabulary.control_tokens}
        cut_points |= {text for text in vocabulary.user_defined_tokens if text.strip()}
        self._cut_point = re.compile(trie_regex(cut_points - vocabulary.left_stripping))
        self._cache = TokenizationCache()
        # SentencePiece puts a space before any text. If so, these are the tokens of " \n".
        newline_tokens = self._tokenize("\n").tolist()
        adds_space = b"".join(vocabulary.pieces[id] for id in newline_tokens) == b" \n"
        self._spaced_newline = newline_tokens if adds_space else []

    def _set_up_chat(
        self, vocabulary: _Vocabulary, template: str | None, modelfile_template: str | None
    ) -> None:
        """Chooses the chat template, and if necessary a separate one for chats with tools."""
        gguf_template = gguf_chat_template(self._model)
        tool_template = gguf_chat_template(self._model, b"tool_use")
        if modelfile_template and gguf_template and re.search(r"\btools\b", gguf_template):
            tool_template = tool_template or gguf_template
        chosen = template or modelfile_template or gguf_template
        self.has_template = bool(chosen)

        special_tokens = vocabulary.control_tokens | vocabulary.user_defined_tokens
        text_by_id = {id: text for text, id in special_tokens.items()}
        self.card = self.card._replace(
            template=chosen or _FALLBACK_TEMPLATE,
            bos_text=text_by_id.get(llama.llama_vocab_bos(self._vocab), ""),
            eos_text=text_by_id.get(llama.llama_vocab_eos(self._vocab), ""),
        )
        if modelfile_template and tool_template:
            notice = "The Modelfile's TEMPLATE has no tools, so chats with tools use the GGUF's."
            self.card = self.card._replace(notices=(notice,))

        special_vocabulary = SpecialVocabulary(
            vocabulary.control_tokens,
            vocabulary.user_defined_tokens,
            self.card.bos_text,
            self.card.eos_text,
            self.eog_tokens,
            adds_space_prefix=bool(self._spaced_newline),
        )
        self.chat = ChatFormat(
            self.card.template, special_vocabulary, None if template else tool_template
        )
        if template and self.chat.template_error:
            raise InferQueueError(self.chat.template_error)

    def _visible_pieces(self, vocabulary: _Vocabulary) -> list[bytes]:
        """Returns each token's text in an answer, which is empty for most control tokens."""
        specials = self.chat.special_tokens.by_placeholder.values()
        visible = {special.token for special in specials if special.visible}
        hidden = (set(vocabulary.control_tokens.values()) - visible) | set(self.eog_tokens)
        return [b"" if id in hidden else piece for id, piece in enumerate(vocabulary.pieces)]

    def encode(self, text: str) -> list[int]:
        return self.encode_spans([text]).tolist()

    def encode_part(self, text: str, controls: bool) -> array[int]:
        spans = [text] if controls else self.chat.split_special_spellings(text)
        return self._tokenize_spans(spans, scope=None)

    def encode_spans(self, spans: Sequence[str], scope: str | None = None) -> array[int]:
        ids = self._tokenize_spans(spans, scope)
        if self.bos_tokens and self.bos_tokens[0] not in ids[:1]:  # A template may have added it.
            ids.insert(0, self.bos_tokens[0])
        return ids

    def encode_continuation(self, text: str, scope: str | None = None) -> array[int]:
        if not self._spaced_newline:
            return self._tokenize(text, scope)
        # A newline takes the space that SentencePiece adds, and then both are dropped.
        return self._tokenize("\n" + text, scope)[len(self._spaced_newline) :]

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        return self.encode_spans(self.chat.render(messages, (), variables).spans).tolist()

    def encode_image(self, image: Image) -> array[int]:
        """Returns an image's prompt tokens. This works even while the weights are unloaded."""
        from scheduler.backends.llama.multimodal.projector import Projector

        assert self._mmproj is not None
        with self._projector_lock:
            if self._projector is None:
                self._projector = Projector(self._mmproj, self._model, on_gpu=False, threads=1)
        return self._projector.tokenize(image)

    def _tokenize_spans(self, spans: Sequence[str], scope: str | None) -> array[int]:
        ids = self._tokenize(spans[0], scope)
        for span in spans[1:]:
            ids += self.encode_continuation(span, scope)
        return ids

    def _tokenize(self, text: str, scope: str | None = None) -> array[int]:
        """Tokenizes a text in parts, which are cut just before special tokens.

        Long parts are cached under `scope`, unless that is None. A chat's history is cut in the
        same places in each of its requests, so those parts hit the cache. Cutting also keeps
        llama.cpp fast, since its time grows with the square of the number of special tokens in one
        call.
        """
        if self._wordpiece:
            return self._wordpiece.encode(text.encode(errors="replace").decode())
        if self._normalizes_to_nfc:
            text = unicodedata.normalize("NFC", text)
        cuts = [0]
        for match in self._cut_point.finditer(text):
            if match.start() - cuts[-1] >= _MIN_PART_CHARS:
                cuts.append(match.start())
        ids = array("i")
        for start, end in pairwise([*cuts, len(text)]):
            data = text[start:end].encode(errors="replace")
            if scope is None or len(data) < _MIN_PART_CHARS:
                ids += self._tokenize_part(data)
            else:
                ids += self._cache.get_or_tokenize(data, scope, self._tokenize_part)
        return ids

    def _tokenize_part(self, data: bytes) -> array[int]:
        # At worst, SentencePiece turns a space into a mark of three bytes, each of them a token.
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()
        add_special = False
        parse_special = True
        arguments = (self._vocab, data, len(data), ids, len(ids), add_special, parse_special)
        stack_bytes = _STACK_BYTES_PER_CHAR * len(data)
        count = call_with_stack(stack_bytes, partial(llama.llama_tokenize, *arguments))
        return array("i", ctypes.string_at(ids, count * ctypes.sizeof(ctypes.c_int32)))

    def prepare_sampling(self, sampling: SamplingParams) -> list[CompiledSampler]:
        compiled = []
        if sampling.dry:
            compiled.append(self.dry_sampler(sampling.dry))
        if sampling.grammar:
            compiled.append(self.compile_grammar(sampling.grammar))
        return compiled

    def compile_grammar(self, lark: str) -> CompiledSampler:
        compiled = self._compiled.get(lark)
        if compiled is None:
            compiled = CompiledSampler(self._grammar_compiler.compile(lark))
            self._compiled[lark] = compiled
        return compiled

    def dry_sampler(self, dry: DryParams) -> CompiledSampler:
        """Returns a cached DRY sampler for requests to clone, since building one is slow."""
        compiled = self._compiled.get(dry)
        if compiled is None:
            breakers = (ctypes.c_char_p * len(dry.breakers))(*map(str.encode, dry.breakers))
            penalty = (dry.multiplier, dry.base, dry.allowed_length, dry.window)
            sampler = llama.llama_sampler_init_dry(self._vocab, *penalty, breakers, len(breakers))
            compiled = CompiledSampler(sampler)
            weakref.finalize(compiled, llama.llama_sampler_free, sampler).atexit = False
            self._compiled[dry] = compiled
        return compiled

    def infill_sampler(self) -> Any:
        """Returns a new instance of llama.cpp's sampler for fill-in-the-middle."""
        return llama.llama_sampler_init_infill(self._vocab)
