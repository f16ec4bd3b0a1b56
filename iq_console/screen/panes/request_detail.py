"""One request: its prediction, its history, and why it stands where it does."""

from __future__ import annotations

import numpy as np
from rich.text import Text

from iq_console.reports import formatting, reason_text
from iq_console.screen.panes.timeline import strip
from iq_console.screen.state.dashboard import MODEL_REASONS, DashboardState, predicted_lengths
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import (
    PaneContent,
    answer_lines,
    levels,
    paragraph,
    position_of,
    prompt_of,
)
from scheduler.core.events import RequestRecord
from scheduler.core.length_distribution import EDGES
from scheduler.telemetry.request_log import is_waiting, served_s, waited_s
from workloads.simulate.what_if import timeline_of

_BEYOND_A_PAUSE = ("held", "front", *MODEL_REASONS)
_JUST_CAME_S = 2.0


def why_waiting(record: RequestRecord, dashboard: DashboardState) -> str:
    """In a few words."""
    reason = dashboard.wait_reasons()[record.arrival.id]
    if record.phases[-1][1] == "paused" and reason not in _BEYOND_A_PAUSE:
        whom = record.paused_for.rpartition("/")[2]
        if record.gave_way_to is not None and record.paused_for == record.arrival.tenant:
            whom = f"#{record.gave_way_to}"
        return formatting.sanitize(
            reason_text.pause_label(whom[:40], record.gave_way_to is not None)
        )
    if not reason:
        return "just came" if dashboard.now - record.arrival.t < _JUST_CAME_S else "not ranked yet"
    return formatting.sanitize(reason_text.wait_label(reason))


def _standing(record: RequestRecord, dashboard: DashboardState) -> str:
    if record.end is not None:
        return f"{record.end.outcome.replace('_', ' ').capitalize()} ({record.end.reason})."
    if not is_waiting(record):
        return f"Running: it was started under {record.policy}."
    id = record.arrival.id
    place = dashboard.places.get(id)
    reason = dashboard.wait_reasons()[id]
    if place is None or not reason:
        return f"In the queue: {why_waiting(record, dashboard)}."
    position = (position_of(id, dashboard.queue()) or 0) + 1
    starts = place.starts_in_s(dashboard.now)
    why = f"{why_waiting(record, dashboard)}: {reason_text.wait_explanation(reason)}"
    likely = f" Likely to start in {formatting.seconds_range(*starts)}." if starts else ""
    return f"Number {position} in the queue, {why}.{likely}"


def _prediction(record: RequestRecord, width: int) -> list[Text]:
    if record.prediction is None:
        return []
    lengths = predicted_lengths(record)
    low, median, high = lengths.interval()
    text = f"Predicted {median} tokens, 80% within {low}-{high}, by {record.prediction.by}."
    if record.looping:
        text += f" It is looping, so it is expected to run to its cap of {lengths.cap}."
    elif record.generated and record.end is None:
        text += f" After {record.generated}: about {lengths.interval(record.generated)[1]} in all."
    # Each bar is the chance of one step up the logarithmic scale; the last also holds the cap's.
    chances = -np.diff([*lengths.survival[:-1], 0.0])
    bars = levels(chances.tolist(), float(chances.max()), min(len(chances), width - 12))
    return [
        *paragraph(text, width),
        Text.assemble(f"{EDGES[1]} ", (bars, "cyan"), f" {lengths.cap}"),
    ]


def detail(ui: UiState, width: int, height: int) -> PaneContent:
    dashboard = ui.dashboard
    if (record := dashboard.find(ui.selected_request)) is None:
        return PaneContent([Text("That request is no longer kept.")], "Request", "esc close")
    arrival = record.arrival
    now = dashboard.now
    spent = (
        f"Waited {formatting.seconds(waited_s(record, now))}, served "
        f"{formatting.seconds(served_s(record, now))}"
    )
    history = ", ".join(
        f"{phase} +{formatting.seconds(t - arrival.t)}" for t, phase in record.phases[-12:]
    )
    miss = reason_text.cache_miss_label(record.miss, record.changed_at)
    model = f" on {arrival.model}" if len(dashboard.models()) > 1 else ""
    facts = (
        f"{arrival.tenant}{model}, class {arrival.service_class}, {arrival.origin}"
        f"{', forced length' * arrival.forced}. {arrival.prompt_tokens} prompt tokens "
        f"({record.cached_tokens} cached{'; ' * bool(miss)}{miss}), "
        f"{record.generated} generated of at most {arrival.max_tokens}."
    )
    if record.end and (drafts := record.end.drafts) and drafts.drafted:
        facts += f" Of {drafts.drafted} drafts, {drafts.accepted} were accepted."
    if record.replicas:
        facts += f" {reason_text.replicas_sentence(record.replicas)}"
    lines = [
        *paragraph(_standing(record, dashboard), width, "bold"),
        *paragraph(facts, width),
        Text(),
        *_prediction(record, width),
        Text(),
        *paragraph(f"{spent}, paused {record.pauses} times: {history}.", width),
        strip(timeline_of(record), arrival.t, record.end.t if record.end else now, now, width),
        Text(),
        *paragraph(prompt_of(record), width, "dim")[:2],
    ]
    lines += answer_lines(record, width)[-max(1, height - 2 - len(lines)) :]
    keys = "x cancel  f to the front  " * (ui.controls_server and record.end is None)
    title = f"Request #{arrival.id}  {formatting.sanitize(arrival.request_id[:60])}".rstrip()
    return PaneContent(lines, title, f"{keys}esc close")
