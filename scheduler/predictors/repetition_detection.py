"""Notices an answer that has begun to repeat itself."""

from collections.abc import Sequence

CHECK_EVERY = 32
_MIN_REPEATED = 48
_MIN_ROUNDS = 3
_MAX_PERIOD = 200


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether it ends in the same run three times or more, over at least 48 tokens."""
    for period in range(1, min(_MAX_PERIOD, len(tokens) // _MIN_ROUNDS) + 1):
        if tokens[-1] == tokens[-1 - period]:
            span = max(_MIN_REPEATED, _MIN_ROUNDS * period)
            if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
                return True
    return False
