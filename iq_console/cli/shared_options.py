"""Declares the flags that several commands share, with their help and their checks.

Each flag is a type annotation. The name of the parameter that carries it gives the flag's name.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from typer import BadParameter, Option

from scheduler.core.settings import MAX_DIAL, MAX_REPLICAS, MAX_SLOTS, MAX_UPSTREAM_SLOTS, MIN_DIAL
from scheduler.file_utils import default_state_dir

DEFAULT_PORT = 8765

Result = TypeVar("Result")

# Each check's message begins with "give ", by which `config_file_flags` tells it from Typer's own.


def check_positive(value: float | None) -> float | None:
    if value is not None and not 1e-9 <= value <= 1e9:
        raise BadParameter("give a number above 0, and at most 1e9.")
    return value


def check_finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise BadParameter("give a finite number.")
    return value


def check_slots(value: str | None) -> str | None:
    if value not in (None, "auto", *map(str, range(1, MAX_SLOTS + 1))):
        raise BadParameter(f"give auto, or a whole number from 1 to {MAX_SLOTS}.")
    return value


def check_slots_to_serve(value: str) -> str:
    """Allows an upstream's slots. `models_to_serve` checks a local model's lower limit."""
    if value not in ("auto", *map(str, range(1, MAX_UPSTREAM_SLOTS + 1))):
        raise BadParameter(
            f"give auto, or a whole number from 1 to {MAX_SLOTS}, or to {MAX_UPSTREAM_SLOTS} for "
            "an upstream."
        )
    return value


def positive_option(help_text: str) -> Any:
    """Declares a flag that takes a number above 0."""
    return Option(help=help_text, callback=check_positive)


def parse_slots(value: str) -> tuple[int, bool]:
    """Parses `--slots` into the maximum batch size, and whether the size is tuned automatically."""
    if value == "auto":
        return MAX_SLOTS, True
    return int(value), False


def resolve_state_dir(given: Path | None) -> Path:
    """Returns `--state-dir` as an absolute path, or the default state directory."""
    return (given or default_state_dir()).expanduser().absolute()


def with_options_of(
    group: Callable[..., Any],
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Decorates a command so that it also takes every parameter of `group` as a flag.

    Typer has no groups of options, so this joins the two signatures. The command's first parameter
    is not a flag. It receives a function that calls `group` with the values of the group's flags,
    and that accepts keywords to override some of them. A group may include another in this way.
    A parameter that both have is declared as the command has it, and both get its value.
    """

    def decorate(command: Callable[..., Result]) -> Callable[..., Result]:
        group_parameters = inspect.signature(group).parameters
        _, *own = inspect.signature(command).parameters.items()
        command_parameters = dict(own)

        def run(**given: Any) -> Result:
            group_values = {name: given[name] for name in group_parameters}
            own_values = {name: given[name] for name in command_parameters}
            return command(lambda **overrides: group(**group_values | overrides), **own_values)

        return declare_as(run, command, {**group_parameters, **command_parameters}.values())

    return decorate


def declare_as(
    wrapper: Callable[..., Result],
    command: Callable[..., Any],
    parameters: Iterable[inspect.Parameter],
) -> Callable[..., Result]:
    """Makes Typer see a wrapper with a command's name and help, and with `parameters` as flags."""
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    wrapper.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    wrapper.__name__ = command.__name__
    wrapper.__doc__ = command.__doc__
    return wrapper


# Output, and where things are stored.

AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else on standard output.")]
Ascii = Annotated[bool, Option("--ascii", help="Draw the console without Unicode characters.")]
StateDir = Annotated[
    Path | None,
    Option(
        help="The server's state directory, for recordings, usage, what the predictor learns, and "
        "its control socket. [default: the config's, or $XDG_STATE_HOME/inferqueue]"
    ),
]
LearnedFrom = Annotated[
    Path | None,
    Option(help="Use what the predictor learned in the server that has this state directory."),
]
Db = Annotated[
    str | None,
    Option(
        envvar="INFERQUEUE_DB", metavar="URL", help="A PostgreSQL database that holds the runs."
    ),
]
ConfigFile = Annotated[
    Path | None,
    Option("--config", help="A TOML file of API keys, classes, models and serving flags."),
]

# Models and the engine.

