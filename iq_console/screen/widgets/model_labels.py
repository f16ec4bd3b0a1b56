"""Shortens model names for narrow columns, and gives each load state its symbol."""

from __future__ import annotations

from collections.abc import Sequence
from os.path import commonprefix

from rich.cells import cell_len

from iq_console.reports.formatting import sanitize
from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.model_status import ModelStatus
from iq_console.screen.widgets.bars import Symbol
from iq_console.screen.widgets.table import Column
from scheduler.core.events import ModelState

_MODEL_SYMBOLS: dict[ModelState, Symbol] = {
    "loaded": Symbol("●", "green"),
    "loading": Symbol("▶", "yellow"),
    "unloaded": Symbol("○", "dim"),
    "failed": Symbol("!", "bold red"),
}


def model_symbol(model: ModelStatus) -> Symbol:
    return _MODEL_SYMBOLS["failed" if model.is_down else model.state]


def short_names(names: Sequence[str], width: int) -> dict[str, str]:
    """Abbreviates each model name to `width` characters, keeping the part that tells it apart."""
    return {name: _shorten(name, names, width) for name in names}


def _shorten(name: str, names: Sequence[str], width: int) -> str:
    if len(name) <= width:
        return name
    prefixes = (commonprefix([name, other]) for other in names if other != name)  # noqa: RUF071
    shared = max(map(len, prefixes), default=0)
    if shared > 0 and shared >= width - 2:  # Cutting only the end would lose the difference.
        name = f"…{name[min(shared, len(name) - width + 1) :]}"
    return name if len(name) <= width else f"{name[: width - 1]}…"


class ModelLabels:
    """Short names for the server's models, and a table column for them.

    The column is hidden when the server has only one model.
    """

    def __init__(self, dashboard: DashboardState, max_width: int, drop_order: int = 0) -> None:
        names = [model.name for model in dashboard.models()]
        self._labels = short_names(names, max_width)
        width = max([len("model"), *map(cell_len, self._labels.values())])
        self.column = Column("model", width, drop_order, shown=len(names) > 1)

    def label(self, model: str) -> str:
        return sanitize(self._labels.get(model, model))
