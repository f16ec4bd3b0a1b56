"""The old server's side of a restart.

1. The parent process starts the new server, which checks its config and its models' files.
2. New POST requests are left unread, and those in flight get `--drain` seconds to finish.
3. The replicas stop, and leave their prefix cache in a file in memory.
4. The new server loads its model. Up to here, a failure brings this server back as it was.
5. The new server gets the unfinished requests, the state of the API and the idle connections.
6. This process relays those requests' tokens to their clients, and then exits. Under TLS it also
   decrypts the connections that it handed over, until each has had one response or timed out.
   It also goes on reading the answers that upstreams have started, which the new server counts.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from iq_console.api.stored_responses.transfer import ResponseChange, export_responses
from iq_console.server.options import ServerOptions
from iq_console.server.parent_process import messages as parent_msg
from iq_console.server.parent_process.descriptor_channel import DescriptorChannel, socket_pair
from iq_console.server.parent_process.link import ParentLink
from iq_console.server.restart import messages as msg
from iq_console.server.restart.serving_parts import ServingParts
from scheduler.errors import InferQueueError
from scheduler.serving.requests.handed_over_requests import ContinuedOutput, RequestRelay
from scheduler.serving.worker.background_model_loader import SLOWEST_BYTES_PER_S

POLL_INTERVAL_S = 0.02
# The new server gets this long to load, and the time to read its weights from a slow network disk.
_START_LIMIT_S = 300.0
_REPLY_LIMIT_S = 1.0
_KEPT_STDERR_LINES = 20
_MAX_CAUSE_CHARS = 1000


class Successor:
    """The new server of a restart, as the old one sees it.

    The control loop calls `advance` until `is_ready`, and then `hand_over`.
    """

    def __init__(
        self, parts: ServingParts, parent: ParentLink, options: ServerOptions, drain_s: float
    ) -> None:
        """Has the new server started. `options` are those that this server started with."""
        self.is_ready = False
        self.has_begun_draining = False
        self._parts = parts
        self._parent = parent
        self._drain_s = drain_s
        self._undo = ExitStack()  # This brings the old server back, if the restart is given up.
        self._content_ids: dict[str, str] | None = None
        self._context_tokens: dict[str, int] | None = None
        self._has_exited = threading.Event()
        self._is_serving_or_gone = threading.Event()
        self._response_replies = threading.Semaphore(0)
        self._has_exported_responses = False
        self._stderr_lines: deque[str] = deque(maxlen=_KEPT_STDERR_LINES)

        own_end, other_end = socket_pair()
        stderr_reader, stderr_writer = os.pipe()
        parent.send(parent_msg.StartSuccessor(), [other_end, stderr_writer])
        os.close(other_end)
        os.close(stderr_writer)
        self._channel = DescriptorChannel(own_end, msg.ToOldServer)
        self.send = self._channel.send
        self._relay = RequestRelay(self.send)
        self._stderr_thread = _start_thread(lambda: self._read_stderr(stderr_reader))
        _start_thread(self._read_messages)
        self._steps = self._prepare(options)

    def advance(self) -> None:
        """Takes the steps that are due, without waiting. It raises if the restart has failed."""
        if self._has_exited.is_set():
            raise InferQueueError(self._why_it_exited())
        next(self._steps, None)

    def abandon(self) -> None:
        """Ends the new server, and has this one serve as it did before."""
        self._parent.send(parent_msg.KillSuccessor())
        self._has_exited.wait(_REPLY_LIMIT_S)
        self._undo.close()

    # Steps 1 to 4. Each `yield` returns to the control loop.

    def _prepare(self, options: ServerOptions) -> Iterator[None]:
        service = self._parts.service
        self._show("checking the installed version and the config")
        models = service.catalog.models
        default_source = models[0].origin.requested.model if models else None
        in_use = {one.model for one in service.model_instances() if one.state == "loaded"}
        in_use.update(request.model for request in service.request_needs().result())
        usable = {one.model for one in service.model_instances() if one.state != "failed"}
        failed = {one.model for one in service.model_instances()} - usable
        hello = msg.Hello(
            msg.FORMAT,
            os.fsencode(options.state_dir),
            options.host,
            options.port,
            working_models=tuple(model.name for model in models if model.name not in failed),
            default_source=os.fsencode(default_source or ""),
            models_in_use=tuple(in_use),
            wants_wait_notices=True,
        )
        self.send(hello)
        while self._content_ids is None:
            yield

        yield from self._drain(self._content_ids)

        self._show("freeing the memory")
        service.suspend(self._parent.cache_file)
        self._undo.callback(service.resume)
        while not service.is_suspended:
            yield

        self.send(msg.Load())
        size_bytes = max((model.codec.card.size_bytes for model in models), default=0)
        limit_s = _START_LIMIT_S + size_bytes / SLOWEST_BYTES_PER_S
        deadline = time.monotonic() + limit_s
        while self._context_tokens is None:
            if time.monotonic() > deadline:
                raise InferQueueError(f"The new server had not loaded after {limit_s:.0f} s.")
            yield
        self._check_requests_fit(self._content_ids, self._context_tokens)
        self.is_ready = True

    def _drain(self, content_ids: dict[str, str]) -> Iterator[None]:
        """Waits for the requests in flight, for no longer than the drain if they can be moved.

        A request's tokens mean nothing to another model. So if the new server has other weights
        under a request's model name, that request must finish here. A held one would not, so it
        raises. An upstream's request is not interrupted, and so is not waited for.
        """
        self.has_begun_draining = True
        http = self._parts.http
        if http is not None:
            http.hold_new_posts()
            self._undo.callback(http.release_held_requests)
        deadline = time.monotonic() + self._drain_s
        while True:
            requests = self._parts.service.request_needs().result()
            unmovable = [one for one in requests if content_ids.get(one.model) != one.content_id]
            changed = ", ".join(sorted({one.model for one in unmovable}))
            if any(one.is_held for one in unmovable):
                raise InferQueueError(
                    f"Held requests wait for {changed}, which the new server changes or lacks. "
                    "Release or cancel them first."
                )
            if not unmovable and all(one.is_held or one.is_forwarded for one in requests):
                return
            if time.monotonic() < deadline:
                self._show(f"requests in flight have {self._drain_s:g} s, and new ones wait")
            elif changed:
                self._show(f"finishing the requests for the old {changed}")
            else:
                return
            yield

    def _check_requests_fit(self, content_ids: dict[str, str], contexts: dict[str, int]) -> None:
        """Raises if the new server, now that it has loaded, would fail one of the requests."""
        for model, content_id, tokens, *_ in self._parts.service.request_needs().result():
            if content_ids.get(model) != content_id:  # Its upload outlasted the drain.
                raise InferQueueError(f"A late request is for the old {model}. Try again.")
            if tokens > contexts.get(model, tokens):
                raise InferQueueError(
                    f"A request in flight has {tokens:,} tokens, and the new context of {model} "
                    f"only {contexts[model]:,}. Give a longer --drain, so that it can finish."
                )

    def _show(self, text: str) -> None:
        self._parts.service.bus.set_status_unless_ended("restart", True, text)

    # Steps 5 and 6.

    def hand_over(self) -> None:
        """Passes everything on, and returns once the new server serves. There is no way back."""
        parts = self._parts
        self._parent.send(parent_msg.PromoteSuccessor())
        controls = parts.service.controls
        self.send(msg.Holds(controls.held, controls.held_tenants))
        parts.service.hand_over(self._relay)
        if parts.http is not None:
            parts.http.stop_accepting()
            usage_by_key = parts.http.call(parts.authenticator.export_usage).result()
            self.send(msg.RateLimitUsage(usage_by_key))
            export_responses(parts.responses, self._send_response_change)
            self._has_exported_responses = True
            self._pass_on_idle_connections()
        self.send(msg.TakeOver())
        self._is_serving_or_gone.wait(_START_LIMIT_S)

    def relay_until_done(self, expects_requests: Callable[[], bool]) -> None:
        """Blocks until this process has no request or connection left, and expects none."""
        http = self._parts.http
        while not self._has_exited.wait(POLL_INTERVAL_S):
            is_needed = expects_requests() or len(self._relay) > 0
            if http is not None:
                self._pass_on_idle_connections()
                is_needed |= http.has_connections
            if not is_needed:
                return

    def _pass_on_idle_connections(self) -> None:
        assert self._parts.http is not None
        while connections := self._parts.http.detach_idle_connections():
            for descriptor, held_bytes, held_s, tls_client in connections:
                self.send(msg.Connection(held_bytes, held_s, tls_client), [descriptor])
                os.close(descriptor)

    def _send_response_change(self, change: ResponseChange) -> None:
        # A client may refer to a response as soon as it has it, on a connection to the new server.
        # So from the handover on, that server must have stored it first.
        must_wait = self._has_exported_responses
        self.send(msg.Response(change, wants_reply=must_wait))
        if must_wait:
            self._response_replies.acquire(timeout=_REPLY_LIMIT_S)

    # What the new server sends, on two threads.

    def _read_messages(self) -> None:
        try:
            for message, _ in self._channel:
                match message:
                    case ContinuedOutput():
                        self._relay.deliver(message)
                    case msg.WaitNotices(by_request_id):
                        self._parts.queue_positions.relayed_notices = by_request_id
                    case msg.ResponseApplied():
                        self._response_replies.release()
                    case msg.Progress(text):
                        self._show(text)
                    case msg.Checked(content_ids):
                        self._content_ids = content_ids
                    case msg.Loaded(context_tokens):
                        self._context_tokens = context_tokens
                    case msg.Serving():
                        self._is_serving_or_gone.set()
        finally:
            self._channel.close()
            self._relay.fail_all()
            self._has_exited.set()
            self._is_serving_or_gone.set()

    def _read_stderr(self, descriptor: int) -> None:
        with os.fdopen(descriptor, errors="replace") as lines:
            self._stderr_lines.extend(lines)

    def _why_it_exited(self) -> str:
        """Returns the new server's error message, or else its last line, such as an exception."""
        self._stderr_thread.join(_REPLY_LIMIT_S)
        output = "".join(list(self._stderr_lines)).strip()
        _, marker, message = f"\n{output}".rpartition("\nError: ")
        cause = message if marker else output.rpartition("\n")[2]
        return cause[:_MAX_CAUSE_CHARS] or "The new server was killed, or crashed as it started."


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="restart", daemon=True)
    thread.start()
    return thread
