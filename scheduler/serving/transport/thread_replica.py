"""A replica in this process: a thread that loads the first model, and then works."""

from __future__ import annotations

import threading
from collections.abc import Callable

from scheduler.errors import describe_error
from scheduler.serving.replica_messages import CommandBatch, ReplicaMessage, ReplicaStopped
from scheduler.serving.worker.worker import Inbox, Worker, WorkerConfig


class ThreadReplica:
    def __init__(
        self, recipe: WorkerConfig, name: str, tell: Callable[[ReplicaMessage], None]
    ) -> None:
        self._recipe = recipe
        self._name = name
        self._tell = tell
        self._inbox = Inbox()
        threading.Thread(target=self._run, name="worker", daemon=True).start()

    def send(self, errand: CommandBatch) -> None:
        self._inbox.put(errand)

    def _run(self) -> None:
        cause = ""
        try:
            Worker(self._name, self._recipe, self._inbox, self._tell).run()
        except Exception as error:  # whatever it was, no client may be left waiting
            cause = describe_error(error)
        self._tell(ReplicaStopped(cause))