_MODEL_SOURCES = (
    "A GGUF path, a Hugging Face repo:quant, the name of a model that Ollama has pulled, a starter "
    "model's repo, or mock."
)
Model = Annotated[
    str | None,
    Option(help=_MODEL_SOURCES),
]
Models = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]SOURCE",
        help=f"{_MODEL_SOURCES} Repeat the flag to serve several models; the first is the default.",
    ),
]
MaxLoaded = Annotated[
    int | None,
    Option(min=1, help="How many models may be loaded at once. [default: as many as fit]"),
]
Mmproj = Annotated[
    Path | None,
    Option(metavar="FILE", help="The first model's multimodal projector, so that it reads images."),
]
DraftModel = Annotated[
    str | None,
    Option(
        metavar="MODEL",
        help="A draft model for speculative decoding. It needs the first model's vocabulary.",
    ),
]
Speculation = Annotated[
    Literal["auto", "off"],
    Option(help="Speculative decoding. With auto, it is used whenever it speeds answers up."),
]
Slots = Annotated[
    str,
    Option(
        metavar="auto|N",
        callback=check_slots,
        help="How many requests run at once. With auto, the scheduler chooses the batch size.",
    ),
]
SlotsToServe = Annotated[
    str,
    Option(
        metavar="auto|N",
        callback=check_slots_to_serve,
        help="How many requests run at once. With auto, the scheduler chooses the batch size, or "
        "finds an upstream's limit.",
    ),
]
HostMemoryGib = Annotated[
    float | None,
    Option(
        min=0,
        max=1e6,
        callback=check_finite,
        help="GiB of host memory for the KV cache of preempted requests and cached prefixes. "
        "[default: half of what is free]",
    ),
]
KvTokens = Annotated[
    int | None,
    Option(min=8, max=1 << 30, help="The size of the KV cache in tokens. All requests share it."),
]
KvType = Annotated[Literal["f16", "q8_0", "q4_0"], Option(help="The data type of the KV cache.")]
GpuLayers = Annotated[
    int | None,
    Option(min=0, max=9999, help="How many layers to put on the GPU. [default: as many as fit]"),
]
NoPrefixReuse = Annotated[
    bool,
    Option("--no-prefix-reuse", help="Turn the prefix cache off, and prefill every prompt whole."),
]
ChatTemplate = Annotated[
    Path | None, Option(metavar="FILE", help="A Jinja chat template, in place of the model's own.")
]
Threads = Annotated[
    int | None, Option(min=1, max=512, help="CPU threads. [default: the physical cores]")
]

# Replicas.

Replicas = Annotated[
    int | None,
    Option(
        min=1,
        max=MAX_REPLICAS,
        help="How many replicas serve the one queue. Each has its own slots, KV cache and threads. "
        "[default: 1; with --ray, one for each GPU]",
    ),
]
Ray = Annotated[
    str | None,
    Option(
        metavar="local|HOST:PORT",
        help="Run the replicas under Ray: on this machine, or on the cluster with that head node.",
    ),
]
AllowTokenless = Annotated[
    bool, Option("--allow-tokenless", help="Join a Ray cluster even if it asks for no token.")
]

# Scheduling and admission.

Dial = Annotated[
    float,
    Option(
        min=MIN_DIAL,
        max=MAX_DIAL,
        callback=check_finite,
        help="Tunes the boost policy: low is nearer shortest-first, and high is nearer FIFO.",
    ),
]
MaxQueuedWork = Annotated[
    float | None,
    positive_option("Reject new requests once the queue holds this many seconds of work."),
]
QueueTimeout = Annotated[
    float | None, positive_option("Time out a request that has not started in this many seconds.")
]
StarvedAfter = Annotated[
    float,
    positive_option(
        "Count a request as starved if it is still overtaken after waiting this many mean "
        "service times."
    ),
]

# Workloads.

Seed = Annotated[int, Option(min=0, max=2**32, help="The seed of every random choice.")]
Arrivals = Annotated[
    Literal["file", "poisson", "bursty", "on-off"] | None,
    Option(
        help="When requests arrive: at the file's own times, or at random. "
        "[default: file; poisson if a load or a rate is given]"
    ),
]
Rate = Annotated[float | None, positive_option("Send this many requests a second.")]
Speed = Annotated[float, positive_option("Play the arrival times this many times faster.")]
Think = Annotated[
    float, positive_option("Mean seconds between an answer and its conversation's next turn.")
]
Requests = Annotated[
    int | None, Option(min=1, max=2_000_000, help="Resample the workload to this many requests.")
]
Scale = Annotated[
    float,
    Option(
        min=0.001, max=100, callback=check_finite, help="Make the prompts this many times as long."
    ),
]
ShuffleLengths = Annotated[
    bool,
    Option(
        "--shuffle-lengths",
        help="Shuffle the answers' lengths among the prompts. This is a control: it leaves "
        "nothing to predict.",
    ),
]
