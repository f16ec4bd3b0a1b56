"""A job between its acceptance and its end: its text so far, and what its listener has heard."""

from __future__ import annotations

from scheduler.backends.engine import Logprob
from scheduler.core.events import Advance, Ended
from scheduler.core.request import Request
from scheduler.models.chat.format import ChatFormat
from scheduler.serving.answer import Answer
from scheduler.serving.courier import Courier
from scheduler.serving.job import Job, Result, Update


class Flight:
    def __init__(self, job: Job, request: Request, courier: Courier, chat: ChatFormat) -> None:
        self.job, self.request, self._courier = job, request, courier
        self._marks = chat.marks if job.marked else chat.controls
        stops = job.sampling.stop
        self.answer = Answer([*{*stops, *map(self._marks.mark, stops)}])
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.asked = self.looping = False
        self._unsent = self._unshown = ""
        self._logprobs: list[Logprob] = []
        self._sent_beat = -1

    def add(self, token: int, piece: bytes, logprob: Logprob | None, beat: int) -> None:
        self.tokens.append(token)
        text = self.answer.add(piece, self._marks.of_token.get(token, ""))
        self._unshown += text
        if self.job.listener is not None:
            self._unsent += text
            if logprob is not None:
                self._logprobs.append(logprob)
            # Streams share one beat, so that they share one wake-up.
            if beat != self._sent_beat and self.send():
                self._sent_beat = beat

    def send(self) -> bool:
        if self.job.streams and self._unsent:
            self._tell(None)
            return True
        return False

    def advance(self) -> Advance:
        shown, self._unshown = self._marks.plain(self._unshown), ""
        request = self.request
        private = self.job.origin == "api"
        return Advance(request.id, request.computed, request.generated, shown, private)

    def end(self, ended: Ended) -> None:
        text = self.answer.finish()
        self._unshown += text
        self._unsent += text
        request = self.request
        self._tell(
            Result(
                ended.outcome,
                ended.reason,
                request.prompt_tokens,
                ended.output_tokens,
                self.cached_tokens,
                wait_s=max(0.0, ended.t - request.arrival_s - request.service_s),
                service_s=request.service_s,
            )
        )

    def _tell(self, result: Result | None) -> None:
        text = self._unsent if self.job.marked else self._marks.plain(self._unsent)
        self._courier.post(self.job, Update(text, self._logprobs, result))
        self._unsent, self._logprobs = "", []
