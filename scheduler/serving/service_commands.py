"""The commands that other threads put in the service's inbox.

Only the service's thread may touch the dispatcher. So a public method of `Service` that changes
anything queues one of these, and `Service._handle` carries it out. A command that has an answer
carries a future for it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

from scheduler.core import events as ev
from scheduler.core.settings import Settings
from scheduler.predictors.subprocess_messages import PredictorReply
from scheduler.serving.registry.catalog import ModelCatalog, ModelSpec
from scheduler.serving.replica_messages import FromReplica, FromUpstream
from scheduler.serving.requests.handed_over_requests import RequestRelay
from scheduler.serving.requests.request_state import Listener, RequestListener
from scheduler.serving.requests.upstream_call import UpstreamCall
from scheduler.task import Task

# Requests


class SubmitRequests(NamedTuple):
    """Queues requests that arrived together, and names the listener that receives their output.

    Each request is a `Task`, with its `Arrived` event at the same index of `arrivals`.
    """

    arrivals: Sequence[ev.Arrived]
    tasks: Sequence[Task]
    listener: Listener
    first_index: int = 0  # After a restart, each answer of an HTTP request is submitted alone.
    call: UpstreamCall | None = None  # After a restart, this follows one that an upstream runs.

    def requests(self) -> Iterator[tuple[ev.Arrived, Task, RequestListener, int]]:
        """Yields each request's arrival, its task, its own listener and its answer's index."""
        pairs = zip(self.arrivals, self.tasks, strict=True)
        for index, (arrival, task) in enumerate(pairs, self.first_index):
            yield arrival, task, partial(self.listener, index), index


class RecordRejection(NamedTuple):
    """Counts a request that was rejected before it reached the queue."""

    arrival: ev.Arrived
    reason: str
    limit: ev.LimitReached | None = None


class CancelRequest(NamedTuple):
    """Cancels one request, whether it is waiting or running."""

    id: int
    reason: str
    limit: ev.LimitReached | None = None  # The budget that ends the request, if one does.


class CancelTenant(NamedTuple):
    """Cancels every request of a tenant (an API key's name), including its end users'."""

    tenant: str


class CancelKey(NamedTuple):
    """Cancels every request of a revoked API key, and answers with how many there were."""

    key_id: str
    cancelled: Future[int]


class MoveToFront(NamedTuple):
    """Ranks one request ahead of the whole queue."""

    id: int


# The operator's settings


class SetControls(NamedTuple):
    """Applies the operator's settings for the queue.

    They give the scheduling policy, the tenants whose waiting requests may not start, and whether
    the server refuses new requests in order to drain.
    """

    controls: ev.Controls


class UpdateSettings(NamedTuple):
    """Applies a reloaded config's queue limits, service classes and fair-share weights."""

    settings: Settings
    key_limits: Sequence[ev.KeyLimits]


class ShutDown(NamedTuple):
    """Cancels every request and stops the replicas, after which the service's thread ends."""


# A restart


class RequestNeeds(NamedTuple):
    """What another server must have in order to go on with a request."""

    model: str
    content_id: str
    context_tokens: int  # Its prompt and its answer so far. This is 0 if it embeds or reranks.
    is_held: bool  # The operator keeps it from starting, so it would not finish in a drain.
    is_forwarded: bool  # An upstream runs it, which a restart does not interrupt.


class ListRequestNeeds(NamedTuple):
    """Answers with the needs of each request in flight."""

    needs: Future[list[RequestNeeds]]


class Suspend(NamedTuple):
    """Stops the replicas, to free their memory. Their requests go back to the queue."""

    save_cache_to: Path | None


class Resume(NamedTuple):
    """Starts the replicas again after a `Suspend`."""


class HandOver(NamedTuple):
    """Passes every request to the next server, after which the service's thread ends."""

    relay: RequestRelay


# Models


class SetModels(NamedTuple):
    """Replaces the list of models to serve.

    The models are downloaded and sized in the background, without loading their weights. A
    `SwitchCatalog` command then starts serving them.
    """

    model_specs: Sequence[ModelSpec]
    max_loaded: int | None


class SwitchCatalog(NamedTuple):
    """Starts serving a new set of models, once they are downloaded and sized in the background."""

    catalog: ModelCatalog


class OperatorLoadModel(NamedTuple):
    """Loads a model at the operator's request."""

    model: str


class OperatorUnloadModel(NamedTuple):
    """Unpins a model at the operator's request, and unloads it once it has no work."""

    model: str


class SetPinned(NamedTuple):
    """Pins a model so that it is never unloaded, or unpins it, whatever the config says."""

    model: str
    pinned: bool


class ClientUnloadModel(NamedTuple):
    """Asks to unload a model for an API client, and answers with the reason for any refusal."""

    model: str
    tenant: str
    refusal: Future[str]


# Replicas


class AddReplica(NamedTuple):
    """Starts one more replica on the cluster."""


class DrainReplica(NamedTuple):
    """Starts no more requests on a replica, and stops it once its requests have ended or moved."""

    replica: str


class ResumeReplica(NamedTuple):
    """Puts a replica that is draining, drained or lost back to work."""

    replica: str


class UpdateClusterStatus(NamedTuple):
    """Reports how many replicas the cluster has room for, and any problem with the cluster."""

    replica_count: int | None  # None if the number of replicas does not follow the nodes.
    problem: str


class FromPredictor(NamedTuple):
    """Delivers a reply from the length predictor's process."""

    reply: PredictorReply


ServiceCommand = (
    SubmitRequests
    | RecordRejection
    | CancelRequest
    | CancelTenant
    | CancelKey
    | MoveToFront
    | SetControls
    | UpdateSettings
    | ShutDown
    | ListRequestNeeds
    | Suspend
    | Resume
    | HandOver
    | SetModels
    | SwitchCatalog
    | OperatorLoadModel
    | OperatorUnloadModel
    | SetPinned
    | ClientUnloadModel
    | AddReplica
    | DrainReplica
    | ResumeReplica
    | UpdateClusterStatus
    | FromPredictor
    | FromReplica
    | FromUpstream
)
