"""A replica in this process: a thread that loads the first model, and then works."""

from __future__ import annotations

import threading
from collections.abc import Callable

from scheduler.errors import cause_of
from scheduler.serving.messages import Errand, Gone, News
from scheduler.serving.worker import Inbox, Recipe, Worker


class LocalReplica:
    def __init__(self, recipe: Recipe, name: str, tell: Callable[[News], None]) -> None:
        self._recipe, self._name, self._tell = recipe, name, tell
        self._inbox = Inbox()
        threading.Thread(target=self._run, name="worker", daemon=True).start()

    def send(self, errand: Errand) -> None:
        self._inbox.put(errand)

    def _run(self) -> None:
        cause = ""
        try:
            Worker(self._name, self._recipe, self._inbox, self._tell).run()
        except Exception as error:  # whatever it was, no client may be left waiting
            cause = cause_of(error)
        self._tell(Gone(cause))
