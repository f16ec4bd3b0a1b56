"""Waits for a full batch, and runs it to the end together."""

from scheduler.core.queueing.policy import ReplicaView
from scheduler.core.request import ReplicaRequest
from scheduler.policies.fifo import Fifo


class StaticBatch(Fifo):
    name = "static-batch"
    promise = "Full batches in arrival order; each slot waits for its batch's longest answer."

    def admits(self, request: ReplicaRequest, floor: ReplicaView) -> bool:
        if floor.running:
            return all(running.state_since_s == floor.now for running in floor.running.values())
        return floor.draining or len(floor.queue) >= min(floor.slots, floor.estimates.batch_size)
