"""`iq-console load` puts a model in memory, and `unload` takes it out."""

from collections.abc import Iterator
from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.operate.server_connection import ServerConnection, Timeout
from iq_console.cli.operate.tenant_names import list_names
from iq_console.cli.output import print_line, print_message
from iq_console.server.operator_command_types import LoadModel
from scheduler.core.events import Log, Mark, ModelFreed, ModelStateChanged
from scheduler.core.request import matches_tenant
from scheduler.core.settings import ModelSettings
from scheduler.errors import InferQueueError
from scheduler.telemetry.request_log import RequestLog

_Model = Annotated[str, Argument(help="The name or an alias of a model that the server lists.")]
_TIMEOUT_S = 600.0
_LOCAL_REPLICA = "1"  # The events of a server without a cluster name its replica so.


def load(model: _Model, timeout: Timeout = _TIMEOUT_S, state_dir: opt.StateDir = None) -> None:
    """Load a model, and wait until it serves.

    Other models are unloaded if it needs their memory, unless they are pinned.
    """
    with closing(ServerConnection(state_dir, timeout)) as server:
        log = server.log
        _refuse_if_on_upstream(log, model)
        _refuse_unless_serving(server)
        name = _model_to_load(server, model).name
        awaited = _serving_replicas(log) - _replicas_with(log, name, "loaded")
        # A model that is loaded gets the command too, which calls off any pending unload.
        server.send(LoadModel(name))
        if not awaited:
            server.catch_up()
            print_line(f"{name} is already loaded.")
            return
        print_message(f"Loading {name}...")
        swapped_out = set()
        for event in _model_events(server, name, awaited, f"{name} has not loaded"):
            if isinstance(event, ModelFreed):
                continue
            if event.model != name:
                if event.state == "unloaded" and event.why == "crowded":
                    swapped_out.add(event.model)
            elif event.state == "loaded":
                awaited.discard(event.replica)
            elif event.state == "failed":
                where = f" on replica {event.replica}" if log.is_cluster else ""
                raise InferQueueError(
                    f"{name} failed to load{where}. {event.why}{_pinned_advice(log, event)}"
                )
    in_place_of = f", in place of {list_names(swapped_out)}" if swapped_out else ""
    print_line(f"Loaded {name}{in_place_of}.")


def unload(
    model: _Model,
    force: Annotated[bool, Option("--force", help="Unpin the model, if it is pinned.")] = False,
    timeout: Timeout = _TIMEOUT_S,
    state_dir: opt.StateDir = None,
) -> None:
    """Unload a model after its requests, and wait until its memory is free.

    The next request for the model loads it again. To keep it unloaded, run `hold` first.
    """
    with closing(ServerConnection(state_dir, timeout)) as server:
        log = server.log
        _refuse_if_on_upstream(log, model)
        _refuse_unless_serving(server)
        settings = _listed_model(log, model)
        if settings is None:
            if not _unusable_model(log, model):
                _ask_about_unlisted(server, LoadModel(model, loaded=False))
            print_line(f"{model} is not loaded.")
            return
        name = settings.name
        if settings.pinned and not force:
            raise InferQueueError(
                f"{name} is pinned, so it stays loaded. Give --force to unpin and unload it."
            )
        holders = _replicas_with(log, name, "loaded", "loading")
        result = f"Unloaded {name}." if holders else f"{name} is not loaded."
        # A replica that is said not to have the model is asked too, as it may still be freeing it.
        awaited = _serving_replicas(log, "draining")
        server.send(LoadModel(name, loaded=False))
        pending = f"the engine has not freed {name}"
        busy = _count_requests_in_the_way(log, name)
        if holders and busy:
            print_message(f"Waiting for the requests for {name} to finish: {busy} now.")
            pending += ", which still has requests (`hold` keeps new ones from starting)"
        for event in _model_events(server, name, awaited, pending):
            if event.model != name:
                continue
            if isinstance(event, ModelFreed):
                if event.replica not in holders:  # Otherwise it confirms an earlier unload.
                    awaited.discard(event.replica)
            elif event.state == "unloaded":
                holders.discard(event.replica)
            elif event.state == "failed":
                awaited.discard(event.replica)
    print_line(result)


def _count_requests_in_the_way(log: RequestLog, model: str) -> int:
    """Returns how many requests must finish before a model is unloaded. Held ones need not."""
    controls = log.controls
    return sum(
        record.started_s is not None
        or not (controls.held or matches_tenant(record.arrival.tenant, controls.held_tenants))
        for record in log.live.values()
        if record.arrival.model == model
    )


