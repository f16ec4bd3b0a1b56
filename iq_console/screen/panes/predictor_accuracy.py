"""How the predictions have held up."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from rich.text import Text

from iq_console.reports import formatting
from iq_console.reports.terminal_plots import Series, plot
from iq_console.screen.state.dashboard import predicted_lengths
from iq_console.screen.state.ui_state import SortKeys, UiState
from iq_console.screen.widgets.pane_content import (
    Column,
    PaneContent,
    RowDemand,
    Table,
    paragraph,
    position_of,
    prompt_of,
    who,
    who_width,
    window_of,
)
from scheduler.core.events import RequestRecord
from scheduler.core.length_distribution import LengthDistribution
from workloads.predictor_eval.accuracy_metrics import (
    ScoredPrediction,
    kendall_tau,
    measure_accuracy,
    with_known_coverage,
)

_ORDERS: SortKeys[RequestRecord] = {
    "": lambda _: 0,
    "length": lambda r: -r.generated,
    "tenant": lambda r: r.arrival.tenant,
}
_KEPT = 400
_WINDOW = 30
_NOTHING = "No answer has ended by itself since it was predicted."


def _scored(ui: UiState) -> list[tuple[RequestRecord, ScoredPrediction]]:
    """Forced lengths say nothing of the predictor, but a mock run has no others to show."""
    mock = ui.dashboard.source_label == "MOCK"
    records = [
        record
        for record in ui.dashboard.request_log.ended
        if record.generated
        and record.prediction
        and record.prediction.by not in ("prior", "declared")
        and (mock or not record.arrival.forced)
    ]
    return [
        (
            r,
            ScoredPrediction(
                *_interval(predicted_lengths(r)),
                r.generated,
                r.end is None or r.end.reason != "stop",
            ),
        )
        for r in ui.matching(records)[-_KEPT:]
    ]


@lru_cache(maxsize=1024)
def _interval(lengths: LengthDistribution) -> tuple[int, int, int]:
    return lengths.interval()


def worst_rows(ui: UiState) -> list[RequestRecord]:
    under = [
        (point.actual / point.median, r) for r, point in _scored(ui) if point.actual > point.median
    ]
    worst = [record for _, record in sorted(under, key=lambda pair: -pair[0])][:12]
    return ui.sorted(worst, _ORDERS)


def underestimates_need(ui: UiState) -> RowDemand:
    rows = 1 + len(worst_rows(ui))
    return RowDemand(min(rows, 3), min(rows, 4), rows)


def scatter(ui: UiState, width: int, height: int) -> PaneContent:
    picture = PaneContent(title="Actual (up) against predicted tokens")
    if not (points := [point for _, point in _scored(ui)]):
        picture.lines = paragraph(_NOTHING, width, "dim")
        return picture
    values = [value for point in points for value in (point.median, point.actual)]
    ends = (min(values), max(values))
    series = [Series(ends, ends)]
    picture.footnote = "o ended  ^ cut off  line: exact"
    picture.legend_colours = {"o": "cyan", "^": "red"}
    for cut, marker, colour in ((False, "o", "cyan"), (True, "^", "red")):
        own = [point for point in points if point.censored == cut]
        series.append(
            Series(
                tuple(p.median for p in own), tuple(p.actual for p in own), marker, colour, False
            )
        )
    picture.lines = plot(tuple(series), width, height, log_x=True, log_y=True)
    return picture


def accuracy(ui: UiState, width: int, height: int) -> PaneContent:
    status = ui.dashboard.request_log.statuses.get("predictor")
    picture = PaneContent(
        paragraph(f"Predicting by {status.text}" if status else "", width), "Accuracy"
    )
    if not (points := [point for _, point in _scored(ui)]):
        return picture
    result = measure_accuracy(points)
    picture.lines += [
        Text(
            f"80% range held {formatting.percent(result.coverage_80)} of {len(with_known_coverage(points))}"
        ),
        Text(f"Rank correlation {formatting.number(result.kendall_tau)} (1 is best)"),
        Text(f"Over twice the guess: {formatting.percent(result.underestimated)}"),
    ]
    ends = sorted(set(np.linspace(min(10, len(points)), len(points), 16).astype(int).tolist()))
    windows = [points[max(0, end - _WINDOW) : end] for end in ends]
    taus = (kendall_tau([p.median for p in w], [p.actual for p in w]) or 0.0 for w in windows)
    if len(ends) > 1:
        series = (
            Series((ends[0], ends[0]), (0, 1), " ", joined=False),
            Series(tuple(ends), tuple(taus), colour="green"),
        )
        picture.lines += (drawn := plot(series, width, height - len(picture.lines)))
        picture.footnote = f"correlation over each last {_WINDOW}" * bool(drawn)
    return picture


def underestimates(ui: UiState, width: int, height: int) -> PaneContent:
    worst = worst_rows(ui)
    page = window_of(len(worst), position_of(ui.selected_request, worst), height - 1)
    records = [worst[i] for i in page]
    names = who_width(records, max(8, width // 5))
    sizes = (Column("predicted", 9, right=True), Column("actual", 7, right=True))
    columns = (Column("id", 6), Column("who", names), *sizes)
    table = Table((*columns, Column("times", 6, right=True), Column("prompt", 0, 1)), width)
    picture = PaneContent([table.heading], f"Worst underestimates{ui.sorted_by(_ORDERS)}")
    for record in records:
        median = predicted_lengths(record).interval()[1]
        cut = "+" * (record.end is not None and record.end.reason != "stop")
        picture.footnote = picture.footnote or "+ cut off, so it would have been longer" * bool(cut)
        figures = (
            who(record, names),
            str(median),
            f"{record.generated}{cut}",
            f"{record.generated / median:.1f}",
        )
        picture.add_request(
            table.row(f"#{record.arrival.id}", *figures, prompt_of(record)), record, ui, width
        )
    return picture
