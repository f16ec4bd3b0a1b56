"""Decides and serves. What is exported here is the public API; the rest is private."""

from scheduler.errors import InferQueueError

__all__ = ["InferQueueError"]
