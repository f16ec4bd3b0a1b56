"""Detects an answer that is stuck repeating itself, and so will likely run to `max_tokens`."""

from collections.abc import Sequence

# The server checks an answer each time that it has grown by this many tokens.
CHECK_EVERY = 32

# A list or a refrain repeats a little, so a loop needs both this many tokens and this many rounds.
_MIN_REPEATED_TOKENS = 48
_MIN_ROUNDS = 3
# Longer loops are not looked for, which bounds the cost of a check.
_MAX_PERIOD = 200


def is_looping(tokens: Sequence[int]) -> bool:
    """Returns whether an answer ends in one run of tokens repeated three times or more."""
    for period in range(1, min(_MAX_PERIOD, len(tokens) // _MIN_ROUNDS) + 1):
        if tokens[-1] == tokens[-1 - period]:
            span = max(_MIN_REPEATED_TOKENS, _MIN_ROUNDS * period)
            if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
                return True
    return False
