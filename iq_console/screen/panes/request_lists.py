"""Draws the main view's lists: waiting and running requests, and wait against service time."""

from __future__ import annotations

from collections import Counter
from functools import partial
from itertools import islice

from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.screen.panes.request_detail import wait_reason_label
from iq_console.screen.state import server_limits
from iq_console.screen.state.dashboard import DashboardState, predicted_lengths, sender_name
from iq_console.screen.state.ui_state import SortKeys, UiState
from iq_console.screen.widgets.bars import PHASE_LEGEND_COLOURS, PHASE_SYMBOLS, gauge
from iq_console.screen.widgets.model_labels import ModelLabels
from iq_console.screen.widgets.pane_interface import PaneContent, RowDemand
from iq_console.screen.widgets.request_labels import (
    DRAFT_COLOUR,
    add_request_row,
    answer_lines,
    answer_tail,
    prompt_preview,
    selected_index,
    sender_column,
    sender_label,
)
from iq_console.screen.widgets.table import FILL, Column, Table, number_column, visible_rows
from iq_console.screen.widgets.text_fitting import first_that_fits
from scheduler.core.events import RequestRecord
from scheduler.telemetry.request_log import served_s, waited_s

_MAX_LINES_PER_RUNNING_REQUEST = 8
_HIGH_WAIT_RATIO = 10  # A wait of more than this multiple of the service time is shown in red.
_SORT_KEYS: SortKeys[RequestRecord] = {
    "": lambda _: 0,
    # The wait is the time since arrival less the service, so this puts the longest wait first.
    "wait": lambda record: record.arrival.t + record.service_s,
    "tenant": sender_name,
    "predicted length": lambda record: -predicted_lengths(record).interval()[1],
    "prompt length": lambda record: -record.arrival.prompt_tokens,
}


def listed_queue(ui: UiState) -> list[RequestRecord]:
    return ui.memoized("listed queue", lambda: _filter_and_sort(ui, ui.dashboard.queue()))


def listed_running(ui: UiState) -> list[RequestRecord]:
    return ui.memoized("listed running", lambda: _filter_and_sort(ui, ui.dashboard.running()))


def _filter_and_sort(ui: UiState, records: list[RequestRecord]) -> list[RequestRecord]:
    """Applies the operator's filter and sort. With neither, this returns `records` itself."""
    matching = ui.filter_requests(records)
    return ui.sorted(matching, _SORT_KEYS) if ui.view in ui.sorts else matching


