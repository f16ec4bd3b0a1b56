"""The new server's side of a restart. `old_server.py` lists the steps."""

from __future__ import annotations

import asyncio
import os
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from iq_console.api.http_protocol import DetachedConnection
from iq_console.api.stored_responses.transfer import ResponseImporter
from iq_console.server.operator_command_types import Command
from iq_console.server.options import ServerOptions
from iq_console.server.parent_process.descriptor_channel import DescriptorChannel
from iq_console.server.restart import messages as msg
from iq_console.server.restart.serving_parts import ServingParts
from scheduler.errors import InferQueueError
from scheduler.serving.registry.catalog import ModelCatalog, ModelSpec
from scheduler.serving.registry.check_before_restart import check_models
from scheduler.serving.requests.handed_over_requests import (
    CancelContinued,
    ContinuedOutput,
    ContinueRequest,
)
from scheduler.serving.requests.request_state import RequestUpdate, UnfinishedRequest
from scheduler.serving.requests.upstream_call import CallProgress, UpstreamCall

_WAIT_NOTICE_INTERVAL_S = 0.5
_CLOSE_TIMEOUT_S = 2.0
_STOP_AND_START = "Use `iq-console stop`, and start the server again."


class Predecessor:
    """The old server of a restart, as the new one sees it.

    The start-up calls `check`, `wait_for_memory` and `take_over`, in that order.
    """

    def __init__(self, descriptor: int) -> None:
        self.is_connected = True
        self.has_closed_run = False
        self._channel = DescriptorChannel(descriptor, msg.ToNewServer)
        self._hello: msg.Hello = self._receive()[0]
        # A thread sends the messages, so that an old server that hangs holds up nobody here.
        self._outbox: queue.SimpleQueue[msg.ToOldServer | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_messages, name="restart", daemon=True)
        self._sender.start()
        self._own_ids: dict[int, int] = {}  # Each adopted request's id here, by its old id.
        self._calls: dict[int, UpstreamCall] = {}  # Those that an upstream runs, by old id.

    def report(self, text: str) -> None:
        """Shows a line of this server's start-up to whoever watches the old one."""
        # The line may name a path that is not UTF-8, which msgpack cannot hold.
        self._outbox.put(msg.Progress(text.encode(errors="replace").decode()))

    def check(self, options: ServerOptions, model_specs: Sequence[ModelSpec]) -> list[ModelSpec]:
        """Raises unless this server can take over, as far as is known without loading a model.

        It returns the models to serve, in which those that are in use can no longer wait.
        """
        hello = self._hello
        if hello.format != msg.FORMAT:
            raise InferQueueError(
                f"The installed release cannot take over from the running one. {_STOP_AND_START}"
            )
        before = (hello.host, hello.port, hello.state_dir)
        if (options.host, options.port, os.fsencode(options.state_dir)) != before:
            raise InferQueueError(
                "The config changes the host, the port or the state directory, and a restart keeps "
                f"those. {_STOP_AND_START}"
            )
        if not os.access(options.state_dir, os.W_OK):  # No command could reach this server.
            raise InferQueueError(f"{options.state_dir} cannot be written. Mend that first.")
        if why := options.upstream_watcher.why_none_has_answered(options.upstreams.whole):
            raise InferQueueError(why)
        errors = [spec.store_entry.error if spec.store_entry else "" for spec in model_specs]
        if all(errors):
            raise InferQueueError(f"No model can be served. {errors[-1]}")
        # The old server finishes its requests for any model of Ollama's store that is not checked.
        in_store = {spec.label for spec in model_specs if spec.store_entry}
        unused = in_store - set(hello.models_in_use)
        needed = [spec for spec in model_specs if spec.label not in unused]
        checked = check_models(needed, os.fsdecode(hello.default_source) or None)
        for position, (name, model) in enumerate(checked.items()):
            is_default = position == 0 and model_specs[0].store_entry is None
            if (
                model.error
                and name not in in_store
                and (is_default or name in hello.working_models)
            ):
                raise InferQueueError(model.error)
        self._passed_checks = {name for name, model in checked.items() if not model.error}
        self._outbox.put(msg.Checked({name: model.content_id for name, model in checked.items()}))
        return [spec if spec.label in unused else spec.needed_at_start() for spec in model_specs]

    def wait_for_memory(self) -> None:
        """Blocks until the old server has drained, and has freed its models' memory."""
        self._receive()

    def check_catalog(self, catalog: ModelCatalog) -> None:
        """Raises if a model that works in the old server has turned out not to fit here."""
        for name, error in catalog.open_errors.items():
            if name in self._hello.working_models:
                raise InferQueueError(error)
        for name in self._passed_checks & catalog.left_out.keys():
            raise InferQueueError(f"{name} is in use. {catalog.left_out[name]}")

    def take_over(self, parts: ServingParts, on_command: Callable[[Command], None]) -> None:
        """Blocks until the old server has handed over its state, and goes on following it."""
        self._parts = parts
        self._on_command = on_command
        self._responses: ResponseImporter | None = ResponseImporter(parts.responses)
        models = parts.service.catalog.models
        self._outbox.put(msg.Loaded({model.name: model.context_tokens for model in models}))
        # From the first message on, this is the server, even if the old one dies before the last.
        self._handle(*self._receive())
        for message, descriptors in self._channel:
            if isinstance(message, msg.TakeOver):
                break
            self._handle(message, descriptors)
        threading.Thread(target=self._follow, name="restart", daemon=True).start()
        if parts.http is not None and self._hello.wants_wait_notices:
            asyncio.run_coroutine_threadsafe(self._send_wait_notices(), parts.http.loop)

    def announce_serving(self) -> None:
        self._outbox.put(msg.Serving())

    def close(self) -> None:
        """Sends the adopted requests' last output."""
        self._outbox.put(None)
        self._sender.join(_CLOSE_TIMEOUT_S)

    def _receive(self) -> tuple[Any, list[int]]:
        received = self._channel.receive()
        if received is None:
            raise InferQueueError("The old server ended during the restart.")
        return received

    def _send_messages(self) -> None:
        for message in iter(self._outbox.get, None):
            self._channel.send(message)

    async def _send_wait_notices(self) -> None:
        """Tells the old server, which still has their streams, where the adopted requests stand."""
        while self.is_connected:
            notices = {
                request.id: await self._parts.queue_positions.wait_notice(request)
                for request in self._parts.adopted.unfinished()
            }
            self._outbox.put(msg.WaitNotices(notices))
            await asyncio.sleep(_WAIT_NOTICE_INTERVAL_S)

    def _follow(self) -> None:
        try:
            for message, descriptors in self._channel:
                self._handle(message, descriptors)
        finally:
            self.close()
            self._channel.close()
            self._responses = None  # The importer holds on to every item that it has received.
            self.has_closed_run = True
            self.is_connected = False
            for id in self._own_ids.values():  # Their clients' connections have gone too.
                self._parts.service.cancel(id, "client")

    def _handle(self, message: msg.ToNewServer, descriptors: list[int]) -> None:
        service, http, authenticator, *_ = self._parts
        match message:
            case msg.Holds(held, held_tenants):
                service.set_controls(held=held, held_tenants=held_tenants)
            case ContinueRequest(old_id, request) if http:
                http.call(partial(self._adopt, old_id, request)).result()
            case ContinueRequest(old_id, request):
                self._adopt(old_id, request)
            case CancelContinued(old_id, reason):
                id = self._own_ids.get(old_id)
                if id is not None:
                    service.cancel(id, reason)
            case CallProgress(old_id):
                call = self._calls.pop(old_id) if message.end else self._calls[old_id]
                call.loop.call_soon_threadsafe(call.apply_progress, message)
            case msg.RateLimitUsage(usage_by_key) if http:
                http.call(partial(authenticator.import_usage, usage_by_key)).result()
            case msg.Response(change, wants_reply) if self._responses:
                self._responses.apply(change)
                if wants_reply:
                    self._outbox.put(msg.ResponseApplied())
            case msg.Connection(held_bytes, held_s, tls_client) if http:
                connection = DetachedConnection(descriptors[0], held_bytes, held_s, tls_client)
                http.attach_connection(connection)
            case msg.OperatorCommand(command):
                self._on_command(command)
            case msg.RunClosed():
                self.has_closed_run = True

    def _adopt(self, old_id: int, request: UnfinishedRequest) -> None:
        """Queues one of the old server's requests, whose output then goes back there."""
        service, http, _, _, adopted, _ = self._parts
        # Each server numbers its own models' versions, and none has the number -1.
        task = replace(request.task, model_version=-1, waited_for_restart=True)
        for model in service.catalog.models:
            if (model.name, model.content_id) == (task.model, request.content_id):
                task = replace(task, model_version=model.version)

        def on_update(_index: int, update: RequestUpdate) -> None:
            if http is not None:
                http.loop.call_soon_threadsafe(
                    lambda: adopted.update(self._own_ids[old_id], update)
                )
            self._outbox.put(ContinuedOutput.from_update(old_id, update))

        call = None
        if request.running_on:
            listener = partial(on_update, request.index)
            call = UpstreamCall(task, listener, service.upstream_loop, request.running_on)
            self._calls[old_id] = call
        id = self._own_ids[old_id] = service.adopt(replace(request, task=task), on_update, call)
        if call is not None and request.handover:  # The rate limit has had these tokens already.
            task = replace(task, resumed_tokens=range(request.handover.output_tokens))
        adopted.add(task, id, request.index, request.before_s)
