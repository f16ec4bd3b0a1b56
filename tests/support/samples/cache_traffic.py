"""Prompts, and kinds of model, for the tests of the prefix cache."""

import random

from scheduler.core.settings import OffloadSize

# Both kinds of model can continue a cached prefix only from a checkpoint.
HYBRID = OffloadSize(unit_bytes=1, cell_bytes=1, state_bytes=10, checkpoints=True)
WINDOWED = OffloadSize(
    unit_bytes=2, cell_bytes=1, window_bytes=1, window_tokens=24, checkpoints=True
)


def words(seed, count):
    """Returns random tokens. Texts of one seed begin alike, whatever their lengths."""
    return random.Random(seed).choices(range(10, 1000), k=count)