def _model_labels(dashboard: DashboardState, pane_width: int, drop_order: int = 0) -> ModelLabels:
    return ModelLabels(dashboard, max(8, pane_width // 7), drop_order)


# The queue


def queue_rows(ui: UiState) -> RowDemand:
    waiting = ui.dashboard.peak_waiting()
    return RowDemand.for_table(1 + waiting, minimum=4, preferred=8, stretch=1 if waiting else 0)


def draw_queue(ui: UiState, width: int, height: int) -> PaneContent:
    """Lists the waiting requests, each with its predicted length, ETA and wait reason.

    Only the rows on show are looked at, so a key press costs little even with thousands waiting.
    """
    dashboard = ui.dashboard
    queue = dashboard.queue()
    records = listed_queue(ui)
    count = f"{len(records)} of {len(queue)}" if ui.filter else str(len(records))
    content = PaneContent(title=f"Queue {count}{ui.sort_suffix(_SORT_KEYS)}")
    if not records:
        content.lines = [Text(_empty_queue_text(ui, width), "dim")]
        return content

    page = visible_rows(len(records), selected_index(ui, records), height - 1)
    shown = [records[index] for index in page]
    reasons = [wait_reason_label(record, dashboard) for record in shown]
    senders = sender_column(shown, width)
    models = _model_labels(dashboard, width)
    columns = (
        Column("#", len(str(len(queue))) + 1),
        Column("id", len(str(max(dashboard.request_log.live))) + 1, drop_order=3),
        senders,
        models.column,
        Column("predicted", 15, drop_order=1),
        number_column("wait", 5),
        number_column("ETA", 6, drop_order=2),
        Column("reason", max(10, min(width // 3, max(map(len, reasons))))),
        Column("prompt", FILL, drop_order=4),
    )
    table = Table(columns, width)
    content.lines.append(table.heading)

    def queue_row(record: RequestRecord, queue_index: int, reason: str) -> Text:
        id = record.arrival.id
        position = dashboard.queue_positions.get(id)
        eta = position.starts_in_s(dashboard.now) if position else None
        return table.row(
            Text.assemble(str(queue_index + 1), _move_arrow(dashboard.places_moved(id))),
            f"#{id}",
            sender_label(record, senders.width),
            models.label(record.arrival.model),
            _predicted_length_cell(record),
            fmt.seconds(waited_s(record, dashboard.now)),
            fmt.seconds_range(*eta) if eta else "",
            reason,
            Text(prompt_preview(record), "dim"),
        )

    for index, record, reason in zip(page, shown, reasons, strict=True):
        queue_index = index if records is queue else _queue_indices(dashboard)[record.arrival.id]
        key = ("queue row", queue_index, columns, width)
        line = dashboard.memoized(key, partial(queue_row, record, queue_index, reason))
        add_request_row(content, line, record, ui, width)

    if len(page) < len(records):
        paging = f"{page.start + 1}-{page.stop} of {len(records)}"
        top_senders = ui.memoized("top senders", lambda: _top_senders(records))
        content.footnote = first_that_fits(width - 2, f"{paging}: {top_senders}", paging)
    return content


def _empty_queue_text(ui: UiState, width: int) -> str:
    """Says that the queue is empty or, before a server's first request, how to send one."""
    if ui.filter:
        return "Nothing that matches waits."
    request_log = ui.dashboard.request_log
    if not ui.can_control_server or request_log.header is None or request_log.totals:
        return "Nothing waits."
    tips = "b sends a burst, n types a prompt, ? explains"
    url = request_log.header.url
    if not url:
        return tips
    return fmt.sanitize(first_that_fits(width, f"{tips}. Clients: {url}/v1", tips))


def _queue_indices(dashboard: DashboardState) -> dict[int, int]:
    """Returns each waiting request's index in the whole queue, by id."""
    return dashboard.memoized(
        "queue indices", lambda: {r.arrival.id: index for index, r in enumerate(dashboard.queue())}
    )


def _move_arrow(places_up: int) -> Text:
    if places_up > 0:
        return Text("↑", "bold green")
    return Text("↓", "bold red") if places_up < 0 else Text()


def _predicted_length_cell(record: RequestRecord) -> Text:
    if record.arrival.inputs:  # An embedding or reranking request generates nothing.
        return Text(f"{fmt.short_count(record.arrival.inputs):>4} inputs", "dim")
    if record.looping:
        return Text("looping", "red")
    low, median, high = map(fmt.short_count, predicted_lengths(record).interval(record.generated))
    if record.prediction is not None and record.prediction.by == "prior":
        return Text(f"{median:>4} (prior)", "dim")
    return Text.assemble(f"{median:>4} ", ("" if low == high else f"({low}-{high})", "dim"))


def _top_senders(records: list[RequestRecord]) -> str:
    counts = Counter(map(sender_name, records)).most_common(3)
    return fmt.sanitize(", ".join(f"{name[:20]} {count}" for name, count in counts))


# The running requests


def running_rows(ui: UiState) -> RowDemand:
    running = ui.dashboard.peak_running()
    return RowDemand(max(1, min(running, 4)), min(running, 8), 4 * running)


def draw_running(ui: UiState, width: int, height: int) -> PaneContent:
    """Lists the running requests, each with its progress and as much of its text as fits."""
    key = ("running", width, height, selected_index(ui, ui.dashboard.running()))
    return ui.memoized(key, lambda: _running_content(ui, width, height))


def _running_content(ui: UiState, width: int, height: int) -> PaneContent:
    """Builds the rows of the pane of running requests, which `draw_running` caches."""
    dashboard = ui.dashboard
    content = PaneContent(title=_running_title(dashboard))
    records = listed_running(ui)
    if not records:
        text = "Nothing that matches is running." if ui.filter else "Nothing is running."
        content.lines = [Text(text, "dim")]
        return content

    # Space is kept for the recent peak, so that rows do not jump each time a request ends.
    row_count = max(len(records), min(height, dashboard.peak_running()))
    lines_each = max(1, min(_MAX_LINES_PER_RUNNING_REQUEST, height // row_count))
    senders = sender_column(records, width, heading="")
    models = _model_labels(dashboard, width)
    page = visible_rows(len(records), selected_index(ui, records), height // lines_each)
    for index in page:
        record = records[index]
        line = _progress_row(record, width, senders, models, with_answer=lines_each == 1)
        add_request_row(content, line, record, ui, width)
        content.lines += _text_lines(record, width, lines_each - 1)

    if len(page) < len(records):
        content.footnote = f"{len(records) - len(page)} more"
    elif any(record.drafted for record in records):
        content.footnote = "█ accepted drafts"
        content.legend_colours = {"█": DRAFT_COLOUR}
    return content


def _running_title(dashboard: DashboardState) -> str:
    """Returns a title such as "Running 3/8" and, under `--slots auto`, what limits the batch."""
    running = len(dashboard.running())
    slots = server_limits.total_slots(dashboard)
    title = f"Running {running}/{slots}" if slots else "Running 0"
    limit = server_limits.batch_limit(dashboard)
    if limit is None:
        return title
    if limit != "cap" or running >= slots:
        return f"{title}, limit: {limit}"
    # A request that waits although the batch is under its cap shows a reason of its own.
    return title if dashboard.queue() else f"{title}, under the cap"


def _progress_row(
    record: RequestRecord, width: int, senders: Column, models: ModelLabels, with_answer: bool
) -> Text:
    """Draws a running request's progress through its prefill, or towards its predicted length."""
    phase = record.phases[-1][1]
    label: str = phase
    if phase == "prefill" and record.arrival.forwarded:
        # An upstream tells nothing of a request until its first token, or until its whole answer.
        label = "sent"
        done = 0
        expected = record.arrival.prompt_tokens
        counts = f"~{fmt.short_count(expected)} in"
    elif phase == "prefill":
        done = record.computed
        expected = record.arrival.prompt_tokens + record.generated
        counts = f"{fmt.short_count(done)}/{fmt.short_count(expected)}"
    else:
        done = record.generated
        _, expected, _ = predicted_lengths(record).interval()
        counts = f"{fmt.short_count(done)}/~{fmt.short_count(expected)}"
    if record.looping:
        style = "red"
    elif done > expected:
        style = "yellow"
    else:
        style = PHASE_SYMBOLS[phase].style

    short_bar_width = 8
    columns = (
        Column("id", max(4, 1 + len(str(record.arrival.id)))),
        senders,
        models.column,
        Column("phase", 7, drop_order=3 if with_answer else 1),
        Column("bar", short_bar_width if with_answer else FILL, drop_order=2),
        number_column("tokens", 10),
        Column("answer", FILL, drop_order=4, min_width=16, shown=with_answer),
    )
    table = Table(columns, width)
    return table.row(
        Text(f"#{record.arrival.id}", "bold"),
        sender_label(record, senders.width),
        models.label(record.arrival.model),
        Text("looping" if record.looping else label, style),
        gauge(done / max(1, expected), short_bar_width if with_answer else table.fill_width, style),
        counts,
        answer_tail(record, table.fill_width) if with_answer else "",
    )


def _text_lines(record: RequestRecord, width: int, count: int) -> list[Text]:
    """Returns exactly `count` lines of a running request's prompt and the end of its answer."""
    lines = []
    if count > 1 or not record.answer:
        lines.append(Text(prompt_preview(record), "dim"))
    answer_count = count - len(lines)
    if answer_count > 1:
        lines += answer_lines(record, width)[-answer_count:]
    elif answer_count == 1:
        lines.append(answer_tail(record, width))
    while len(lines) < count:
        lines.append(Text())
    return lines[:count]


# Wait against service


def wait_bars_rows(ui: UiState) -> RowDemand:
    count = len(ui.dashboard.request_log.ended) + len(ui.dashboard.running())
    return RowDemand(max(1, min(count, 3)), min(count, 3), min(count, 12), stretch=2)


def draw_wait_bars(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws a bar for each running or recently finished request, all on one time scale.

    Each bar shows the time that the request waited, and then the time that it ran.
    """
    dashboard = ui.dashboard
    finished = (r for r in reversed(dashboard.request_log.ended) if r.started_s is not None)
    records = ui.filter_requests([*dashboard.running(), *islice(finished, 200)])[:height]
    key = ("wait bars", width, height, selected_index(ui, records))
    return ui.memoized(key, lambda: _wait_bars_content(ui, records, width))


def _wait_bars_content(ui: UiState, records: list[RequestRecord], width: int) -> PaneContent:
    """Builds the pane that has a bar for each request, split into waiting and running time."""
    content = PaneContent(title="Wait / service", legend_colours=PHASE_LEGEND_COLOURS)
    if not records:
        content.lines = [Text("No request has run yet.", "dim")]
        return content
    now = ui.dashboard.now
    times = [(waited_s(record, now), served_s(record, now)) for record in records]
    longest_s = max(wait_s + service_s for wait_s, service_s in times) or 1.0
    senders = sender_column(records, width, heading="")
    models = _model_labels(ui.dashboard, width, drop_order=3)
    columns = (
        Column("id", 1 + max(len(str(record.arrival.id)) for record in records), drop_order=2),
        senders,
        models.column,
        Column("bar", FILL, min_width=6),
        number_column("times", 11, drop_order=1),
        number_column("ratio", 5, drop_order=3),
    )
    table = Table(columns, width)
    content.footnote = "░ wait  █ service"
    if table.has_column("ratio"):
        content.footnote += "  ratio"

    bar_width = table.fill_width
    for record, (wait_s, service_s) in zip(records, times, strict=True):
        # The service always gets a character, however brief it was.
        wait_chars = min(bar_width - 1, round(wait_s / longest_s * bar_width))
        service_chars = max(
            1, min(bar_width - wait_chars, round(service_s / longest_s * bar_width))
        )
        ratio = wait_s / service_s if service_s else 0.0
        ratio_text = f"{ratio:.1f}" if ratio < 100 else fmt.short_count(ratio)
        line = table.row(
            f"#{record.arrival.id}",
            sender_label(record, senders.width),
            models.label(record.arrival.model),
            Text.assemble(("░" * wait_chars, "yellow"), ("█" * service_chars, "green")),
            f"{fmt.seconds(wait_s)}/{fmt.seconds(service_s)}",
            Text(ratio_text, "red" if ratio > _HIGH_WAIT_RATIO else ""),
        )
        add_request_row(content, line, record, ui, width)
    return content
