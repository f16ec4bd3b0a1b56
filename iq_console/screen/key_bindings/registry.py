"""The table of the console's keyboard shortcuts, in the order of the footer and the help."""

from __future__ import annotations

from functools import partial

from iq_console.screen.key_bindings import inject_traffic_actions as traffic
from iq_console.screen.key_bindings import replay_actions as replay
from iq_console.screen.key_bindings import server_actions as server
from iq_console.screen.key_bindings import view_actions as view
from iq_console.screen.key_bindings.action_types import Action, Key
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.policy_labels import POLICY_BY_KEY, POLICY_KEY_RANGE
from iq_console.screen.widgets.table import SCROLL_KEYS
from iq_console.server.operator_command_types import BURST_SIZE

_REQUEST_VIEWS = ("live", "timeline", "predictor", "cache")  # Their rows are requests.
_SCROLL_DESCRIPTIONS = {
    "up": "Move one up",
    "down": "Move one down",
    "pageup": "Move a page up",
    "pagedown": "Move a page down",
    "home": "Move to the top",
    "end": "Move to the bottom",
}

_row_action = partial(Action, availability="live", drop_order=0)
_people_action = partial(_row_action, views=("people",))
_model_action = partial(
    _row_action, views=("models",), works_on=lambda log: not log.has_only_upstreams
)
_replica_action = partial(
    _row_action, views=("replicas",), works_on=lambda log: log.is_cluster or not log.upstreams
)
_live_action = partial(Action, availability="live")
_replay_action = partial(Action, availability="replay")
_timeline_action = partial(Action, views=("timeline",))
_lab_action = partial(Action, views=("capacity",))

