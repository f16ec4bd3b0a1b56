"""The table of actions, from which the footer and the help page are made."""

from screens import BURST_RECORDING

from iq_console.screen.help_text import help_lines
from iq_console.screen.key_bindings.registry import ACTIONS, available_actions
from iq_console.screen.state.event_sources import LiveSource, ReplaySource
from iq_console.screen.state.ui_state import VIEWS, UiState


def test_every_action_is_in_the_help_and_is_available_in_some_view():
    help_text = " ".join(line.plain for line in help_lines(400))
    live = LiveSource(None)
    replay = ReplaySource(BURST_RECORDING)
    available = set()
    for view in VIEWS:
        available.update(available_actions(UiState("owner", live=live, view=view)))
        available.update(available_actions(UiState("replay", replay=replay, view=view)))
    for action in ACTIONS:
        assert action in available
        assert action.keys[0].description in help_text
