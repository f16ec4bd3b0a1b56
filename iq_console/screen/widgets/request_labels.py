"""Formats a request's sender, prompt and answer for the tables that list requests."""

from __future__ import annotations

from collections.abc import Iterable
from textwrap import wrap

from rich.cells import cell_len
from rich.text import Text

from iq_console.reports.formatting import sanitize
from iq_console.screen.state.dashboard import sender_name
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_interface import PaneContent
from iq_console.screen.widgets.table import Column, index_of
from iq_console.screen.widgets.text_fitting import MIN_WRAP_WIDTH
from scheduler.core.events import RequestRecord

DRAFT_COLOUR = "cyan"  # The colour of output that came from accepted speculative drafts.


def selected_index(ui: UiState, records: Iterable[RequestRecord]) -> int | None:
    """Returns the position of the selected request among `records`, if it is there."""
    return index_of(ui.selected_request, (record.arrival.id for record in records))


def add_request_row(
    content: PaneContent, line: Text, record: RequestRecord, ui: UiState, width: int
) -> None:
    """Appends a request's row to a pane, clickable, and highlighted if the request is selected."""
    content.add_selectable_row(line, width, "request", record.arrival.id, ui.selected_request)


def sender_label(record: RequestRecord, width: int) -> Text:
    """Returns a table cell that says who sent a request.

    A name of the form `api-key/end-user` is shortened to the end user if it exceeds `width`.
    """
    name = sender_name(record)
    if name != record.arrival.tenant:
        return Text(name, "italic")
    if len(name) > width:
        name = name.partition("/")[2] or name
    injected_mark = "*" if record.arrival.origin == "injected" else ""
    return Text(sanitize(name[:80]) + injected_mark)


def sender_column(
    records: Iterable[RequestRecord], pane_width: int, heading: str = "tenant"
) -> Column:
    """Returns a table column wide enough for these requests' tenants, up to a fifth of the pane."""
    limit = max(8, pane_width // 5)
    widest = max((sender_label(record, limit).cell_len for record in records), default=0)
    return Column(heading, max(3, len(heading), min(limit, widest)))


def prompt_preview(record: RequestRecord) -> str:
    """Returns the start of a request's prompt, or the reason why it has no text to show."""
    arrival = record.arrival
    placeholder = "(private)" if arrival.private else "(filler, forced length)"
    return sanitize(arrival.text[:240]) or placeholder


def _answer_text(record: RequestRecord) -> Text:
    """Returns a request's latest output as one line, with accepted draft tokens in colour."""
    answer = record.answer
    text = Text()
    done = 0
    for draft_start, draft_end in record.drafted:
        text.append(sanitize(answer[done:draft_start]))
        text.append(sanitize(answer[max(done, draft_start) : draft_end]), DRAFT_COLOUR)
        done = max(done, draft_end)
    return text.append(sanitize(answer[done:]))


def answer_lines(record: RequestRecord, width: int) -> list[Text]:
    """Wraps a request's latest output into lines, with accepted draft tokens in colour."""
    answer = _answer_text(record)
    lines = []
    end = 0
    for plain_line in wrap(answer.plain, max(MIN_WRAP_WIDTH, width)):
        start = answer.plain.index(plain_line, end)
        end = start + len(plain_line)
        lines.append(answer[start:end])
    return lines


def answer_tail(record: RequestRecord, width: int) -> Text:
    """Returns as much of the end of a request's answer as fits on one line."""
    answer = _answer_text(record)
    start = max(0, len(answer) - max(1, width))
    while start < len(answer) and cell_len(answer.plain[start:]) >= width:
        start += 1  # Wide characters take two columns each.
    return Text("…" if start else "") + answer[start:]
