"""Keeps a replica for each upstream of the served models, and says when one is up or down."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple, Protocol

from scheduler.core import events as ev
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.registry.model_replacement import MODEL_CHANGED
from scheduler.serving.replica_messages import (
    CommandBatch,
    FromUpstream,
    ReplicaStopped,
    UpstreamChanged,
    UpstreamMessage,
)
from scheduler.serving.requests.output_processor import OutputProcessor
from scheduler.serving.requests.upstream_call import UpstreamCall
from scheduler.telemetry.event_bus import EventBus
from scheduler.upstream.address import UpstreamAddress

_FIRST_PROBE_WAIT_S = 1.0


class UpstreamConfig(NamedTuple):
    """An upstream's address, the served models by name, and the settings of their schedulers."""

    address: UpstreamAddress
    models: Mapping[str, ServedModel]
    settings: Settings


class UpstreamHandle(Protocol):
    """The methods of `UpstreamReplica`, declared here so that the service imports no scheduler."""

    def configure(self, config: UpstreamConfig) -> None: ...

    def send(self, batch: CommandBatch, calls: Mapping[int, UpstreamCall]) -> None: ...


class UpstreamSetup(NamedTuple):
    """What a service needs in order to serve upstreams' models."""

    start_replica: Callable[
        [
            UpstreamConfig,
            asyncio.AbstractEventLoop,
            Callable[[], float],
            Callable[[UpstreamMessage], None],
        ],
        UpstreamHandle,
    ]
    settings: Settings  # A server with a local model has them from that model's load instead.
    loop: asyncio.AbstractEventLoop | None = None  # Without one, a background thread has one.


