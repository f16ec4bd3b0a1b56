"""Draws the dialog for one request: its wait reason, predicted length, history and text."""

from __future__ import annotations

import numpy as np
from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.reports import reason_code_text
from iq_console.screen.state.dashboard import MODEL_WAIT_REASONS, DashboardState, predicted_lengths
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.bars import phase_strip, sparkline
from iq_console.screen.widgets.pane_interface import PaneContent
from iq_console.screen.widgets.request_labels import answer_lines, prompt_preview
from iq_console.screen.widgets.table import index_of
from iq_console.screen.widgets.text_fitting import paragraph
from scheduler.core.events import RequestRecord
from scheduler.core.length_distribution import EDGES
from scheduler.telemetry.request_log import estimated_counts, is_waiting, served_s, waited_s
from workloads.simulate.policy_what_if import timeline_of

# A paused request is labelled with the cause of its preemption, unless it has one of these reasons.
_REASONS_SHOWN_OVER_A_PAUSE = ("held", "front", *MODEL_WAIT_REASONS)
_JUST_ARRIVED_S = 2.0


def wait_reason_label(record: RequestRecord, dashboard: DashboardState) -> str:
    """Returns a few words on why a queued request waits.

    For example, "paused for ann" means that it was preempted for a request of the user ann.
    """
    reason = dashboard.wait_reasons()[record.arrival.id]
    if record.phases[-1][1] == "paused" and reason not in _REASONS_SHOWN_OVER_A_PAUSE:
        if record.arrival.forwarded and record.started_s is None:
            return "to be sent again"
        preempted_for_request = record.gave_way_to is not None
        if preempted_for_request and record.paused_for == record.arrival.tenant:
            cause = f"#{record.gave_way_to}"
        else:
            cause = record.paused_for.rpartition("/")[2]
        return fmt.sanitize(reason_code_text.preemption_label(cause[:40], preempted_for_request))
    if reason:
        return fmt.sanitize(reason_code_text.wait_label(reason))
    just_arrived = dashboard.now - record.arrival.t < _JUST_ARRIVED_S
    return "just arrived" if just_arrived else "not ranked yet"


def draw_request_detail(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws the dialog of the selected request: its state, predicted length, timeline and text."""
    dashboard = ui.dashboard
    record = dashboard.find_request(ui.selected_request)
    if record is None:
        return PaneContent([Text("That request is no longer kept.")], "Request", "esc close")
    arrival = record.arrival
    end_s = record.end.t if record.end else dashboard.now
    lines = [
        *paragraph(_state_sentence(record, dashboard), width, "bold"),
        *paragraph(_facts(record, dashboard), width),
        Text(),
        *_prediction_lines(record, width),
        Text(),
        *paragraph(_history_sentence(record, dashboard.now), width),
        phase_strip(timeline_of(record), arrival.t, end_s, dashboard.now, width),
        Text(),
        *paragraph(prompt_preview(record), width, "dim")[:2],
    ]
    lines += answer_lines(record, width)[-max(1, height - 2 - len(lines)) :]
    title = f"Request #{arrival.id}  {fmt.sanitize(arrival.request_id[:60])}".rstrip()
    if ui.can_control_server and record.end is None:
        return PaneContent(lines, title, "x cancel  f to the front  esc close")
    return PaneContent(lines, title, "esc close")


def _state_sentence(record: RequestRecord, dashboard: DashboardState) -> str:
    """Describes a request's state: how it ended, that it is running, or where and why it waits."""
    if record.end is not None:
        return f"{record.end.outcome.replace('_', ' ').capitalize()} ({record.end.reason})."
    if not is_waiting(record):
        return f"Running: it was started under {record.policy}."
    id = record.arrival.id
    label = wait_reason_label(record, dashboard)
    position = dashboard.queue_positions.get(id)
    reason = dashboard.wait_reasons()[id]
    if position is None or not reason:
        return f"In the queue: {label}."
    number = 1 + (index_of(id, (queued.arrival.id for queued in dashboard.queue())) or 0)
    sentence = (
        f"Number {number} in the queue, {label}: {reason_code_text.wait_explanation(reason)}."
    )
    eta = position.starts_in_s(dashboard.now)
    if eta:
        sentence += f" Likely to start in {fmt.seconds_range(*eta)}."
    return sentence


def _facts(record: RequestRecord, dashboard: DashboardState) -> str:
    """Describes a request's tenant, token counts, cache hit, drafts, last run and replicas."""
    arrival = record.arrival
    sender = arrival.tenant
    if len(dashboard.models()) > 1:
        sender += f" on {arrival.model}"
    origin = f"{arrival.origin}, forced length" if arrival.forced else arrival.origin
    estimated = estimated_counts(arrival, record.end)
    cached = f"{fmt.about(record.cached_tokens, 'cached' in estimated)} cached"
    if record.miss:
        cached += f"; {reason_code_text.cache_miss_label(record.miss, record.changed_at)}"
    facts = (
        f"{sender}, class {arrival.service_class}, {origin}. "
        f"{fmt.about(arrival.prompt_tokens, 'prompt' in estimated)} prompt tokens ({cached}), "
        f"{fmt.about(record.generated, 'output' in estimated)} generated of at most "
        f"{arrival.max_tokens}."
    )
    drafts = record.end.drafts if record.end else None
    if drafts and drafts.drafted:
        facts += f" Of {drafts.drafted} draft tokens, {drafts.accepted} were accepted."
    earlier = arrival.handover
    if earlier:
        facts += f" It was #{earlier.id} before the restart, at {earlier.output_tokens} tokens."
    if record.replicas:
        facts += f" {reason_code_text.replicas_sentence(record.replicas)}"
    return facts


def _prediction_lines(record: RequestRecord, width: int) -> list[Text]:
    """Describes a request's predicted length, and draws its distribution as a histogram."""
    if record.prediction is None:
        return []
    lengths = predicted_lengths(record)
    low, median, high = lengths.interval()
    text = f"Predicted {median} tokens, 80% within {low}-{high}, by {record.prediction.by}."
    if record.looping:
        text += f" It is looping, so it is expected to run to its limit of {lengths.cap}."
    elif record.generated and record.end is None:
        _, median_now, _ = lengths.interval(record.generated)
        text += f" After {record.generated}: about {median_now} in all."
    # The bins are on a logarithmic scale. The last one includes the chance of reaching the cap.
    chances = -np.diff([*lengths.survival[:-1], 0.0])
    histogram = sparkline(chances.tolist(), float(chances.max()), min(len(chances), width - 12))
    return [
        *paragraph(text, width),
        Text.assemble(f"{EDGES[1]} ", (histogram, "cyan"), f" {lengths.cap}"),
    ]


def _history_sentence(record: RequestRecord, now: float) -> str:
    phases = ", ".join(
        f"{phase} +{fmt.seconds(t - record.arrival.t)}" for t, phase in record.phases[-12:]
    )
    totals = f"Waited {fmt.seconds(waited_s(record, now))}"
    totals += f", served {fmt.seconds(served_s(record, now))}"
    if record.pauses == 1:
        totals += ", preempted once"
    elif record.pauses:
        totals += f", preempted {record.pauses} times"
    return f"{totals}: {phases}."
