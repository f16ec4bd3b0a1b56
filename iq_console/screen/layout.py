"""Where each pane stands. Panes take rows by need, so an empty one costs a full one little."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from textual.geometry import Region

from iq_console.screen.panes import (
    capacity,
    event_log,
    models,
    people,
    policy_comparison,
    predictor_accuracy,
    prefix_cache,
    replicas,
    request_lists,
    timeline,
)
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import Painter, RowDemand

_BORDER = 2
_NARROW = 72
_WIDE = 120
_ANY = RowDemand(1, 1, 1000)


@dataclass(frozen=True)
class Pane:
    painter: Painter
    need: Callable[[UiState], RowDemand] | RowDemand = _ANY
    weight: int = 1  # for the width, beside others


Band = tuple[Pane, ...]


def _rows(view: str, width: int) -> list[Band]:
    """From the top. On a low screen the last are left out."""

    def beside(*panes: Pane, from_width: int = _NARROW) -> list[Band]:
        return [panes] if width >= from_width else [(pane,) for pane in panes]

    match view:
        case "live":
            queue = Pane(request_lists.queue, request_lists.queue_need, 3)
            running = Pane(request_lists.running, request_lists.running_need, 2)
            waits = Pane(request_lists.waits, request_lists.waits_need)
            return [
                *beside(queue, running, from_width=_WIDE),
                *beside(waits, Pane(policy_comparison.what_if, policy_comparison.what_if_need)),
                (Pane(policy_comparison.this_run, RowDemand(3, 3, 3)),),
            ]
        case "people":
            return [(Pane(people.people),), (Pane(people.person, RowDemand(2, 2, 2)),)]
        case "compare":
            outcomes = Pane(policy_comparison.outcomes, policy_comparison.outcomes_need)
            return [(outcomes,), (Pane(policy_comparison.latency_curves, RowDemand(5, 5, 1000)),)]
        case "predictor":
            scatter = Pane(predictor_accuracy.scatter, _ANY, 5)
            accuracy = Pane(predictor_accuracy.accuracy, _ANY, 4)
            worst = Pane(predictor_accuracy.underestimates, predictor_accuracy.underestimates_need)
            return [(scatter, accuracy) if width >= _NARROW else (accuracy,), (worst,)]
        case "capacity":
            return beside(Pane(capacity.littles_law, RowDemand(7, 7, 7)), Pane(capacity.lab))
        case "models":
            listed = Pane(models.models, models.models_need)
            chosen = Pane(models.model, models.model_need)
            return [(listed,), (chosen,), (Pane(models.loads, RowDemand(1, 1, 1000, stretch=1)),)]
        case "replicas":
            return [
                (Pane(replicas.replicas, replicas.replicas_need),),
                (Pane(replicas.replica, RowDemand(2, 3, 3)),),
                (Pane(replicas.changes, RowDemand(1, 1, 1000, stretch=1)),),
            ]
        case "cache":
            lists = beside(
                Pane(prefix_cache.conversations, _ANY, 5), Pane(prefix_cache.misses, _ANY, 4)
            )
            return [(Pane(prefix_cache.totals, RowDemand(3, 3, 3)),), *lists]
    return [(Pane(timeline.timeline if view == "timeline" else event_log.log),)]


def share_rows(needs: list[RowDemand], height: int) -> list[int]:
    """Each gets its least, then in turn what is fair, and then they grow alike to their most."""
    heights: list[int] = []
    for need in needs:
        spare = height - sum(heights)
        if spare < need.least + _BORDER and heights:
            break
        heights.append(min(spare, need.least + _BORDER))
    for i in range(len(heights)):
        heights[i] = max(
            heights[i], min(needs[i].fair + _BORDER, heights[i] + height - sum(heights))
        )
    while sum(heights) < height:
        hungry = [i for i, own in enumerate(heights) if own < needs[i].most + _BORDER]
        roomy = hungry or [max(range(len(heights)), key=lambda i: needs[i].stretch)]
        heights[min(roomy, key=heights.__getitem__)] += 1
    return heights


def arrange(ui: UiState, area: Region) -> Iterator[tuple[Painter, Region]]:
    rows = _rows(ui.view, area.width)
    y = area.y

    def need_of(row: Band) -> RowDemand:
        own = (pane.need if isinstance(pane.need, RowDemand) else pane.need(ui) for pane in row)
        return RowDemand(*map(max, zip(*own, strict=True)))

    for row, height in zip(rows, share_rows(list(map(need_of, rows)), area.height), strict=False):
        x = 0
        weights = sum(pane.weight for pane in row)
        for pane in row:
            width = (area.width - x) * pane.weight // weights
            yield pane.painter, Region(x, y, width, height)
            x = x + width
            weights = weights - pane.weight
        y += height
