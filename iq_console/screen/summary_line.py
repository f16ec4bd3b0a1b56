"""One line of plain words: who waits, why, and whether the policy helps."""

from __future__ import annotations

from collections import Counter

from iq_console.reports import reason_text
from iq_console.reports.formatting import sanitize
from iq_console.screen.state.dashboard import MODEL_REASONS, DashboardState
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import ModelLabels, fitting, key_of

_TOLD_REASONS = ("share", "held", "memory")
_MODEL_STATES = {
    "unloaded": "not loaded",
    "loading": "which is loading",
    "failed": "which failed to load",
    "swapping": "which is swapping out",
}
_LEAST_GAIN = 0.05


def _causes(dashboard: DashboardState) -> list[str]:
    """The two largest groups that wait: for a model, which is no tenant's doing, or for a slot."""
    total = len(dashboard.queue())
    labels = ModelLabels(dashboard, 32)
    models = Counter[tuple[str, str]]()
    names = Counter[str]()
    by_reason = Counter[tuple[str, str]]()
    for (name, model, reason), count in dashboard.waiting_counts().items():
        if reason in MODEL_REASONS:
            models[model, reason] += count
        else:
            names[name] += count
            by_reason[name, reason] += count
    causes = Counter[str]()
    for (model, reason), count in models.items():
        lead = f"{count} " if count < total else ""
        causes[f"{lead}for {labels.of(model)}, {_MODEL_STATES[reason]}"] = count
    for name, count in names.most_common(1):
        text = sanitize(name[:24]) + (f" {count}" if count < total else "")
        for reason in _TOLD_REASONS:
            if by_reason[name, reason] > ((count - 1) / 2 if reason == "share" else 0):
                text += f", {reason_text.wait_label(reason)}"
                break
        causes[text] = count
    return [text for text, _ in causes.most_common(2)]


def _standing(dashboard: DashboardState) -> list[str]:
    """From the fullest wording to the briefest."""
    assert dashboard.request_log.header is not None
    queue = dashboard.queue()
    busy = len(dashboard.running())
    most = max(busy, dashboard.slots)
    slots = f"{busy} of {most} slots busy" if most else "0 running"
    if limit := dashboard.batch_limit:
        limited = queue and (limit != "cap" or busy >= dashboard.slots)
        slots = f"{busy} running" + (
            f", batch limited by {reason_text.BATCH_LIMITS[limit]}" if limited else ""
        )
    awaited = {model for _, model, reason in dashboard.waiting_counts() if reason == "loading"}
    loads = (one.terms.name for one in dashboard.models() if one.state == "loading")
    if loading := next((name for name in loads if name not in awaited), ""):
        slots = f"{slots}, " * bool(busy) + f"loading {sanitize(loading[:24])}"
    if dashboard.request_log.all_replicas_down:
        return [f"{len(queue)} waiting, and no replica works", "No replica works"][not queue :]
    if not queue:
        return [f"Nobody waits, {slots}", "Nobody waits"] if busy else ["Idle"]
    waiting = f"{len(queue)} waiting"
    if dashboard.request_log.controls.held:
        return [f"{waiting}: admission is held, and nothing starts", f"{waiting}, held"]
    causes = _causes(dashboard)
    whole = f"{waiting} ({'; '.join(causes)})"
    return [f"{whole}, {slots}", whole, f"{waiting} ({causes[0]})", waiting]


def _policy(ui: UiState) -> list[str]:
    result = ui.what_if
    policy = ui.dashboard.request_log.controls.policy
    if result is None or policy not in result.policies or not result.is_conclusive:
        return []
    if suggestion := result.suggestion():
        name, gain = suggestion
        press = f"press {key_of(name)}: " * ui.controls_server
        return [f"{lead}{name} would be {gain:.0%} quicker (SIMULATED)" for lead in (press, "")]
    if policy == "fifo":
        return []
    # After a switch the simulation is of what it would have done, given all this traffic.
    saved = -result.wait_change(policy)
    if abs(saved) < _LEAST_GAIN:
        return [f"{policy} and FIFO {same} (SIMULATED)" for same in ("wait alike here", "tie")]
    verb = "save" if saved > 0 else "add"
    verb = (
        f"{verb}s" if result.single_policy and result.current_policy == policy else f"would {verb}"
    )
    whose = f"{'of' if saved > 0 else 'to'} FIFO's wait"
    return [f"{policy} {verb} {abs(saved):.0%} {words} (SIMULATED)" for words in (whose, "vs FIFO")]


def summary_line(ui: UiState, width: int) -> str:
    standing = _standing(ui.dashboard)
    found = ui.diagnosis()
    clauses = _policy(ui)
    if found.name not in ("idle", "healthy", "queue-bound") and ui.dashboard.request_log.live:
        # The diagnosis is of the last minute, and memory limits nothing while nobody waits.
        past = found.name == "memory-bound" and not ui.dashboard.queue()
        name = f"lately {found.name}" if past else found.name
        told = f"{name}: {found.evidence}"
        clauses = [*(f"{told}; {clause}" for clause in clauses), told, name]
    lines = [f"{one}; {clause}" for one in standing[:2] for clause in clauses]
    return fitting(width, *lines, *standing)
