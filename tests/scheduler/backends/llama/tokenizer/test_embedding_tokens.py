"""The tokens that embedders and rerankers are given, against those of `transformers`."""

import string
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_cpp_files import vocabulary
from tiny_models.encoders import SPECIAL, word_pieces

from benchmarks.synthetic_models.gguf_writer import byte_vocabulary, write_gguf
from iq_console.api.prompts.embedding_inputs import build_rerank_request
from iq_console.api.prompts.embedding_truncation import Truncation
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.errors import InferQueueError
from scheduler.models.sources.pull import EMBEDDER, pull
from scheduler.models.sources.smollm_to_gguf import write_and_close
from scheduler.task import Caller

pytestmark = pytest.mark.model
TEXTS = [
    "사과 시계 가 दिल दाल தமிழ் น้ำ สวัสดี مَرْحَبًا",
    "Où est le Café? İstanbul ΟΔΟΣ Straße über e\u0301",
    "図書館はどこですか がぎ 𠀀 😀👩\u200d💻 ❤\ufe0f",
    "a\x00b\u200bc\x1cd\x85e\u2028f\ufffdg\xadh\ti",
    f"{'x' * 100} {'x' * 101} {'ab' * 40_000} end",
    "a [SEP] b[MASK]c [sep] [unused0] [UNK] ##a ▁ a▁b covid Covid",
    "",
]
CLASSIFICATION_HEAD = {"cls.output.weight": np.zeros((1, 64), np.float32)}


@pytest.fixture(scope="module")
def default_embedder():
    return LlamaCodec(pull(EMBEDDER)), transformers.AutoTokenizer.from_pretrained(EMBEDDER)


def assert_same_tokens(codec, tokenizer, text):
    start, end = codec.text_affixes
    assert [*start, *codec.encode_part(text, True), *end] == tokenizer(text).input_ids


def test_the_default_embedder_tokenizes_every_script_as_transformers_does(default_embedder):
    for text in [*TEXTS, "several words " * 6000]:
        assert_same_tokens(*default_embedder, text)


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text(max_size=8) | st.sampled_from([*SPECIAL, " ", "##", "ing"])).map("".join))
def test_the_default_embedder_tokenizes_any_text_as_transformers_does(default_embedder, text):
    assert_same_tokens(*default_embedder, text)


def write_word_pieces(path, words, added, flags):
    """Write a WordPiece vocabulary in the form that llama.cpp's converter gives it."""
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_causal_attention(False)
    writer.add_tokenizer_model("bert")
    rest = [*words[len(SPECIAL) :], added]
    writer.add_token_list(SPECIAL + [w[2:] if w.startswith("##") else f"▁{w}" for w in rest])
    normal = [kinds.NORMAL] * (len(rest) - 1)
    writer.add_token_types([kinds.CONTROL] * len(SPECIAL) + normal + [kinds.USER_DEFINED])
    for id, name in enumerate(("pad", "unk", "bos", "sep", "mask")):
        getattr(writer, f"add_{name}_token_id")(id)
    for name, value in flags.items():
        writer.add_bool(f"tokenizer.ggml.normalizer.{name}", value)
    write_and_close(writer)
    return path


@pytest.mark.parametrize(
    ("more_letters", "flags", "lowercase", "strip_accents"),
    [
        ("", {}, True, True),
        ("ACOSéù가", {}, False, False),
        ("éù가", {}, True, False),
        ("ACOSéù가", {"lowercase": True}, True, True),
        ("", {"lowercase": False}, False, False),
        ("ACOSéù가", {"lowercase": False, "strip_accents": True}, False, True),
    ],
)
def test_case_and_accents_follow_the_files_flags_or_else_its_vocabulary(
    tmp_path, more_letters, flags, lowercase, strip_accents
):
    words = word_pieces(f"{string.ascii_lowercase}▁{more_letters}")
    tokenizer = transformers.BertTokenizer(
        {word: id for id, word in enumerate(words)}, lowercase, strip_accents=strip_accents
    )
    tokenizer.add_tokens(["covid"])
    codec = LlamaCodec(write_word_pieces(tmp_path / "m.gguf", words, "covid", flags))
    for text in TEXTS:
        assert_same_tokens(codec, tokenizer, text)


