"""Declares the flags that choose the models and how they run, for `serve` and for `doctor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from iq_console.cli import shared_options as opt

if TYPE_CHECKING:
    from scheduler.backends.interface import EngineOptions

# The value of each `--model` flag, and the options that the models have in common.
ModelOptions = tuple[tuple[str, ...], "EngineOptions"]

OllamaStore = Annotated[
    str | None,
    Option(
        metavar="auto|DIR",
        help="Serve every model in Ollama's store, and follow it as models come and go. `auto` "
        "looks in $OLLAMA_MODELS, or else in ~/.ollama/models and the system service's folder.",
    ),
]
Upstream = Annotated[
    list[str] | None,
    Option(
        metavar="URL",
        help="Schedule for a running llama-server, Ollama, vLLM, SGLang or other OpenAI-compatible "
        "server, and serve its models. Repeat the flag for several; those with the same model are "
        "its replicas.",
    ),
]
UpstreamKeyFile = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="A file with the upstreams' API key. [default: the key in $INFERQUEUE_UPSTREAM_KEY]",
    ),
]


def model_options(
    model: opt.Models = None,
    mmproj: opt.Mmproj = None,
    draft: opt.DraftModel = None,
    speculation: opt.Speculation = "auto",
    slots: opt.SlotsToServe = "auto",
    kv_tokens: opt.KvTokens = None,
    kv_type: opt.KvType = "f16",
    chat_template: opt.ChatTemplate = None,
    no_prefix_reuse: opt.NoPrefixReuse = False,
    threads: opt.Threads = None,
    gpu_layers: opt.GpuLayers = None,
) -> ModelOptions:
    """Declares the models' flags, and gathers their values."""
    from scheduler.backends.interface import EngineOptions

    max_slots, auto_slots = opt.parse_slots(slots)
    return tuple(model or ()), EngineOptions(
        mmproj=mmproj,
        draft=draft,
        speculates=speculation == "auto",
        slots=max_slots,
        auto_slots=auto_slots,
        kv_tokens=kv_tokens,
        kv_type=kv_type,
        threads=threads,
        gpu_layers=gpu_layers,
        reuse_prefixes=not no_prefix_reuse,
        chat_template=chat_template,
    )