def _model_events(
    server: ServerConnection, name: str, awaited: set[str], pending: str
) -> Iterator[ModelStateChanged | ModelFreed]:
    """Yields the events about models, until the caller has emptied the `awaited` replicas.

    It raises if something happens that makes the server forget the command.
    """
    while awaited:
        _refuse_unless_serving(server)
        if lost := awaited - _serving_replicas(server.log, "draining"):
            raise InferQueueError(f"Replica {min(lost)} stopped meanwhile. Try again.")
        event = server.next_event(pending)
        match event:
            case ModelStateChanged(why="unlisted" | "changed") if event.model == name:
                raise InferQueueError(f"{name} was changed or removed meanwhile. Try again.")
            case ModelStateChanged() | ModelFreed():
                yield event


def _refuse_if_on_upstream(log: RequestLog, name: str) -> None:
    model = _listed_model(log, name)
    if model and model.upstreams:
        raise InferQueueError(
            f"{model.name} runs on the upstream {', '.join(model.upstreams)}, which loads and "
            "unloads its own models. To keep requests from it, run `iq-console hold`."
        )


def _refuse_unless_serving(server: ServerConnection) -> None:
    """Raises if the server has no engine, or is about to replace it and so to undo any load."""
    server.refuse_if_stopping()
    log = server.log
    restart = log.statuses.get("restart")
    if restart and restart.ok:
        raise InferQueueError(
            "The server is restarting, and the new run loads its models afresh. Try again then."
        )
    worker = log.statuses.get("worker")
    if not _serving_replicas(log):
        raise InferQueueError(f"No replica is serving. {server.status_hint} says why.")
    if worker and not worker.ok and not log.is_cluster:
        raise InferQueueError(f"The engine is down: {worker.text}. Try again once it is back.")


def _serving_replicas(log: RequestLog, *other_states: str) -> set[str]:
    if not log.is_cluster:
        return {_LOCAL_REPLICA}
    serving = {
        name for name, one in log.replicas.items() if one.state in ("serving", *other_states)
    }
    return serving - log.upstreams.keys()


def _replicas_with(log: RequestLog, model: str, *states: str) -> set[str]:
    events = log.models.values()
    return {one.replica for one in events if one.model == model and one.state in states}


def _listed_models(log: RequestLog) -> tuple[ModelSettings, ...]:
    return log.header.settings.models if log.header else ()


def _unusable_model(log: RequestLog, name: str) -> ModelStateChanged | None:
    """Returns the failure of a model that is in the config, but whose files cannot be used."""
    from scheduler.serving.registry.catalog import normalize_model_name

    listed = {model.name for model in _listed_models(log)}
    failures = (one for one in log.models.values() if one.state == "failed")
    named = (e for e in failures if normalize_model_name(e.model) == normalize_model_name(name))
    return next((e for e in named if e.model not in listed), None)


def _listed_model(log: RequestLog, name: str) -> ModelSettings | None:
    """Returns the model with this name or alias. Unlike in the API, no other name falls back."""
    from scheduler.serving.registry.catalog import has_name

    return next((one for one in _listed_models(log) if has_name(one, name)), None)


def _model_to_load(server: ServerConnection, name: str) -> ModelSettings:
    """Returns a model once the server has opened its files, or raises the reason why it cannot."""
    log = server.log
    unusable = _unusable_model(log, name)
    if unusable:
        server.send(LoadModel(unusable.model))  # This has the server open its files again.
    server.appears_soon(lambda: _listed_model(log, name))
    must_ask = True
    while not (model := _listed_model(log, name)):
        unusable = _unusable_model(log, name)
        if unusable:
            raise InferQueueError(f"{unusable.model} cannot be loaded. {unusable.why}")
        if must_ask:
            answer = _ask_about_unlisted(server, LoadModel(name))
            if answer.kind == "left_out":
                raise InferQueueError(f"{answer.text} The server now tries it once more.")
            must_ask = False
        else:
            # The server logs a warning if it leaves the model out.
            must_ask = isinstance(server.next_event(f"{name} has not been opened"), Log)
    return model


def _ask_about_unlisted(server: ServerConnection, command: LoadModel) -> Mark:
    """Returns what the server says of a model that no event lists, or raises if it has none.

    Such a model is in Ollama's store, and is waiting to be opened or is left out.
    """
    name = command.model
    if name.isprintable():
        server.send(command)
        event = None
        while not (isinstance(event, Mark) and event.kind in ("model", "unopened", "left_out")):
            event = server.next_event("the server has not answered")
        if event.kind != "model" or _listed_model(server.log, name):
            return event
    names = list_names({model.name for model in _listed_models(server.log)})
    raise InferQueueError(
        f"The server lists no model {name[:128]!r}. Choose among: {names}. To serve another, add "
        "it to the config under [models.NAME]."
    )


def _pinned_advice(log: RequestLog, failure: ModelStateChanged) -> str:
    pinned = {one.name for one in _listed_models(log) if one.pinned and one.name != failure.model}
    if not pinned or "pinned" not in failure.why:
        return ""
    return f" Free the memory of {list_names(pinned)} with `iq-console unload --force`."
