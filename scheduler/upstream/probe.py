"""Finds which server an upstream is, and which models it has.

Nothing here loads a model or wakes a sleeping server, so a probe also serves as a health check.
"""

from __future__ import annotations

import asyncio
from typing import Annotated

import aiohttp
from msgspec import Meta, Struct, field

from scheduler.core.cost_model import Count
from scheduler.core.settings import ModelKind
from scheduler.upstream.address import UpstreamAddress
from scheduler.upstream.probe_load import ListedModel, ModelList, read_vllm_metrics, router_query
from scheduler.upstream.probe_session import (
    decode_reply,
    fetch,
    fetch_json,
    open_session,
    status_error,
)
from scheduler.upstream.server_info import UpstreamInfo, UpstreamModel

# A version is shown on terminals, so it may hold no control characters.
_Version = Annotated[str, Meta(pattern=r"\A[ -~]{0,80}\Z")]


class _VersionReply(Struct):
    version: _Version


class _LlamaSlot(Struct):
    n_ctx: Count = 0


class _LlamaProps(Struct):
    total_slots: Count = 0
    default_generation_settings: _LlamaSlot = field(default_factory=_LlamaSlot)
    build_info: _Version = ""


class _OllamaTag(Struct):
    name: str
    remote_host: str = ""


class _OllamaTags(Struct):
    models: list[_OllamaTag] | None


class _OllamaDetails(Struct):
    capabilities: list[str] | None = None
    model_info: dict[str, object] | None = None


class _SglangScheduler(Struct):
    effective_max_running_requests_per_dp: Count = 0


class _SglangInfo(Struct):
    version: _Version = ""
    is_embedding: bool = False
    max_running_requests: Count | None = None
    max_total_num_tokens: Count = 0
    internal_states: list[_SglangScheduler] = []  # There is one for each data-parallel rank.


async def probe(
    session: aiohttp.ClientSession, address: UpstreamAddress, previous: UpstreamInfo | None = None
) -> UpstreamInfo:
    """Returns what an upstream tells about itself, or raises `UpstreamError`.

    `previous` is an earlier result. With it, Ollama is asked only about its new models, and a model
    that llama-server's router has unloaded keeps its sizes.
    """
    status, reply = await fetch(session, address, "/v1/models")
    listing = decode_reply(reply, ModelList) if status == 200 else None
    if listing is None:
        raise status_error(address, status)
    listed = [model for model in listing.data or () if model.id and model.id.isprintable()]
    known = {m.name: m for m in previous.models if m.context_tokens} if previous else {}
    owner = listed[0].owned_by if listed else None
    if owner == "llamacpp":
        return await _probe_llama_server(session, address, listed, known)
    if owner == "vllm":
        return await _probe_vllm(session, address, listed)
    if owner == "sglang":
        return await _probe_sglang(session, address, listed)
    # InferQueue has Ollama's routes too, but does not load models or queue requests as Ollama does.
    ollama = None if owner == "inferqueue" else await _probe_ollama(session, address, known)
    if ollama:
        return ollama
    # llama-cpp-python's server, whose owner is "me", cuts an answer short when another one waits.
    slots = 1 if owner == "me" else 0
    return UpstreamInfo(kind="other", models=_describe_all(listed, slots=slots))


def probe_blocking(address: UpstreamAddress, previous: UpstreamInfo | None = None) -> UpstreamInfo:
    """Does what `probe` does, on a thread that runs no event loop."""

    async def run() -> UpstreamInfo:
        async with open_session(address) as session:
            return await probe(session, address, previous)

    return asyncio.run(run())


def _describe_all(
    listed: list[ListedModel], kind: ModelKind = "generates", kv_tokens: int = 0, slots: int = 0
) -> tuple[UpstreamModel, ...]:
    """Describes models that share one engine, such as a base model and its LoRA adapters."""
    return tuple(
        UpstreamModel(
            name=model.id,
            kind=kind,
            context_tokens=model.max_model_len or 0,
            kv_tokens=kv_tokens,
            slots=slots,
        )
        for model in listed
    )


