"""Streamed text is the same wherever the tokens cut its bytes."""

import random
from itertools import pairwise

import pytest

from scheduler.backends.mock import MockCodec
from scheduler.serving.requests.detokenizer import Detokenizer
from scheduler.task import SamplingParams, Task


@pytest.mark.parametrize("seed", range(20))
def test_text_holds_no_half_character_and_no_part_of_a_stop_string(seed):
    data = "a😀 ST 日本 STO é STOP never".encode()
    cuts = sorted(random.Random(seed).sample(range(len(data)), 12))
    codec = MockCodec()
    codec.pieces = [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]
    detokenizer = Detokenizer(Task(tokens=[], sampling=SamplingParams(stop=("STOP", "zz"))), codec)
    text = "".join(detokenizer.add([token]) for token in range(len(codec.pieces)))
    assert (text + detokenizer.finish(), detokenizer.stopped) == ("a😀 ST 日本 STO é ", True)
