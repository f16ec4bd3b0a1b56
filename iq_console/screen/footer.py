"""Draws the console's last line, which lists the most useful keys of the current view."""

from __future__ import annotations

from rich.text import Text

from iq_console.screen.keys.action import Action
from iq_console.screen.keys.registry import available_actions
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import PaneContent
from iq_console.screen.widgets.policy_labels import POLICY_KEY_RANGE

_GAP = "  "


def draw_footer(ui: UiState, width: int) -> PaneContent:
    """List as many of the available actions as fit. The help and the palette have all of them."""
    actions = available_actions(ui)
    entries = {action: _entry(action, ui) for action in actions}
    while len(entries) > 1 and len(_GAP.join(entry.plain for entry in entries.values())) > width:
        del entries[max(reversed(entries), key=lambda action: action.drop_order)]

    content = PaneContent()
    left = 0
    for action, entry in entries.items():
        _add_click_targets(content, action, left, left + entry.cell_len)
        left += entry.cell_len + len(_GAP)
    content.lines.append(Text(_GAP).join(entries.values()))
    return content


def _entry(action: Action, ui: UiState) -> Text:
    label = action.label
    if action.key_hint == "q" and ui.replay is not None and ui.live is not None:
        label = "back"  # Here `q` only leaves the replay.
    return Text.assemble((action.key_hint, "bold cyan"), " ", label)


def _add_click_targets(content: PaneContent, action: Action, left: int, right: int) -> None:
    """Make a click on a footer entry press its key. In "-/+ speed", each sign presses its own."""
    hint = action.key_hint
    if hint == POLICY_KEY_RANGE:
        return
    shown_count = 1 if hint == "/" else hint.count("/") + 1
    *first_keys, last_key = action.keys[:shown_count]
    for key in first_keys:
        content.add_click_target(left, left + 2, "key", key.name)
        left += 2
    content.add_click_target(left, right, "key", last_key.name)
