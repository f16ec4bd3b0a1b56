"""The live service: it takes requests from any thread, and runs the dispatcher on its own thread.

A request passes through this file in this order:

1. `submit`, on the caller's thread, puts it in the inbox.
2. `_admit`, on the service's thread like all that follows, hands it to `Dispatcher.submit`.
3. `_dispatch` sends it to the replica that `Dispatcher.decide` has chosen. `worker/worker.py` runs
   it there, and its tokens come back through the inbox.
4. `_receive` passes those tokens to the output processor, which calls the client's listener.
5. After the last token, `_receive` passes the replica's `Ended` event to `Dispatcher.apply_stats`,
   which ends the request. `_run_once` then has the output processor give the client its result.

An upstream's request differs in steps 3 and 4. It goes to `upstream/upstream_replica.py`, which
calls the client's listener itself, and reports only the progress and the end.

On its way, one request has these records, which share its id:

    Task               its tokens and parameters, which the API builds and the engine reads
    ev.Arrived         the event that describes it to the dispatcher, without its tokens
    DispatcherRequest  the dispatcher's record of it, in the queue
    RequestSpec        what an `AddRequest` command tells a replica of it
    ReplicaRequest     that replica's scheduler's record of it
    RequestState       its output so far, in the output processor

Any thread may call the public methods. They only read state, or queue one of `service_commands.py`.
The operator's are in `service_actions.py`, and those about its health in `service_status.py`.
"""

from __future__ import annotations

import itertools
import queue
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import assert_never

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.replicas.model_instance import ModelInstance, instance_name, split_instance_name
from scheduler.core.request import State, matches_tenant
from scheduler.core.scheduler_commands import AddRequest
from scheduler.errors import ContextLengthError, RequestError
from scheduler.policies import find_policy
from scheduler.predictors.subprocess_messages import PredictorSetup
from scheduler.serving import service_commands as cmd
from scheduler.serving.commands_after_close import ClosedService
from scheduler.serving.registry.apply_model_changes import ModelManager
from scheduler.serving.registry.client_unload_requests import ClientUnloads
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.registry.model_replacement import MODEL_CHANGED
from scheduler.serving.replica_messages import (
    GIL_SWITCH_INTERVAL_S,
    CommandBatch,
    FromReplica,
    FromUpstream,
    ModelLoaded,
    ReplicaReport,
    ReplicaStopped,
    StartReplica,
    StreamedTokens,
    UpstreamMessage,
)
from scheduler.serving.replicas.replica_manager import ReplicaManager
from scheduler.serving.replicas.supervisor import ReplicaSupervisor
from scheduler.serving.requests.describe_for_dispatcher import (
    arrival_event,
    cache_hint,
    initial_length,
)
from scheduler.serving.requests.handed_over_requests import RequestRelay
from scheduler.serving.requests.length_predictions import LengthPredictions
from scheduler.serving.requests.output_processor import OutputProcessor
from scheduler.serving.requests.queue_order_publisher import QueueOrderPublisher
from scheduler.serving.requests.request_state import (
    Listener,
    RequestListener,
    RequestState,
    UnfinishedRequest,
    rejection,
)
from scheduler.serving.requests.upstream_call import UpstreamCall
from scheduler.serving.service_actions import ServiceActions
from scheduler.serving.service_status import ServiceStatus
from scheduler.serving.upstream.upstream_manager import (
    UpstreamManager,
    UpstreamSetup,
)
from scheduler.serving.wait_for_first_model import (
    describe_without_load,
    run_started_event,
    wait_for_first_model,
)
from scheduler.task import Task
from scheduler.telemetry.event_bus import EventBus

# The dispatcher decides after this many commands at most, so that a flood cannot starve it.
_MAX_COMMANDS_PER_DECISION = 256
# The loop runs at least this often while there are requests, to publish their progress.
_BUSY_LOOP_INTERVAL_S = 0.25
# With no requests, the loop still runs this often to check on the replicas and the models.
_IDLE_LOOP_INTERVAL_S = 1.0
# This stands for the limit on an upstream's answer, if neither it nor anyone else has told one.
_UNKNOWN_LIMIT_TOKENS = 32768


