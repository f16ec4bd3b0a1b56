"""Reads how busy an upstream is, and which of its models are loaded."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Annotated
from urllib.parse import quote

import aiohttp
from msgspec import Meta, Struct

from scheduler.core.cost_model import Count
from scheduler.core.upstream.concurrency_limit import UpstreamLoad
from scheduler.upstream.address import UpstreamAddress
from scheduler.upstream.probe_session import fetch, fetch_json
from scheduler.upstream.server_info import UpstreamInfo

# This matches the name, the labels and the value of the few series that are needed, of thousands.
_VLLM_SAMPLE = re.compile(
    rb"^vllm:(num_requests_running|num_requests_waiting|num_preemptions_total|cache_config_info"
    rb"|(?:kv|gpu)_cache_usage_perc)(\{.*\})? (\d{1,15}(?:\.\d*)?(?:e-\d+|e\+0\d)?)(?: |$)",
    re.MULTILINE,
)
_NUMERIC_LABEL = re.compile(rb'[{,](\w+)="(\d{1,9})"')


class _RouterStatus(Struct):
    value: str = ""


class ListedModel(Struct):
    """One entry of /v1/models."""

    id: str
    owned_by: str | None = None
    max_model_len: Count | None = None
    status: _RouterStatus | str | None = None

    @property
    def router_status(self) -> str:
        """The model's state, such as "loaded", if llama-server is a router of several models."""
        return self.status.value if isinstance(self.status, _RouterStatus) else ""


class ModelList(Struct):
    """The reply to /v1/models. An Ollama with no models sends null."""

    data: list[ListedModel] | None


class _LlamaSlot(Struct):
    is_processing: bool


class _OllamaLoadedModel(Struct):
    name: str


class _OllamaLoadedModels(Struct):
    models: list[_OllamaLoadedModel] | None


class _SglangRank(Struct):
    num_waiting_reqs: Count
    num_running_reqs: Count = 0
    num_reqs: Count = 0  # /get_load has this sum of the running and the waiting requests.
    token_usage: Annotated[float, Meta(ge=0)] = 0.0


class _SglangLoads(Struct):
    loads: list[_SglangRank]


async def read_load(
    session: aiohttp.ClientSession,
    address: UpstreamAddress,
    info: UpstreamInfo,
    busy: Collection[str],
) -> dict[str, UpstreamLoad]:
    """Returns the load of each of an upstream's models, or raises `UpstreamError`.

    llama-server is asked only about the `busy` models, which are running our requests, because
    asking wakes a model and keeps it from sleeping. It replies between two steps, so a long step
    can raise the fault "silent" although the server is healthy.
    """
    names = [model.name for model in info.models]
    if info.kind == "llama-server":
        return await _read_llama_server(session, address, names, busy)
    if info.kind == "Ollama":
        if reply := await fetch_json(session, address, "/api/ps", _OllamaLoadedModels):
            loaded = {model.name for model in reply.models or ()}
            return {name: UpstreamLoad(is_loaded=name in loaded) for name in names}
    elif info.kind == "vLLM":
        load, _ = await read_vllm_metrics(session, address)
        return dict.fromkeys(names, load)
    elif info.kind == "SGLang":
        return dict.fromkeys(names, await _read_sglang(session, address))
    return dict.fromkeys(names, UpstreamLoad())


async def read_vllm_metrics(
    session: aiohttp.ClientSession, address: UpstreamAddress
) -> tuple[UpstreamLoad, int]:
    """Returns vLLM's load and the tokens of its KV cache, over all its data-parallel engines."""
    _, reply = await fetch(session, address, "/metrics")
    samples = defaultdict[bytes, list[float]](list)
    kv_tokens = 0
    for name, labels, value in _VLLM_SAMPLE.findall(reply):
        samples[name].append(float(value))
        if name == b"cache_config_info":
            sizes = defaultdict(int, {k: int(v) for k, v in _NUMERIC_LABEL.findall(labels)})
            in_blocks = sizes[b"num_gpu_blocks"] * sizes[b"block_size"]
            kv_tokens += sizes[b"kv_cache_size_tokens"] or in_blocks
    if b"num_requests_running" not in samples:
        return UpstreamLoad(), kv_tokens
    load = UpstreamLoad(
        running=int(sum(samples[b"num_requests_running"])),
        waiting=int(sum(samples[b"num_requests_waiting"])),
        kv_used=max(samples[b"kv_cache_usage_perc"] + samples[b"gpu_cache_usage_perc"] or [0.0]),
        preemptions=int(sum(samples[b"num_preemptions_total"])),
    )
    return load, kv_tokens


def router_query(name: str) -> str:
    """Returns the query that asks llama-server's router about a model, without loading it."""
    return f"?model={quote(name, safe='')}&autoload=false"


async def _read_llama_server(
    session: aiohttp.ClientSession,
    address: UpstreamAddress,
    names: list[str],
    busy: Collection[str],
) -> dict[str, UpstreamLoad]:
    loads = dict.fromkeys(names, UpstreamLoad())
    # Only a router has several models, and it lists which of them are loaded.
    listing = await fetch_json(session, address, "/v1/models", ModelList) if names[1:] else None
    if listing:
        for model in listing.data or ():
            if model.id in loads and model.router_status not in ("", "loaded"):
                loads[model.id] = UpstreamLoad(is_loaded=False)
    for name in names:
        # /metrics would also tell the waiting requests, but each read resets its operator's gauges.
        if name in busy and loads[name].is_loaded:
            path = "/slots" + router_query(name)
            if slots := await fetch_json(session, address, path, list[_LlamaSlot]):
                loads[name] = UpstreamLoad(running=sum(slot.is_processing for slot in slots))
    return loads


async def _read_sglang(session: aiohttp.ClientSession, address: UpstreamAddress) -> UpstreamLoad:
    if reply := await fetch_json(session, address, "/v1/loads?include=core", _SglangLoads):
        ranks = reply.loads
    else:
        ranks = await fetch_json(session, address, "/get_load", list[_SglangRank]) or []
    if not ranks:
        return UpstreamLoad()
    return UpstreamLoad(
        running=sum(max(r.num_running_reqs, r.num_reqs - r.num_waiting_reqs) for r in ranks),
        waiting=sum(rank.num_waiting_reqs for rank in ranks),
        kv_used=max(rank.token_usage for rank in ranks),
    )
