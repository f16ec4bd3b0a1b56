"""Waits for a full batch, and runs it to the end together."""

from scheduler.core.policy import View
from scheduler.core.request import Request
from scheduler.policies.fifo import Fifo


class StaticBatch(Fifo):
    name = "static-batch"
    promise = "Full batches in arrival order; each slot waits for its batch's longest answer."

    def admits(self, request: Request, view: View) -> bool:
        if view.running:
            return all(running.since_s == view.now for running in view.running.values())
        return view.draining or len(view.queue) >= view.settings.slots
