"""Where each pane stands."""

from __future__ import annotations

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.widgets import ContentSwitcher

from iq_console.screen.canvas import Canvas
from iq_console.screen.desk import Desk
from iq_console.screen.guide import footer
from iq_console.screen.panes import (
    cache,
    capacity,
    header,
    log,
    policies,
    predictor,
    requests,
    timeline,
)


def compose_views(desk: Desk) -> ComposeResult:
    yield Canvas(header.header, desk, "header", grows=True)
    with ContentSwitcher(id="views", initial=desk.view):
        with Vertical(id="live"):
            with Horizontal(id="upper"):
                yield Canvas(requests.queue, desk, "queue")
                yield Canvas(requests.running, desk, "running")
            with Horizontal(id="lower"):
                with Vertical(id="lower-left"):
                    yield Canvas(requests.waits, desk, "waits")
                    yield Canvas(policies.this_run, desk, "this-run", grows=True)
                yield Canvas(policies.what_if, desk, "what-if")
        yield Canvas(timeline.timeline, desk, "timeline")
        with Vertical(id="compare"):
            yield Canvas(policies.outcomes, desk, "outcomes")
            yield Canvas(policies.latency_curves, desk, "latency-curves")
        with Vertical(id="predictor"):
            with Horizontal():
                yield Canvas(predictor.scatter, desk, "scatter")
                yield Canvas(predictor.accuracy, desk, "accuracy")
            yield Canvas(predictor.underestimates, desk, "underestimates")
        with Horizontal(id="capacity"):
            with Vertical(id="figures"):
                yield Canvas(capacity.littles_law, desk, "littles-law")
                yield Canvas(capacity.tenants, desk, "tenants")
            yield Canvas(capacity.lab, desk, "lab")
        with Vertical(id="cache"):
            yield Canvas(cache.totals, desk, "cache-totals")
            with Horizontal(id="cache-lists"):
                yield Canvas(cache.conversations, desk, "conversations")
                yield Canvas(cache.misses, desk, "misses")
        yield Canvas(log.log, desk, "log")
    yield Canvas(footer, desk, "footer", grows=True)
