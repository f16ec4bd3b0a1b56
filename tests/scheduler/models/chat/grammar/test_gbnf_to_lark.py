"""A GBNF grammar that is translated to Lark allows exactly the text that the original does."""

import itertools
import re

import numpy as np
import pytest

from benchmarks.synthetic_models.gguf_writer import CHATML, byte_vocabulary
from benchmarks.synthetic_models.scripted_model import write_scripted_model
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.models.chat.grammar.gbnf_to_lark import translate

pytestmark = pytest.mark.model

FIRST_BYTE_TOKEN = 3
SHORT_TEXTS = ["".join(text) for n in range(6) for text in itertools.product("ab() ", repeat=n)]


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    path = tmp_path_factory.mktemp("gbnf") / "m.gguf"
    return LlamaCodec(write_scripted_model(path, byte_vocabulary(), CHATML, np.full(8, 2)))


def compile_gbnf(codec, grammar):
    """Compiles a GBNF grammar, and returns a function that says whether it matches a text."""
    matcher = codec.compile_grammar(translate(grammar, codec.encode, len(codec.pieces))).native

    def matches(text):
        copy = matcher.deep_copy()
        tokens = [FIRST_BYTE_TOKEN + byte for byte in text.encode()]
        return copy.try_consume_tokens(tokens) == len(tokens) and copy.is_accepting()

    return matches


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
def test_a_grammar_matches_the_same_short_texts_as_its_regex(codec, grammar, pattern):
    matches = compile_gbnf(codec, grammar)
    expected = [text for text in SHORT_TEXTS if re.fullmatch(pattern, text)]
    assert expected
    assert [text for text in SHORT_TEXTS if matches(text)] == expected


def test_escapes_and_operators_inside_literals_are_text(codec):
    matches = compile_gbnf(codec, r'root ::= "/|\"\\\n\u00e9\U0001F600" [\]\-^/|]')
    assert [matches(f'/|"\\\né😀{last}') for last in "]-^/|a"] == [True] * 5 + [False]
