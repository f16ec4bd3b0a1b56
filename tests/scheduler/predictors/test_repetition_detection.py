"""An answer that loops is told apart from one that merely repeats a little."""

import random

from scheduler.predictors.repetition_detection import is_looping


def test_loops_are_told_from_lists():
    rng = random.Random(0)
    prose = [rng.randrange(500) for _ in range(300)]
    numbered_list = [token for number in range(60) for token in (number, 1, 2, 3)]
    assert is_looping(prose + prose[:20] * 3)
    assert is_looping([5] * 48)
    assert not is_looping(prose + prose[:40] * 2)
    assert not is_looping(numbered_list)
