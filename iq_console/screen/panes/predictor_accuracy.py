"""Draws the Predictor view, which compares predicted output lengths with the actual ones."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.reports.terminal_plots import Series, plot
from iq_console.screen.state.dashboard import predicted_lengths
from iq_console.screen.state.ui_state import SortKeys, UiState
from iq_console.screen.widgets.pane_interface import PaneContent, RowDemand
from iq_console.screen.widgets.request_labels import (
    add_request_row,
    prompt_preview,
    selected_index,
    sender_column,
    sender_label,
)
from iq_console.screen.widgets.table import FILL, Column, Table, number_column, visible_rows
from iq_console.screen.widgets.text_fitting import paragraph
from scheduler.core.events import RequestRecord
from scheduler.core.length_distribution import LengthDistribution
from workloads.predictor_eval.accuracy_metrics import (
    ScoredPrediction,
    kendall_tau,
    measure_accuracy,
    with_known_coverage,
)

_MAX_SCORED_REQUESTS = 400
_MAX_UNDERESTIMATES = 12
_CORRELATION_WINDOW = 30  # Each point of the correlation plot is over this many requests.
_SORT_KEYS: SortKeys[RequestRecord] = {
    "": lambda _: 0,
    "length": lambda record: -record.generated,
    "tenant": lambda record: record.arrival.tenant,
}


@lru_cache(maxsize=1024)
def _cached_interval(lengths: LengthDistribution) -> tuple[int, int, int]:
    return lengths.interval()


def _was_cut_off(record: RequestRecord) -> bool:
    return record.end is None or record.end.reason != "stop"


def _scored_requests(ui: UiState) -> list[tuple[RequestRecord, ScoredPrediction]]:
    """Returns the latest finished requests, each with its predicted and actual output length.

    Requests are left out if their length was known in advance or a default was assumed, since
    neither tests the length predictor. So are those with a forced length, unless the model is the
    mock.
    """
    # A forced length says nothing about the predictor, but a mock run has no other kind to show.
    include_forced = ui.dashboard.source_label == "MOCK"
    records = [
        record
        for record in ui.dashboard.request_log.ended
        if record.generated
        and record.prediction
        and record.prediction.by not in ("prior", "declared")
        and (include_forced or not record.arrival.forced)
    ]
    scored = []
    for record in ui.filter_requests(records)[-_MAX_SCORED_REQUESTS:]:
        interval = _cached_interval(predicted_lengths(record))
        scored.append((record, ScoredPrediction(*interval, record.generated, _was_cut_off(record))))
    return scored


def draw_scatter(ui: UiState, width: int, height: int) -> PaneContent:
    """Plots actual against predicted length on log scales, with a diagonal for an exact match."""
    title = "Actual (up) against predicted tokens"
    points = [point for _, point in _scored_requests(ui)]
    if not points:
        why = "No request with a predicted length has finished yet."
        return PaneContent(paragraph(why, width, "dim"), title)

    def markers(cut_off: bool, marker: str, colour: str) -> Series:
        chosen = [point for point in points if point.censored == cut_off]
        predicted = tuple(point.median for point in chosen)
        actual = tuple(point.actual for point in chosen)
        return Series(predicted, actual, marker, colour, joined=False)

    lengths = [length for point in points for length in (point.median, point.actual)]
    diagonal = (min(lengths), max(lengths))
    series = (
        Series(diagonal, diagonal),
        markers(cut_off=False, marker="o", colour="cyan"),
        markers(cut_off=True, marker="^", colour="red"),
    )
    lines = list(plot(series, width, height, log_x=True, log_y=True))
    return PaneContent(lines, title, "o ended  ^ cut off  line: exact", {"o": "cyan", "^": "red"})


def draw_accuracy(ui: UiState, width: int, height: int) -> PaneContent:
    """Shows the length predictor's accuracy figures, and plots its rank correlation over time."""
    content = PaneContent(title="Accuracy")
    status = ui.dashboard.request_log.statuses.get("predictor")
    if status:
        content.lines += paragraph(f"Predicting by {status.text}", width)
    points = [point for _, point in _scored_requests(ui)]
    if not points:
        return content
    accuracy = measure_accuracy(points)
    judged = len(with_known_coverage(points))
    content.lines += [
        Text(f"80% range held {fmt.percent(accuracy.coverage_80)} of {judged}"),
        Text(f"Rank correlation {fmt.number(accuracy.kendall_tau)} (1 is best)"),
        Text(f"Over twice the prediction: {fmt.percent(accuracy.underestimated)}"),
    ]
    chart = _correlation_plot(points, width, height - len(content.lines))
    if chart:
        content.lines += chart
        content.footnote = f"correlation over each last {_CORRELATION_WINDOW}"
    return content


def _correlation_plot(points: list[ScoredPrediction], width: int, height: int) -> list[Text]:
    """Plots Kendall's tau of predicted and actual lengths, over a sliding window of requests."""
    window_ends = np.linspace(min(10, len(points)), len(points), 16).astype(int).tolist()
    window_ends = sorted(set(window_ends))
    if len(window_ends) < 2:
        return []
    taus = []
    for end in window_ends:
        window = points[max(0, end - _CORRELATION_WINDOW) : end]
        taus.append(kendall_tau([p.median for p in window], [p.actual for p in window]) or 0.0)
    # Two blank markers keep 0 and 1 on the vertical axis.
    axis_range = Series((window_ends[0], window_ends[0]), (0, 1), " ", joined=False)
    curve = Series(tuple(window_ends), tuple(taus), colour="green")
    return list(plot((axis_range, curve), width, height))


def listed_underestimates(ui: UiState) -> list[RequestRecord]:
    """Returns the requests whose output exceeded its predicted median by the largest factor."""
    factors = [
        (point.actual / point.median, record)
        for record, point in _scored_requests(ui)
        if point.actual > point.median
    ]
    factors.sort(key=lambda pair: -pair[0])
    return ui.sorted([record for _, record in factors[:_MAX_UNDERESTIMATES]], _SORT_KEYS)


def underestimates_rows(ui: UiState) -> RowDemand:
    return RowDemand.for_table(1 + len(listed_underestimates(ui)), minimum=3, preferred=4)


def draw_underestimates(ui: UiState, width: int, height: int) -> PaneContent:
    """Lists the requests whose output length the predictor underestimated the most."""
    worst = listed_underestimates(ui)
    records = [worst[i] for i in visible_rows(len(worst), selected_index(ui, worst), height - 1)]
    senders = sender_column(records, width)
    columns = (
        Column("id", 6),
        senders,
        number_column("predicted", 9),
        number_column("actual", 7),
        number_column("times", 6),
        Column("prompt", FILL, drop_order=1),
    )
    table = Table(columns, width)
    content = PaneContent([table.heading], f"Worst underestimates{ui.sort_suffix(_SORT_KEYS)}")
    if any(map(_was_cut_off, records)):
        content.footnote = "+ cut off, so it would have been longer"
    for record in records:
        _, median, _ = predicted_lengths(record).interval()
        line = table.row(
            f"#{record.arrival.id}",
            sender_label(record, senders.width),
            str(median),
            f"{record.generated}+" if _was_cut_off(record) else str(record.generated),
            f"{record.generated / median:.1f}",
            prompt_preview(record),
        )
        add_request_row(content, line, record, ui, width)
    return content