class Service(ServiceActions, ServiceStatus):
    """The live server behind the HTTP API: it queues requests and runs them on the replicas.

    All that happens is published as events on its `bus`.
    """

    def __init__(
        self,
        registry: ModelRegistry,
        start_replica: StartReplica,
        *,
        replicas: int = 1,
        clustered: bool = False,
        upstreams: UpstreamSetup | None = None,
        max_output_tokens: int | None = None,
        address: str = "",
        tls: bool = False,
    ) -> None:
        """Starts the replicas, and returns once one has loaded its model. Raises if none could.

        With only upstreams' models it starts none of those `replicas`, and an upstream may be down.
        """
        sys.setswitchinterval(GIL_SWITCH_INTERVAL_S)
        self.failure = ""  # This says why the service can no longer serve, once that is so.
        self.max_output_tokens = max_output_tokens  # The operator's limit on any answer's tokens.
        self.on_close = ExitStack()  # `close` unwinds this once the replicas have stopped.
        self._inbox: queue.SimpleQueue[cmd.ServiceCommand] = queue.SimpleQueue()
        self._ids = itertools.count(1)
        # Under this lock, ids rise with arrival times and no request slips in behind the shutdown.
        self._lock = threading.RLock()
        self._ids_in_inbox: set[int] = set()
        self._closing = False
        self._closed: ClosedService | None = None  # This is set once the thread has ended.
        self._relay: RequestRelay | None = None  # After a restart, requests go on through this.
        self._late_cancels: list[cmd.CancelRequest] = []  # These came during the handover.
        self._waits_for_predictor = True
        self._last_pass_s = time.monotonic()

        self._registry = registry
        replicas = replicas if registry.catalog.local_models else 0
        self._supervisor = ReplicaSupervisor(replicas, start_replica, self._inbox.put, clustered)
        if upstreams is not None and not replicas:
            first = describe_without_load(registry.catalog.models[0], upstreams.settings)
            early_messages: list[FromReplica] = []
        else:
            first, early_messages = wait_for_first_model(self._supervisor, self._inbox)
            registry.record_first_load(first)
        settings = registry.with_models(first.settings)
        self.bus = bus = EventBus(run_started_event(first, settings, address, tls))
        self.controls = bus.request_log.controls

        dispatcher = Dispatcher(settings, find_policy(self.controls.policy), first.cost)
        self._dispatcher = dispatcher
        self._outputs = OutputProcessor(dispatcher, bus, self._request_ended)
        self._predictions = LengthPredictions(dispatcher, bus, self._outputs.requests)
        self._queue_order = QueueOrderPublisher(dispatcher, bus)
        self._models = ModelManager(registry, dispatcher, bus)
        self._client_unloads = ClientUnloads(dispatcher)
        self._replicas = ReplicaManager(
            self._supervisor, dispatcher, self._outputs, self._models, bus
        )
        self._upstreams = UpstreamManager(
            registry, dispatcher, self._outputs, bus, self._inbox.put, upstreams
        )
        self._models.start(lambda catalog: self._inbox.put(cmd.SwitchCatalog(catalog)))
        for received in early_messages:
            self._receive(received)
        self._follow_upstreams()
        self._thread = threading.Thread(target=self._run, name="service", daemon=True)
        self._thread.start()
        self._upstreams.wait_for_first_probes()

    # Submitting requests.

    def submit(
        self,
        tasks: Sequence[Task],
        listener: Listener = lambda *_: None,
        elapsed_s: float = 0.0,
        prepared_s: float = 0.0,
    ) -> list[int]:
        """Queues tasks (tokenized requests) that arrived together, and returns their request ids.

        The service's thread later takes them up in `_admit`. That thread calls `listener` with each
        task's output, so the listener must not block. `elapsed_s` is the time since the HTTP
        request's first byte came. `prepared_s` is the part of it that was spent on work such as
        tokenizing, and is charged to the tenant's fair share. An empty or overlong prompt raises
        RequestError.
        """
        for task in tasks:
            self.validate_prompt(task)
        with self._lock:
            arrivals = [self._arrival(task, elapsed_s, prepared_s / len(tasks)) for task in tasks]
            self._ids_in_inbox.update(arrival.id for arrival in arrivals)
            self._post(cmd.SubmitRequests(arrivals, tasks, listener))
        return [arrival.id for arrival in arrivals]

    def adopt(
        self, request: UnfinishedRequest, listener: Listener, call: UpstreamCall | None = None
    ) -> int:
        """Queues a request from the previous server of a restart, and returns its id here.

        `call` gets the progress of a request that an upstream is already running.
        """
        task = request.task
        with self._lock:
            arrival = self._arrival(task, request.before_s, 0.0)
            # The new config may have lowered the limit to less than the answer has already.
            max_tokens = max(arrival.max_tokens, len(task.resumed_tokens) + 1)
            arrival = replace(arrival, max_tokens=max_tokens, handover=request.handover)
            self._ids_in_inbox.add(arrival.id)
            self._post(cmd.SubmitRequests([arrival], [task], listener, request.index, call))
        return arrival.id

    def validate_prompt(self, task: Task, param: str = "prompt") -> None:
        """Raises RequestError if a prompt is empty or too long for the model's context.

        A prompt that is too long is also recorded as a rejected request.
        """
        model = self.catalog.model_for(task)
        if bool(model.upstreams) != bool(task.forwarded) and self.catalog.is_current(task):
            raise RequestError(f"The model {model.name} cannot take this request.", "model")
        if task.forwarded is not None or model.upstreams:  # The upstream decides what fits.
            return
        context_tokens = model.context_tokens
        if not task.tokens:
            raise RequestError("The prompt is empty.", param)
        if len(task.tokens) > context_tokens and not task.is_embedding_or_rerank:
            self.record_rejection(task, "context")
            raise ContextLengthError(len(task.tokens), context_tokens, param)

    def check_model_files(self, task: Task) -> None:
        """Notices a change to the files of a task's model, so that the task will wait for it."""
        self._models.look_at_files(self.catalog.model_for(task))

    def output_limit_for(self, task: Task) -> int:
        """Returns the most tokens that a task may generate.

        That is the least of its own `max_tokens`, the server's `--max-tokens` and the context left.
        """
        if task.is_embedding_or_rerank:
            return 1
        context_tokens = self.catalog.model_for(task).context_tokens
        if task.forwarded is not None:  # Its body has the limits, and its prompt is an estimate.
            return task.max_tokens or (context_tokens or _UNKNOWN_LIMIT_TOKENS) * task.answers
        context_left = context_tokens - len(task.tokens)
        limits = [limit for limit in (task.max_tokens, self.max_output_tokens) if limit]
        return max(1, min([context_left, *limits]))

    def record_rejection(
        self, task: Task, reason: str, limit: ev.LimitReached | None = None
    ) -> None:
        """Counts a task that was rejected before the queue, for instance by a rate limit."""
        with self._lock:
            self._post(cmd.RecordRejection(self._arrival(task, 0.0, 0.0), reason, limit))

    def _arrival(self, task: Task, elapsed_s: float, prepared_s: float) -> ev.Arrived:
        model = task.model
        max_tokens = 1
        with suppress(RequestError):  # A rejected task may name a model that is not served.
            model = self.catalog.model_for(task).name
            max_tokens = self.output_limit_for(task)
        now = self.bus.now()
        return arrival_event(task, next(self._ids), now, model, max_tokens, elapsed_s, prepared_s)

    def _post(self, command: cmd.ServiceCommand) -> None:
        with self._lock:
            if self._closed is not None:
                self._closed.handle(command)
            else:
                self._inbox.put(command)

    # The service's thread.

    def _run(self) -> None:
        try:
            while not (
                self._closing and self._supervisor.all_stopped and self._upstreams.all_stopped
            ):
                self._run_once()
        except Exception as error:  # Whatever went wrong, no client may be left waiting.
            self._fail(f"The dispatcher stopped ({type(error).__name__}: {error}).")
            self._supervisor.close(self.bus.now())
            self._upstreams.close()
        with self._lock:
            self._closed = ClosedService(self.catalog, self.bus, self._relay)
            if self._relay is not None:
                self._outputs.hand_over_all(self._relay)
            self._outputs.fail_all(self.failure or "shutdown")
            self._outputs.notify_listeners()
            for cancel in self._late_cancels:
                self._closed.handle(cancel)
            while not self._inbox.empty():
                self._closed.handle(self._inbox.get())

    def _run_once(self) -> None:
        """Runs one pass of the service's loop: handle the inbox, dispatch, and notify clients."""
        with suppress(queue.Empty):
            self._handle(self._stream_until_next_command())
            for _ in range(_MAX_COMMANDS_PER_DECISION):
                self._handle(self._inbox.get_nowait())
        self._client_unloads.run_due(self.bus.now())
        self._models.check_models()
        self._follow_upstreams()
        self._dispatch()
        if self._outputs.publish_events():  # This also queues each ended request's result.
            self._queue_order.mark_changed()
        self._outputs.notify_listeners()
        self._predictions.send_due()
        self._queue_order.publish_if_due()
        self._replicas.check_replicas()
        self._last_pass_s = time.monotonic()

    def _follow_upstreams(self) -> None:
        self._upstreams.follow_models()
        self._replicas.has_had_upstreams |= bool(self._upstreams.states)

    def _stream_until_next_command(self) -> cmd.ServiceCommand:
        """Waits for the next command to the service's thread, passing streamed tokens on meanwhile.

        It returns the command, or raises `queue.Empty` when periodic work is due. Tokens arrive
        after every model step, so they go to their clients from here, without a full pass of the
        service's loop. Such a pass for each token would take CPU time from a model that runs on the
        CPU.
        """
        is_busy = self._dispatcher.requests or self._queue_order.shows_waiting_requests
        wait_s = _BUSY_LOOP_INTERVAL_S if is_busy else _IDLE_LOOP_INTERVAL_S
        now = self.bus.now()
        deadline_s = now + max(0.001, min(wait_s, self._dispatcher.next_decision_s - now))
        while True:
            command = self._inbox.get(timeout=max(0.0, deadline_s - self.bus.now()))
            if not (
                isinstance(command, FromReplica)
                and isinstance(command.message, StreamedTokens)
                and self.bus.now() < deadline_s
            ):
                return command
            self._receive(command)
            if self._inbox.empty():
                self._outputs.notify_listeners()

    def _handle(self, command: cmd.ServiceCommand) -> None:
        match command:
            case FromReplica():
                self._receive(command)
            case FromUpstream(name, message):
                self._receive_from_upstream(name, message)
            case cmd.SubmitRequests():
                for arrival, task, listener, index in command.requests():
                    self._admit(arrival, task, listener, index, command.call)
                    self._ids_in_inbox.discard(arrival.id)
            case cmd.FromPredictor(reply):
                self._predictions.handle_reply(reply)
            case cmd.RecordRejection(arrival, reason, limit):
                self._dispatcher.record_rejection(arrival, reason, limit)
            case cmd.CancelRequest() if self._relay is not None:
                self._late_cancels.append(command)
            case cmd.CancelRequest(id, reason, limit):
                self._outputs.note_limit(id, limit)
                self._end_requests([id], "cancelled", reason)
            case cmd.CancelTenant(tenant):
                requests = self._dispatcher.requests.values()
                ids = [one.id for one in requests if matches_tenant(one.account.tenant, [tenant])]
                self._end_requests(ids, "cancelled", "operator")
            case cmd.CancelKey(key_id, cancelled):
                ids = self._outputs.unfinished_ids_of_key(key_id)
                self._end_requests(ids, "cancelled", "operator")
                cancelled.set_result(len(ids))
            case cmd.MoveToFront(id):
                self._dispatcher.move_to_front(id)
                self._queue_order.refresh_now()
            case cmd.SetControls(controls):
                self._apply_controls(controls)
            case cmd.UpdateSettings(settings, key_limits):
                self._models.configure(settings, key_limits)
            case cmd.SetModels(model_specs, max_loaded):
                self._registry.set_models(model_specs, max_loaded)
            case cmd.SwitchCatalog(catalog):
                self._models.switch_catalog(catalog)
            case cmd.OperatorLoadModel(model):
                self._models.load(model)
            case cmd.OperatorUnloadModel(model):
                self._models.unload(model)
            case cmd.SetPinned(model, pinned):
                self._models.set_pinned(model, pinned)
            case cmd.ClientUnloadModel(model, tenant, refusal):
                refusal.set_result(self._client_unloads.request(model, tenant, self.bus.now()))
            case cmd.AddReplica():
                self._replicas.add()
            case cmd.DrainReplica(replica):
                self._replicas.drain(replica)
            case cmd.ResumeReplica(replica):
                self._replicas.resume(replica)
            case cmd.UpdateClusterStatus(replica_count, problem):
                self._replicas.update_cluster_status(replica_count, problem)
            case cmd.ShutDown():
                self._shut_down()
            case cmd.ListRequestNeeds(needs):
                needs.set_result(self._request_needs())
            case cmd.Suspend(save_cache_to):
                self._replicas.suspend(save_cache_to)
            case cmd.Resume():
                self._replicas.resume_all()
            case cmd.HandOver(relay):
                self._relay = relay
                self._closing = True
                self._dispatch()
                self._upstreams.close()
            case _:
                assert_never(command)

    def _admit(
        self,
        arrival: ev.Arrived,
        task: Task,
        listener: RequestListener,
        index: int,
        call: UpstreamCall | None,
    ) -> None:
        """Hands a new request to the dispatcher, which either queues or rejects it."""
        if not self.catalog.is_current(task):  # The API will tokenize the prompt again.
            self._outputs.queue_update(listener, rejection(MODEL_CHANGED, 0))
            return
        model = self.catalog.model_for(task)
        length, predicted_by = initial_length(task, arrival.max_tokens)
        hint = cache_hint(task, model)
        has_limits = not task.waited_for_restart
        rejected = self._dispatcher.submit(arrival, length, predicted_by, hint, has_limits)
        if rejected is not None:
            update = rejection(rejected.reason, len(task.tokens), rejected.retry_after_s)
            self._outputs.queue_update(listener, update)
            return
        if call is not None:
            self._dispatcher.send_to(arrival.id, call.running_on)
        elif task.forwarded is not None:
            call = UpstreamCall(replace(task, model=model.name), listener, self._upstreams.loop)
        state = self._outputs.add_request(arrival, task, model, listener, index, call)
        self._client_unloads.request_arrived(model.name)
        if predicted_by == "prior":
            self._predictions.add_request(state)

    def _dispatch(self) -> None:
        """Has the dispatcher route waiting requests, and sends its commands to the replicas."""
        now = self.bus.now()
        for instance, commands in self._dispatcher.decide(now).items():
            tasks = {
                command.spec.id: self._outputs.task_for(command)
                for command in commands
                if isinstance(command, AddRequest)
            }
            replica, model = split_instance_name(instance)
            batch = CommandBatch(now, commands, tasks, model=model)
            if replica in self._supervisor.replicas:
                # The replica's thread goes on in `Worker._handle_message`.
                self._supervisor.send(replica, batch)
            else:
                self._upstreams.send(replica, batch)

    def _receive(self, received: FromReplica) -> None:
        """Passes a replica's tokens to the output processor, and its stats to the dispatcher."""
        # `Worker._report` sent these. The text goes out in `OutputProcessor.notify_listeners`.
        message = self._replicas.accept(received)
        match message:
            case StreamedTokens(outputs):
                self._outputs.add_tokens(outputs)
            case ReplicaReport():
                self._apply_report(received.name, message)
            case _:
                self._replicas.handle_state_change(received.name, message)
                may_be_the_last = isinstance(received.message, ReplicaStopped | ModelLoaded)
                if may_be_the_last and self._supervisor.all_retired and not self._closing:
                    self._fail(f"The worker keeps stopping ({self._supervisor.give_up_cause}).")
                    self._shut_down()

    def _receive_from_upstream(self, name: str, message: UpstreamMessage) -> None:
        if isinstance(message, ReplicaReport):
            self._apply_report(name, message)
            return
        self._upstreams.handle(name, message)
        if isinstance(message, ReplicaStopped):
            self._replicas.forget_metrics(name)

    def _apply_report(self, replica: str, report: ReplicaReport) -> None:
        self._outputs.add_tokens(report.outputs)
        self._outputs.add_texts(report.texts)
        self._outputs.keep_kv_payloads(report.kv_payloads)
        self._dispatcher.apply_stats(instance_name(replica, report.model), report.stats)
        self._replicas.publish_metrics(report.events)

    def _request_ended(self, state: RequestState, ended: ev.Ended, now: float) -> None:
        self._client_unloads.request_ended(state.model.name, state.task.caller.tenant, now)
        self._predictions.request_ended(state, ended)

    def _apply_controls(self, controls: ev.Controls) -> None:
        self._outputs.publish_events()  # What happened under the old controls is recorded first.
        policy = find_policy(controls.policy)
        self._dispatcher.set_controls(policy, controls.dial, controls.held, controls.draining)
        self._dispatcher.hold_tenants(controls.held_tenants)
        self.bus.publish([replace(controls, t=self.bus.now())])
        if controls.draining:
            self._end_requests(self._dispatcher.held_request_ids(), "cancelled", "shutdown")
        self._queue_order.refresh_now()

    def _end_requests(self, ids: Sequence[int], outcome: ev.Outcome, reason: str) -> None:
        for id in ids:
            self._dispatcher.end_request(id, outcome, reason, self.bus.now())

    def _request_needs(self) -> list[cmd.RequestNeeds]:
        held_ids = set(self._dispatcher.held_request_ids())
        needs = []
        for id, state in self._outputs.requests.items():
            task = state.task
            is_forwarded = task.forwarded is not None
            needs_context = not (task.is_embedding_or_rerank or is_forwarded)
            tokens = len(task.tokens) + len(state.tokens) if needs_context else 0
            is_waiting = state.request.state is State.WAITING
            is_held = is_waiting and (self.controls.held or id in held_ids)
            model = state.model
            needs.append(
                cmd.RequestNeeds(model.name, model.content_id, tokens, is_held, is_forwarded)
            )
        return needs

    def _fail(self, failure: str) -> None:
        self.failure = failure
        self.bus.set_status("worker", False, failure)

    def _shut_down(self) -> None:
        self._closing = True
        if self.failure:
            self._end_requests(list(self._dispatcher.requests), "failed", "worker")
        else:
            self._end_requests(list(self._dispatcher.requests), "cancelled", "shutdown")
        self._dispatch()
        self._supervisor.close(self.bus.now())
        self._upstreams.close()

    # Starting and ending.

    def start_predictor(self, setup: PredictorSetup, delays_ready: bool = True) -> None:
        """Starts the process that predicts answer lengths. Until it is up, a default is used."""
        self._waits_for_predictor = delays_ready
        self._predictions.start(setup, lambda reply: self._inbox.put(cmd.FromPredictor(reply)))

    def hand_over(self, relay: RequestRelay) -> None:
        """Passes every request, and each later one, to the next server. Call `suspend` first."""
        self._post(cmd.HandOver(relay))
        self._thread.join()

    def close(self) -> None:
        """Cancels the remaining requests, waits for the replicas to stop, and shuts down."""
        self.set_controls(draining=True)
        self._post(cmd.ShutDown())
        self._thread.join()
        self.on_close.close()
        self._registry.close()
        self._predictions.close()
        self.bus.publish([ev.RunEnded(t=self.bus.now())])

    # The service's state, for any thread to read.

    @property
    def in_flight(self) -> int:
        """How many requests have been submitted and have not yet ended."""
        if self._closed is not None:
            return 0
        return len(self._ids_in_inbox) + len(self._outputs.requests)

    @property
    def stalled_s(self) -> float:
        """The time since the service's thread last ran its loop, which it does each second."""
        return time.monotonic() - self._last_pass_s

    def model_instances(self) -> list[ModelInstance]:
        """Returns the dispatcher's record of each model on each replica, for reading only."""
        return self._dispatcher.instances()

    def queue_order(self) -> Future[tuple[ev.QueuePosition, ...]]:
        """Returns a future for every waiting request's position and estimated start.

        Asking has no effect on scheduling.
        """
        if self.in_flight:
            return self._queue_order.request_order()
        empty = Future[tuple[ev.QueuePosition, ...]]()
        empty.set_result(())
        return empty
