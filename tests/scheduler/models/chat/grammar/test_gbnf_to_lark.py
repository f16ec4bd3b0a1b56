"""A translated grammar allows just what llama.cpp's does."""

import itertools
import re

import numpy as np
import pytest

from benchmarks.synthetic_models.gguf_writer import CHATML, byte_vocabulary
from benchmarks.synthetic_models.scripted_model import write_scripted_model
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.models.chat.grammar.gbnf_to_lark import translate

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    path = tmp_path_factory.mktemp("gbnf") / "m.gguf"
    return LlamaCodec(write_scripted_model(path, byte_vocabulary(), CHATML, np.full(8, 2)))


def allows(codec, grammar):
    matcher = codec.compile_grammar(translate(grammar, codec.encode, len(codec.pieces))).native

    def allowed(text):
        own = matcher.deep_copy()
        tokens = [3 + byte for byte in text.encode()]
        return own.try_consume_tokens(tokens) == len(tokens) and own.is_accepting()

    return allowed


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= word "ab"\nword ::= [a-b]*', "[ab]*ab"),
        ('root ::= ("a" | "ab") ("b" "(" | ")")', r"(a|ab)(b\(|\))"),
        ('root ::= | "a" root', "a*"),
        ('root ::= "a" root | ("(" | ")") root | "b" | " " root " "', r"[a()]*(b| [a()]*(b| b ) )"),
        ('root ::= x "b" root? \nx ::= [^(\\x29]+', r"([^()]+b)+"),
        ('root ::= name | name " " "(" root ")" | name " " "b"\nname ::= "a"+', r"a+( b| \(a+\))?"),
        ('root ::= (\n  "a" # one\n  | "b"\n){2, 3} ""', "[ab]{2,3}"),
        ('root ::= . [a-] "a"{1,} "b"{0}', r"(?s).[a-]a+"),
    ],
)
def test_every_short_text_is_judged_as_by_a_pattern(codec, grammar, pattern):
    allowed = allows(codec, grammar)
    texts = ["".join(t) for n in range(6) for t in itertools.product("ab() ", repeat=n)]
    expected = [text for text in texts if re.fullmatch(pattern, text)]
    assert [text for text in texts if allowed(text)] == expected != []


def test_escapes_and_signs_are_text(codec):
    allowed = allows(codec, r'root ::= "/|\"\\\n\u00e9\U0001F600" [\]\-^/|]')
    assert [allowed(f'/|"\\\né😀{last}') for last in "]-^/|a"] == [True] * 5 + [False]