ACTIONS = [
    # On a live server
    _people_action(
        "h", "hold", [Key("h", "Hold or release the selected tenant", server.toggle_tenant_hold)]
    ),
    _people_action(
        "x",
        "cancel",
        [Key("x", "Cancel all the selected tenant's requests", server.cancel_tenant_requests)],
    ),
    _model_action("l", "load", [Key("l", "Load the selected model", server.load_model)]),
    _model_action(
        "u", "unload", [Key("u", "Unload the selected model, once idle", server.unload_model)]
    ),
    _model_action(
        "p", "pin", [Key("p", "Pin or unpin the selected model", server.toggle_model_pin)]
    ),
    _replica_action(
        "d",
        "drain",
        [Key("d", "Drain the selected replica, and free its GPU", server.drain_replica)],
    ),
    _replica_action(
        "s", "start", [Key("s", "Start the selected replica again", server.start_replica)]
    ),
    _replica_action("n", "new", [Key("n", "Add a replica", server.add_replica)]),
    _live_action(
        POLICY_KEY_RANGE,
        "policy",
        [
            Key(digit, f"Switch to {policy}", partial(server.switch_policy, policy=policy))
            for digit, policy in POLICY_BY_KEY.items()
        ],
        drop_order=1,
    ),
    _live_action(
        "b", "burst", [Key("b", f"Inject {BURST_SIZE} mixed prompts at once", traffic.inject_burst)]
    ),
    _live_action(
        "B",
        "custom",
        [Key("B", "Inject a burst of a chosen size, mix or file", traffic.open_burst_form)],
        views=("live", "timeline"),
        drop_order=5,
    ),
    _live_action(
        "a",
        "again",
        [Key("a", "Inject the last burst again, with its seeds", traffic.repeat_burst)],
        views=("live", "timeline"),
        drop_order=5,
    ),
    _live_action(
        "t",
        "traffic",
        [Key("t", "Start or stop steady traffic", traffic.toggle_steady_traffic)],
        drop_order=4,
    ),
    _live_action(
        "-/+",
        "rate",
        [
            Key("-", "Slow the steady traffic", partial(traffic.scale_steady_traffic, factor=0.8)),
            Key(
                "+",
                "Speed up the steady traffic",
                partial(traffic.scale_steady_traffic, factor=1.25),
            ),
        ],
        views=("live",),
        drop_order=6,
    ),
    _live_action(
        "[/]",
        "dial",
        [
            Key(
                "[",
                "Turn boost's dial towards shortest-first",
                partial(server.scale_dial, factor=1 / 1.4),
            ),
            Key("]", "Turn boost's dial towards FIFO", partial(server.scale_dial, factor=1.4)),
        ],
        views=("live", "compare"),
        drop_order=5,
    ),
    _live_action(
        "h",
        "hold",
        [Key("h", "Hold or release admission: nothing starts", server.toggle_admission_hold)],
        views=("live",),
        drop_order=4,
    ),
    _live_action(
        "n",
        "prompt",
        [Key("n", "Type a prompt", traffic.open_prompt_form)],
        views=("live", "timeline"),
        drop_order=4,
    ),
    _live_action(
        "x",
        "cancel",
        [Key("x", "Cancel the selected request", server.cancel_request)],
        views=("live", "timeline"),
        drop_order=3,
    ),
    _live_action(
        "f",
        "front",
        [Key("f", "Move the selected request to the front", server.move_request_to_front)],
        views=("live",),
        drop_order=4,
    ),
    # In a replay
    _replay_action(
        POLICY_KEY_RANGE,
        "what if",
        [
            Key(
                digit, f"Show the what-if for {policy}", partial(view.compare_policy, policy=policy)
            )
            for digit, policy in POLICY_BY_KEY.items()
        ],
        drop_order=5,
    ),
    _replay_action(
        "space", "pause", [Key("space", "Pause or play", replay.toggle_pause)], drop_order=1
    ),
    _replay_action(".", "step", [Key(".", "Step to the next event", replay.step)], drop_order=4),
    _replay_action(
        "-/+",
        "speed",
        [
            Key("-", "Play slower", partial(replay.change_speed, steps=-1)),
            Key("+", "Play faster", partial(replay.change_speed, steps=1)),
        ],
        drop_order=3,
    ),
    _replay_action(
        "[/]",
        "marks",
        [
            Key("[", "Jump to the previous mark", replay.seek_previous_mark),
            Key("]", "Jump to the next mark", replay.seek_next_mark),
        ],
        drop_order=4,
    ),
    # In the Timeline view
    _timeline_action(
        "←/→",
        "pan",
        [
            Key("left", "Pan back in time", partial(view.pan_timeline, direction=-1)),
            Key("right", "Pan forward in time", partial(view.pan_timeline, direction=1)),
        ],
    ),
    _timeline_action(
        "i/o/0",
        "zoom",
        [
            Key("i", "Zoom in", partial(view.scale_timeline_span, factor=0.5)),
            Key("o", "Zoom out", partial(view.scale_timeline_span, factor=2)),
            Key("0", "Fit the timeline, and follow the present", view.fit_timeline),
        ],
    ),
    _timeline_action(
        "s",
        "split",
        [
            Key(
                "s",
                "Show the last burst under two policies, side by side",
                view.toggle_side_by_side,
            )
        ],
    ),
    Action(
        "p",
        "compare",
        [Key("p", "Show the next policy's what-if", view.compare_next_policy)],
        views=("timeline", "compare"),
        drop_order=3,
    ),
    # In the Capacity view's queue lab
    _lab_action(
        "↑/↓",
        "select",
        [
            Key(
                "up",
                "Select the lab's parameter above",
                partial(view.select_lab_parameter, direction=-1),
            ),
            Key(
                "down",
                "Select the lab's parameter below",
                partial(view.select_lab_parameter, direction=1),
            ),
        ],
    ),
    _lab_action(
        "←/→",
        "adjust",
        [
            Key("left", "Lower the lab's parameter", partial(view.adjust_lab_parameter, steps=-1)),
            Key("right", "Raise the lab's parameter", partial(view.adjust_lab_parameter, steps=1)),
        ],
    ),
    _lab_action("g", "play", [Key("g", "Play or pause the queue lab", view.toggle_lab)]),
    _lab_action("e", "step", [Key("e", "Step the queue lab by a second", view.step_lab)]),
    _lab_action("0", "reset", [Key("0", "Reset the queue lab", view.reset_lab)]),
    # Seeking comes after the timeline and the lab, so that they keep the arrow keys in a replay.
    _replay_action(
        "←/→",
        "seek",
        [
            Key("left", "Seek back", partial(replay.seek, direction=-1)),
            Key("right", "Seek forward", partial(replay.seek, direction=1)),
        ],
    ),
    # In tables
    Action(
        "↑/↓",
        "select",
        [
            Key(name, description, partial(view.move_selection, rows=SCROLL_KEYS[name]))
            for name, description in _SCROLL_DESCRIPTIONS.items()
        ],
        views=(*_REQUEST_VIEWS, "people", "models", "replicas", "log"),
    ),
    Action(
        "enter",
        "open",
        [Key("enter", "Open the selected request", view.open_request)],
        views=_REQUEST_VIEWS,
        drop_order=3,
    ),
    Action(
        "enter",
        "requests",
        [Key("enter", "Show the selected tenant's requests", view.show_tenant_requests)],
        views=("people",),
    ),
    Action(
        "s",
        "sort",
        [
            Key("s", "Sort by the next column", view.sort_by_next_column),
            Key("S", "Sort the other way", view.reverse_sort),
        ],
        views=("live", "people", "predictor", "cache"),
    ),
    # Everywhere
    Action(
        "/",
        "filter",
        [
            Key("/", "Filter by id, tenant, class, model, state or text", view.open_filter_form),
            Key("escape", "Clear the filter and the selection", view.clear_filter_and_selection),
        ],
        drop_order=3,
    ),
    Action(
        "r",
        "replay",
        [Key("r", "Pick a recording to replay; serving goes on", replay.open_recordings_menu)],
        availability="not_read_only",
        drop_order=6,
    ),
    Action(
        "ctrl+p",
        "find",
        [Key("ctrl+p", "Find any action by name", lambda app: app.open_palette())],
        drop_order=7,
    ),
    Action(
        "tab",
        "view",
        [
            Key("tab", "Next view", partial(view.switch_view, direction=1)),
            Key("shift+tab", "Previous view", partial(view.switch_view, direction=-1)),
        ],
        drop_order=0,
    ),
    Action(
        "?",
        "help",
        [Key("?", "Explain the keys, the figures and the policies", lambda app: app.open_help())],
        drop_order=-1,
    ),
    Action(
        "q",
        "quit",
        [Key("q", "Quit, detach, or come back from a replay", server.quit_or_go_back)],
        drop_order=-1,
    ),
]


def available_actions(ui: UiState) -> list[Action]:
    """Returns the keyboard actions that apply to the current view and mode, such as live or replay.

    Where two actions share a key, only the earlier in `ACTIONS` is returned.
    """
    taken_keys: set[str] = set()
    available = []
    for action in ACTIONS:
        if not action.is_available(ui):
            continue
        keys = {key.name for key in action.keys}
        if not keys & taken_keys:
            taken_keys |= keys
            available.append(action)
    return available


def available_keys(ui: UiState) -> dict[str, Key]:
    """Returns the keyboard shortcuts that apply to the current view and mode, by the key's name."""
    return {key.name: key for action in available_actions(ui) for key in action.keys}
