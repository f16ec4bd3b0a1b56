"""The events that open a run, and a request."""

from __future__ import annotations

import secrets
import time

from scheduler.core import events as ev
from scheduler.core.settings import Settings
from scheduler.serving.replica_messages import ModelLoaded
from scheduler.task import Task


def header_of(ready: ModelLoaded, settings: Settings, address: str) -> ev.RunStarted:
    return ev.RunStarted(
        t=0.0,
        run=f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(3)}",
        format=ev.FORMAT,
        source=ready.source,
        started_at=time.time(),
        model=ready.info,
        settings=settings,
        cost=ready.cost,
        address=address,
    )


def arrival_of(task: Task, t: float, id: int, model: str, cap: int) -> ev.Arrived:
    caller = task.caller
    return ev.Arrived(
        t=t,
        id=id,
        model=model,
        prompt_tokens=len(task.tokens),
        max_tokens=cap,
        tenant=caller.tenant,
        service_class=caller.service_class,
        key_class=caller.key_class,
        weight=caller.weight,
        crowd=caller.crowd,
        origin=caller.origin,
        forced=not task.has_natural_length,
        streams=task.streams,
        text=task.prompt_summary.text,
        private=caller.origin == "api",
        request_id=task.request_id,
        image_tokens=task.image_tokens,
        inputs=len(task.input_ends),
        has_prediction=bool(task.predicted_output),
    )