async def _probe_llama_server(
    session: aiohttp.ClientSession,
    address: UpstreamAddress,
    listed: list[ListedModel],
    known: dict[str, UpstreamModel],
) -> UpstreamInfo:
    status, reply = await fetch(session, address, "/props")
    # Some versions list their model while it loads, and without a key.
    if status in (401, 403, 503):
        raise status_error(address, status)
    server = decode_reply(reply, _LlamaProps) or _LlamaProps()
    models = []
    for model in listed:
        props = server
        if model.router_status in ("loaded", "sleeping"):
            path = "/props" + router_query(model.id)
            props = await fetch_json(session, address, path, _LlamaProps) or server
        if model.router_status and not props.total_slots and model.id in known:
            models.append(known[model.id])
            continue
        context = props.default_generation_settings.n_ctx
        slots = props.total_slots
        # It does not tell whether its slots share one context, so the KV cache may be smaller.
        models.append(
            UpstreamModel(
                name=model.id, context_tokens=context, kv_tokens=context * slots, slots=slots
            )
        )
    return UpstreamInfo(kind="llama-server", version=server.build_info, models=tuple(models))


async def _probe_vllm(
    session: aiohttp.ClientSession, address: UpstreamAddress, listed: list[ListedModel]
) -> UpstreamInfo:
    reply = await fetch_json(session, address, "/version", _VersionReply)
    _, kv_tokens = await read_vllm_metrics(session, address)
    models = _describe_all(listed, kv_tokens=kv_tokens)
    return UpstreamInfo(kind="vLLM", version=reply.version if reply else "", models=models)


async def _probe_sglang(
    session: aiohttp.ClientSession, address: UpstreamAddress, listed: list[ListedModel]
) -> UpstreamInfo:
    info = (
        await fetch_json(session, address, "/server_info", _SglangInfo)
        or await fetch_json(session, address, "/get_server_info", _SglangInfo)
        or _SglangInfo()
    )
    ranks = info.internal_states
    slots = sum(rank.effective_max_running_requests_per_dp for rank in ranks)
    models = _describe_all(
        listed,
        kind="embeds" if info.is_embedding else "generates",
        kv_tokens=info.max_total_num_tokens * max(1, len(ranks)),
        slots=slots or info.max_running_requests or 0,
    )
    return UpstreamInfo(kind="SGLang", version=info.version, models=models)


async def _probe_ollama(
    session: aiohttp.ClientSession, address: UpstreamAddress, known: dict[str, UpstreamModel]
) -> UpstreamInfo | None:
    reply = await fetch_json(session, address, "/api/version", _VersionReply)
    tags = await fetch_json(session, address, "/api/tags", _OllamaTags) if reply else None
    if reply is None or tags is None:
        return None
    models = [
        known.get(tag.name) or await _describe_ollama_model(session, address, tag)
        for tag in tags.models or ()
        if tag.name and tag.name.isprintable()
    ]
    # Ollama lists the newest model first, so its order changes with each pull.
    models.sort(key=lambda model: model.name)
    return UpstreamInfo(kind="Ollama", version=reply.version, models=tuple(models))


async def _describe_ollama_model(
    session: aiohttp.ClientSession, address: UpstreamAddress, tag: _OllamaTag
) -> UpstreamModel:
    details = _OllamaDetails()
    # Ollama would ask another host about a cloud model.
    if not tag.remote_host:
        body = {"model": tag.name}
        details = await fetch_json(session, address, "/api/show", _OllamaDetails, body) or details
    metadata = details.model_info or {}
    context = metadata.get(f"{metadata.get('general.architecture')}.context_length")
    return UpstreamModel(
        name=tag.name,
        kind="embeds" if "embedding" in (details.capabilities or ()) else "generates",
        context_tokens=context if isinstance(context, int) and 0 < context < 2**32 else 0,
    )
