"""Waits at startup for any replica to load its model, and builds the `RunStarted` event."""

from __future__ import annotations

import queue
import secrets
import time

from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.replica_messages import FromReplica, ModelLoaded, ReplicaStopped
from scheduler.serving.replicas.supervisor import ReplicaSupervisor
from scheduler.serving.service_commands import ServiceCommand

# When every replica that found a node has failed, the others get this long to find one.
_PLACEMENT_WAIT_S = 10.0


def wait_for_first_model(
    supervisor: ReplicaSupervisor, inbox: queue.SimpleQueue[ServiceCommand]
) -> tuple[ModelLoaded, list[FromReplica]]:
    """Blocks until some replica has loaded its model, and returns its `ModelLoaded` message.

    All the messages that were read meanwhile, that one included, are also returned, for the service
    to handle. If no replica can load its model, this stops them all and raises the first error.
    """
    taken: list[FromReplica] = []
    failures: dict[str, str] = {}
    while len(failures) < len(supervisor.replicas):
        all_senders_failed = failures and failures.keys() == {one.name for one in taken}
        try:
            received = inbox.get(timeout=_PLACEMENT_WAIT_S if all_senders_failed else None)
        except queue.Empty:
            break
        assert isinstance(received, FromReplica)
        taken.append(received)
        if isinstance(received.message, ModelLoaded):
            return received.message, taken
        if isinstance(received.message, ReplicaStopped):
            cause = received.message.cause
            if received.message.was_killed:
                cause += (
                    " as it loaded the model. If the machine ran out of memory, lower --kv-tokens "
                    "or choose a smaller model."
                )
            failures.setdefault(received.name, cause)
    supervisor.close(0.0)
    raise InferQueueError(next(iter(failures.values())))


def describe_without_load(model: ServedModel, settings: Settings) -> ModelLoaded:
    """Returns what stands for the first load on a server that has only upstreams' models."""
    info = ev.ModelInfo(model.name, device="upstream", context_tokens=model.context_tokens)
    cost = model.settings.cost or GPU_PRIOR
    return ModelLoaded(model.source, info, settings.for_model(model.settings), cost, load_s=0.0)


def run_started_event(
    first: ModelLoaded, settings: Settings, address: str, tls: bool
) -> ev.RunStarted:
    """Returns the first event of a server's run, with a new run id, the model and the settings."""
    return ev.RunStarted(
        t=0.0,
        run=f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(3)}",
        format=ev.FORMAT,
        source=first.source,
        started_at=time.time(),
        model=first.info,
        settings=settings,
        cost=first.cost,
        address=address,
        tls=tls,
    )
