"""Writes the header's one-line summary: who is waiting and why, and whether the policy helps.

Each part of the line has several variants, longest first, and the longest line that fits is used.
"""

from __future__ import annotations

from collections import Counter

from iq_console.reports import reason_code_text
from iq_console.reports.formatting import sanitize
from iq_console.screen.state import server_limits
from iq_console.screen.state.dashboard import MODEL_WAIT_REASONS, DashboardState
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.model_labels import ModelLabels
from iq_console.screen.widgets.policy_labels import policy_digit
from iq_console.screen.widgets.text_fitting import first_that_fits

_MODEL_WAIT_PHRASES = {
    "unloaded": "not loaded",
    "loading": "which is loading",
    "failed": "which failed to load",
    "swapping": "which is swapping out",
    "down": "whose upstream is down",
    "changing": "which is changing",
}
# These diagnoses would only repeat what the line says about the queue.
_UNREMARKABLE_DIAGNOSES = ("idle", "healthy", "queue-bound")
_MIN_NOTABLE_GAIN = 0.05  # A policy whose wait is within this fraction of FIFO's ties with it.


def summary_line(ui: UiState, width: int) -> str:
    """Returns a line such as "7 waiting (bob), 2 of 2 slots busy; boost saves 40% vs FIFO"."""
    queue_variants = _queue_variants(ui.dashboard)
    remarks = _policy_variants(ui)
    diagnosis = ui.diagnosis()
    if diagnosis.name not in _UNREMARKABLE_DIAGNOSES and ui.dashboard.request_log.live:
        name: str = diagnosis.name
        if name == "memory-bound" and not ui.dashboard.queue():
            # The diagnosis covers the last minute, and memory limits nothing while nothing waits.
            name = f"lately {name}"
        explained = f"{name}: {diagnosis.evidence}"
        remarks = [*(f"{explained}; {remark}" for remark in remarks), explained, name]
    # A remark is dropped before the queue's part is cut to less than its second wording.
    full_lines = [f"{queue}; {remark}" for queue in queue_variants[:2] for remark in remarks]
    return first_that_fits(width, *full_lines, *queue_variants)


def _queue_variants(dashboard: DashboardState) -> list[str]:
    """Returns wordings of the queue's state, longest first, so that one can fit the screen.

    The longest says how many requests wait, whose they are, and how many are running.
    """
    count = len(dashboard.queue())
    waiting = f"{count} waiting"
    if dashboard.request_log.all_replicas_down:
        noun = "upstream" if dashboard.request_log.has_only_upstreams else "replica"
        if not count:
            return [f"No {noun} is up"]
        return [f"{waiting}, and no {noun} is up", f"No {noun} is up"]
    if not count:
        if not dashboard.running():
            return ["Idle"]
        return [f"Nobody waits, {_slots_phrase(dashboard)}", "Nobody waits"]
    if dashboard.request_log.controls.held:
        return [f"{waiting}: admission is held, and nothing starts", f"{waiting}, held"]
    groups = _largest_waiting_groups(dashboard)
    with_groups = f"{waiting} ({'; '.join(groups)})"
    return [
        f"{with_groups}, {_slots_phrase(dashboard)}",
        with_groups,
        f"{waiting} ({groups[0]})",
        waiting,
    ]


def _slots_phrase(dashboard: DashboardState) -> str:
    """Says how many requests run, what limits the batch size, and whether a model is loading."""
    running = len(dashboard.running())
    slots = max(running, server_limits.total_slots(dashboard))
    limit = server_limits.batch_limit(dashboard)
    if limit is None:
        phrase = f"{running} of {slots} slots busy" if slots else "0 running"
    else:
        phrase = f"{running} running"
        if dashboard.queue() and (limit != "cap" or running == slots):
            phrase += f", batch limited by {reason_code_text.BATCH_LIMITS[limit]}"

    # A load that requests are waiting for is already named as their reason.
    awaited = {model for _, model, reason in dashboard.waiting_counts() if reason == "loading"}
    for model in dashboard.models():
        if model.state == "loading" and model.name not in awaited:
            loading = f"loading {sanitize(model.name[:24])}"
            return f"{phrase}, {loading}" if running else loading
    return phrase


def _largest_waiting_groups(dashboard: DashboardState) -> list[str]:
    """Returns phrases for the two largest groups of waiting requests, such as "bob 5, over share".

    Requests that wait for their model to load are grouped by model, since no tenant is to blame for
    that. Of the others, only the tenant with the most requests forms a group.
    """
    total = len(dashboard.queue())
    by_model = Counter[tuple[str, str]]()
    by_sender = Counter[str]()
    by_sender_and_reason = Counter[tuple[str, str]]()
    for (sender, model, reason), count in dashboard.waiting_counts().items():
        if reason in MODEL_WAIT_REASONS:
            by_model[model, reason] += count
        else:
            by_sender[sender] += count
            by_sender_and_reason[sender, reason] += count

    groups = Counter[str]()
    model_labels = ModelLabels(dashboard, max_width=32)
    for (model, reason), count in by_model.items():
        text = f"for {model_labels.label(model)}, {_MODEL_WAIT_PHRASES[reason]}"
        groups[text if count == total else f"{count} {text}"] = count
    for sender, count in by_sender.most_common(1):
        text = sanitize(sender[:24])
        if count < total:
            text += f" {count}"
        if 2 * by_sender_and_reason[sender, "share"] >= count:
            text += f", {reason_code_text.wait_label('share')}"
        elif by_sender_and_reason[sender, "held"]:
            text += f", {reason_code_text.wait_label('held')}"
        elif by_sender_and_reason[sender, "memory"]:
            text += f", {reason_code_text.wait_label('memory')}"
        groups[text] = count
    return [text for text, _ in groups.most_common(2)]


def _policy_variants(ui: UiState) -> list[str]:
    """Returns wordings, longest first, of how well the current scheduling policy is doing.

    They come from simulating the recent traffic under each policy. They suggest a better policy if
    there is one, and otherwise compare the current one with FIFO. The list is empty if there is
    nothing to say.
    """
    result = ui.what_if
    policy = ui.dashboard.request_log.controls.policy
    if result is None or policy not in result.policies or not result.is_conclusive:
        return []
    suggestion = result.suggestion()
    if suggestion:
        name, gain = suggestion
        claim = f"{name} would be {gain:.0%} quicker (SIMULATED)"
        return [f"press {policy_digit(name)}: {claim}", claim] if ui.can_control_server else [claim]
    if policy == "fifo":
        return []

    saved = -result.wait_change(policy)
    if abs(saved) < _MIN_NOTABLE_GAIN:
        return [
            f"{policy} and FIFO wait alike here (SIMULATED)",
            f"{policy} and FIFO tie (SIMULATED)",
        ]
    verb = "save" if saved > 0 else "add"
    preposition = "of" if saved > 0 else "to"
    # After a switch, the figure is what the policy would have done with all of the traffic.
    served_all = result.single_policy and result.current_policy == policy
    claim = f"{policy} {verb}s" if served_all else f"{policy} would {verb}"
    return [
        f"{claim} {abs(saved):.0%} {preposition} FIFO's wait (SIMULATED)",
        f"{claim} {abs(saved):.0%} vs FIFO (SIMULATED)",
    ]