class UpstreamManager:
    """Passes on each upstream's coming, going and health to the dispatcher and the event stream.

    An upstream that is down stays in the dispatcher as a draining replica, since its streams may
    go on. Only the service's thread may call this, but for `states`, `loop` and the wait.
    """

    def __init__(
        self,
        registry: ModelRegistry,
        dispatcher: Dispatcher,
        outputs: OutputProcessor,
        bus: EventBus,
        post: Callable[[FromUpstream], None],
        setup: UpstreamSetup | None,
    ) -> None:
        self.states: Mapping[str, UpstreamChanged] = {}  # By name. This is replaced, never changed.
        self._registry = registry
        self._dispatcher = dispatcher
        self._outputs = outputs
        self._bus = bus
        self._post = post
        self._setup = setup
        self._replicas: dict[str, UpstreamHandle] = {}
        self._followed: tuple[object, object] = (None, None)
        self._unlisted: set[str] = set()  # These go once their last requests have ended.
        self._is_closing = False
        self._all_probed = threading.Event()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The event loop on which the replicas and their calls run."""
        return (self._setup and self._setup.loop) or _background_loop()

    @property
    def all_stopped(self) -> bool:
        return not self._replicas

    def wait_for_first_probes(self) -> None:
        """Gives the upstreams a moment to answer, so that a new server does not seem unhealthy."""
        if self.states:
            self._all_probed.wait(_FIRST_PROBE_WAIT_S)

    def follow_models(self) -> None:
        """Starts and stops replicas as the models' upstreams change. Call it before `decide`."""
        if self._is_closing:
            return
        catalog, settings = self._followed
        if catalog is not self._registry.catalog or settings is not self._dispatcher.settings:
            self._followed = (self._registry.catalog, self._dispatcher.settings)
            self._configure()
        for name in self.states:
            instances = self._dispatcher.instances_on(name)
            if name in self._unlisted and not instances:
                self._remove(name)
            for instance in instances:
                if instance.retired or instance.is_outdated:
                    self._end_stranded_requests(instance)

    def _configure(self) -> None:
        dispatcher = self._dispatcher
        models = {name: self._registry.find(name) for name in dispatcher.models}
        models = {name: model for name, model in models.items() if model.upstreams}
        # A listed model's key for an upstream replaces that of a model that has been removed.
        listed = [model for model in self._registry.catalog.models if model.name in models]
        addresses = {
            one.name: one for model in (*models.values(), *listed) for one in model.upstreams
        }
        for name, address in addresses.items():
            config = UpstreamConfig(address, models, dispatcher.settings)
            if name in self._replicas:
                self._replicas[name].configure(config)
            else:
                self._start(name, config)
            self._set_state(name, self.states[name])
        self._unlisted = self._replicas.keys() - {one.name for m in listed for one in m.upstreams}

    def _start(self, name: str, config: UpstreamConfig) -> None:
        assert self._setup is not None
        self._replicas[name] = self._setup.start_replica(
            config, self.loop, self._bus.now, lambda sent: self._post(FromUpstream(name, sent))
        )
        self._set_state(name, UpstreamChanged())
        self._dispatcher.add_upstream(name)

    def _remove(self, name: str) -> None:
        now = self._bus.now()
        self._unlisted.remove(name)
        self._dispatcher.lose_replica(name, now, crashed=False)
        self._replicas.pop(name).send(CommandBatch(now, shut_down=True), {})
        self._publish(name, self.states[name], "drained")
        self.states = {other: state for other, state in self.states.items() if other != name}
        self._publish_status()

    def _end_stranded_requests(self, instance: ModelInstance) -> None:
        """Ends the requests that wait for an upstream which the operator no longer wants back."""
        dispatcher = self._dispatcher
        if not all(one.draining for one in dispatcher.instances_of(instance.model)):
            return
        for id, request in list(dispatcher.requests.items()):
            if request.model != instance.model or id in dispatcher.running:
                continue
            if instance.retired:
                dispatcher.end_request(id, "rejected", "unlisted", self._bus.now())
            elif id <= instance.last_request_id:  # The model has become a local one.
                dispatcher.end_request(id, "cancelled", MODEL_CHANGED, self._bus.now())

    def send(self, name: str, batch: CommandBatch) -> None:
        if name in self._replicas:
            self._replicas[name].send(batch, {id: self._outputs.call_of(id) for id in batch.tasks})

    def handle(self, name: str, message: UpstreamChanged | ReplicaStopped) -> None:
        """Takes note that an upstream is up or down, or that its replica has stopped."""
        if name not in self._replicas:
            return
        if isinstance(message, UpstreamChanged):
            self._set_state(name, message)
        elif message.cause:
            raise InferQueueError(f"the replica of {name} has failed: {message.cause}")
        elif self._is_closing:
            del self._replicas[name]

    def _set_state(self, name: str, state: UpstreamChanged) -> None:
        self._dispatcher.set_replica_draining(name, not state.is_up)
        if state == self.states.get(name):
            return
        self.states = {**self.states, name: state}
        if UpstreamChanged() not in self.states.values():
            self._all_probed.set()
        is_lost = state.problem and not state.is_loading
        self._publish(name, state, "serving" if state.is_up else "lost" if is_lost else "loading")
        self._publish_status()

    def _publish(self, name: str, changed: UpstreamChanged, state: ev.ReplicaState) -> None:
        self._outputs.publish_events()  # The requests' earlier events must come first.
        now = self._bus.now()
        info = changed.info
        server = ev.UpstreamServer(info.kind, info.version) if info else ev.UpstreamServer()
        why = changed.problem
        event = ev.ReplicaChanged(t=now, replica=name, state=state, why=why, upstream=server)
        self._bus.publish([event])
        if state == "serving":  # Readers forget a replica's models when it is lost.
            self._bus.publish(
                ev.ModelStateChanged(t=now, model=one.model, state="loaded", replica=name, loads=1)
                for one in self._dispatcher.instances_on(name)
                if (one.model, name) not in self._bus.request_log.models
            )

    def _publish_status(self) -> None:
        problems = "; ".join(
            f"{name} {one.problem}" for name, one in self.states.items() if one.problem
        )
        if problems or "upstream" in self._bus.request_log.statuses:
            self._bus.set_status("upstream", not problems, problems or "no upstream is down")

    def close(self) -> None:
        """Tells every replica to report once more and stop. The calls that are running go on."""
        self._is_closing = True
        for replica in self._replicas.values():
            replica.send(CommandBatch(self._bus.now(), shut_down=True), {})


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    """Returns a loop that lasts as long as the process, since calls outlast a restart's service."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="upstreams", daemon=True).start()
    return loop
