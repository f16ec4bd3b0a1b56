"""Everything an operator can do, declared once. Keys, footer, help and palette derive from it."""

from __future__ import annotations

from iq_console.screen.keys.action import Action
from iq_console.screen.keys.server_actions import STEERING
from iq_console.screen.keys.view_actions import BROWSING
from iq_console.screen.state.ui_state import UiState

ACTIONS = [*STEERING, *BROWSING]


def available(ui: UiState) -> list[Action]:
    """Where two share a key, the one declared first has it."""
    taken: set[str] = set()
    found = []
    for one in ACTIONS:
        if one.applies(ui) and not taken & one.keys.keys():
            taken |= one.keys.keys()
            found.append(one)
    return found