def pair_tokens(codec, query, document, limit=512):
    """Return the tokens that the API gives a reranker for a query and a document."""
    terms = SimpleNamespace(kind="reranks")
    served_model = SimpleNamespace(
        codec=codec, name="m", version=0, settings=terms, context_tokens=limit
    )
    truncation = Truncation(codec, limit, enabled=True)
    request = build_rerank_request(query, [document], served_model, Caller(), "d", truncation)
    return list(request.tasks[0].tokens)


def write_encoder(path, architecture, keys, tensors):
    common_keys = {".attention.causal": False, "tokenizer.ggml.add_eos_token": True}
    common_keys |= {"tokenizer.ggml.seperator_token_id": 2}
    return write_gguf(path, architecture, common_keys | keys, tensors, byte_vocabulary(end="</s>"))


@pytest.mark.parametrize(
    ("architecture", "add_sep", "expected"),
    [
        ("modern-bert", True, "<s>q</s>d</s>"),
        ("modern-bert", False, "<s>q</s>d</s>"),
        ("bert", True, "<s>q</s></s>d</s>"),  # RoBERTa and XLM-R have this architecture.
        ("bert", None, "<s>q</s></s>d</s>"),
        ("bert", False, "<s>q</s>d</s>"),
    ],
)
def test_each_family_has_its_own_separators(tmp_path, architecture, add_sep, expected):
    keys = {} if add_sep is None else {"tokenizer.ggml.add_sep_token": add_sep}
    codec = LlamaCodec(write_encoder(tmp_path / "m.gguf", architecture, keys, CLASSIFICATION_HEAD))
    pieces = [codec.pieces_with_special[id] for id in pair_tokens(codec, "q", "d")]
    assert b"".join(pieces).decode() == expected


@pytest.mark.parametrize(
    ("tokenizer", "composes"), [("modern-bert", True), ("qwen2", True), ("roberta-bpe", False)]
)
def test_accents_are_composed_where_transformers_does_so(tmp_path, tokenizer, composes):
    keys = {"tokenizer.ggml.pre": tokenizer}
    codec = LlamaCodec(write_encoder(tmp_path / "m.gguf", "bert", keys, CLASSIFICATION_HEAD))
    assert (pair_tokens(codec, "q", "e\u0301") == pair_tokens(codec, "q", "\xe9")) == composes


def test_only_a_model_with_a_head_reranks(tmp_path):
    pooler = {"cls.weight": np.zeros((64, 64), np.float32)}
    assert LlamaCodec(write_encoder(tmp_path / "a.gguf", "bert", {}, pooler)).kind == "embeds"
    with pytest.raises(InferQueueError, match="no classification head"):
        LlamaCodec(write_encoder(tmp_path / "b.gguf", "bert", {".pooling_type": 4}, pooler))


def test_a_rerank_template_is_tokenized_whole_and_its_texts_stay_text():
    codec = LlamaCodec(vocabulary("gpt-2"))
    template = "<Document>: {document}\n<Query>: {query}<|endoftext|>"
    codec.card = codec.card._replace(rerank_template=template)
    texts = {"query": "What is {document}?", "document": "Paris is a city.\n"}
    assert pair_tokens(codec, **texts) == codec.encode(template.format(**texts))
    assert pair_tokens(codec, "q", "d<|endoftext|>").count(codec.eog_tokens[0]) == 1
    cut = pair_tokens(codec, "Why?", "Paris " * 500, limit=40)
    assert cut == codec.encode(template.format(query="Why?", document=" ".join(["Paris"] * 30)))
    assert len(cut) == 40
