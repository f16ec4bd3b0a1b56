"""The service's record of a request for an upstream's model, whose output goes past the service."""

from __future__ import annotations

from dataclasses import replace

from scheduler.core import events as ev
from scheduler.serving.requests.request_state import RequestState, RequestUpdate
from scheduler.serving.requests.upstream_call import UpstreamCall


class ForwardedState(RequestState):
    """A `RequestState` with no tokens. Its counts are the dispatcher's, and then the upstream's."""

    call: UpstreamCall

    @property
    def generated(self) -> int:
        return self.request.generated

    def add_text(self, text: str) -> None:
        """Keeps some of the answer's text for the event stream."""
        self._unpublished_text += text

    def finish(self, ended: ev.Ended) -> RequestUpdate:
        update = super().finish(ended)
        result = update.result
        assert result is not None
        usage = ended.usage or ev.UpstreamUsage()
        if usage.prompt_tokens is not None:
            result = replace(result, prompt_tokens=usage.prompt_tokens)
        if usage.cached_tokens is not None:
            result = replace(result, cached_tokens=usage.cached_tokens)
        end = self.call.end
        if end is not None and end.reason == ended.reason:
            result = replace(result, error=end.error)
        return replace(update, result=result)
