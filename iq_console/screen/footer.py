"""Draws the console's last line, which lists the most useful keys of the current view."""

from __future__ import annotations

from rich.text import Text

from iq_console.screen.key_bindings.action_types import Action
from iq_console.screen.key_bindings.registry import available_actions
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_interface import PaneContent
from iq_console.screen.widgets.policy_labels import POLICY_KEY_RANGE

_GAP = "  "


def draw_footer(ui: UiState, width: int) -> PaneContent:
    """Draws hints for as many of the current view's shortcut keys as fit on one line."""
    labels = {action: _label(action, ui) for action in available_actions(ui)}
    widths = {action: len(f"{action.key_hint} {label}{_GAP}") for action, label in labels.items()}
    while len(widths) > 1 and sum(widths.values()) - len(_GAP) > width:
        del widths[max(reversed(widths), key=lambda action: action.drop_order)]

    content = PaneContent()
    line = Text()
    for action in widths:
        left = len(line)
        line.append(action.key_hint, "bold cyan").append(f" {labels[action]}{_GAP}")
        _add_click_targets(content, action, left, len(line) - len(_GAP))
    line.rstrip()
    content.lines.append(line)
    return content


def _label(action: Action, ui: UiState) -> str:
    if action.key_hint == "q" and ui.replay is not None and ui.live is not None:
        return "back"  # Here `q` only leaves the replay.
    return action.label


def _add_click_targets(content: PaneContent, action: Action, left: int, right: int) -> None:
    """Makes a click on a footer entry press its key. In "-/+ speed", each sign presses its own."""
    hint = action.key_hint
    if hint == POLICY_KEY_RANGE:
        return
    shown_count = 1 if hint == "/" else hint.count("/") + 1
    *first_keys, last_key = action.keys[:shown_count]
    for key in first_keys:
        content.add_click_target(left, left + 2, "key", key.name)
        left += 2
    content.add_click_target(left, right, "key", last_key.name)
