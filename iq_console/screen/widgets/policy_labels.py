"""Gives each scheduling policy the number key that selects it, and one colour in every view."""

from __future__ import annotations

from rich.text import Text

from iq_console.reports.formatting import sanitize
from iq_console.reports.terminal_plots import COLOURS
from scheduler.policies import LIVE

POLICY_BY_KEY = dict(zip("1234567890", LIVE, strict=False))
POLICY_KEY_RANGE = f"1-{list(POLICY_BY_KEY)[-1]}"


def policy_digit(policy: str) -> str:
    """Returns the number key that selects a scheduling policy, or a space if it has none."""
    return next((key for key, name in POLICY_BY_KEY.items() if name == policy), " ")


def policy_colour(policy: str) -> str:
    return COLOURS[list(LIVE).index(policy) % len(COLOURS)]


def policy_label(policy: str) -> Text:
    """Returns a policy's number key and name, such as "1 fifo", in that policy's colour.

    A recording may name an unknown policy, which gets only its name.
    """
    if policy not in LIVE:
        return Text(sanitize(policy))
    return Text(f"{policy_digit(policy)} {policy}", policy_colour(policy))
