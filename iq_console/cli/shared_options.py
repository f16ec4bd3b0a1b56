"""Options that several commands share."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from scheduler.core.settings import MAX_DIAL, MAX_REPLICAS, MAX_SLOTS, MIN_DIAL
from scheduler.file_utils import default_state_dir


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


def parse_slots(value: str) -> tuple[int, bool]:
    """The most that run at once, and whether the scheduler chooses how many do."""
    return (MAX_SLOTS, True) if value == "auto" else (int(value), False)


def positive_option(text: str) -> Any:
    return Option(help=text, callback=check_positive)


AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else on standard output.")]
StateDir = Annotated[
    Path | None,
    Option(help="For recordings, what the predictor learns, and the control socket. [XDG state]"),
]
LearnedFrom = Annotated[Path | None, Option(help="Read what the predictor has learned from here.")]
Model = Annotated[
    str | None,
    Option(help="A GGUF path, a Hugging Face repo:quant, a starter model's repo, or mock."),
]
Models = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]SOURCE",
        help="A GGUF path, a Hugging Face repo:quant, a starter model's repo, or mock. Repeat it "
        "for several; the first is the default.",
    ),
]
MaxLoaded = Annotated[int | None, Option(min=1, help="Models in memory at once. [as many as fit]")]
Mmproj = Annotated[
    Path | None, Option(metavar="FILE", help="The first model's projector, for images.")
]
DraftModel = Annotated[
    str | None,
    Option(metavar="MODEL", help="A small model of the first one's vocabulary, to draft for it."),
]
Speculation = Annotated[
    Literal["auto", "off"], Option(help="Check guessed tokens in the same step, where that pays.")
]
Slots = Annotated[
    str,
    Option(
        metavar="auto|N",
        callback=check_slots,
        help="Requests that decode at once. With auto, the scheduler chooses as it goes.",
    ),
]
HostMemoryGib = Annotated[
    float | None,
    Option(
        min=0,
        max=1e6,
        callback=check_finite,
        help="GiB for paused requests and cached prefixes. [half of what this box has free]",
    ),
]
KvTokens = Annotated[int | None, Option(min=8, max=1 << 30, help="Cells in the KV pool.")]
KvType = Annotated[Literal["f16", "q8_0", "q4_0"], Option(help="How KV cells are stored.")]
GpuLayers = Annotated[
    int | None, Option(min=0, max=9999, help="Layers to offload. [as many as fit]")
]
NoPrefixReuse = Annotated[bool, Option("--no-prefix-reuse", help="Compute every prompt whole.")]
ChatTemplate = Annotated[
    Path | None, Option(metavar="FILE", help="A Jinja chat template, in place of the model's own.")
]
Threads = Annotated[int | None, Option(min=1, max=512, help="CPU threads. [the physical cores]")]
Replicas = Annotated[
    int | None,
    Option(
        min=1,
        max=MAX_REPLICAS,
        help="Behind the one queue, each with these slots, pool and threads. [1; with --ray, one "
        "for each GPU]",
    ),
]
Ray = Annotated[
    str | None,
    Option(metavar="local|HOST:PORT", help="Run the replicas on this box, or on a Ray cluster."),
]
AllowTokenless = Annotated[
    bool, Option("--allow-tokenless", help="Join a cluster that asks for no token.")
]
Seed = Annotated[int, Option(min=0, max=2**32, help="Seeds every random choice.")]
Db = Annotated[str | None, Option(envvar="INFERQUEUE_DB", metavar="URL", help="A PostgreSQL URL.")]
ConfigFile = Annotated[
    Path | None, Option("--config", help="A TOML file of keys, classes and serving flags.")
]
Ascii = Annotated[bool, Option("--ascii", help="Draw without Unicode.")]
Dial = Annotated[
    float,
    Option(
        min=MIN_DIAL,
        max=MAX_DIAL,
        callback=check_finite,
        help="boost's f: low is nearer shortest-first, high nearer FIFO.",
    ),
]
MaxQueuedWork = Annotated[
    float | None, positive_option("Refuse past this many seconds of queued work.")
]
QueueTimeout = Annotated[
    float | None, positive_option("Expire a request that has not started in this many seconds.")
]
Arrivals = Annotated[
    Literal["file", "poisson", "bursty", "on-off"] | None,
    Option(help="The arrival process. [file; poisson with a load or rate]"),
]
Rate = Annotated[float | None, positive_option("Requests a second.")]
Speed = Annotated[float, positive_option("Run the arrival times this many times faster.")]
Think = Annotated[
    float, positive_option("Mean seconds between an answer and its chat's next turn.")
]
Requests = Annotated[
    int | None, Option(min=1, max=2_000_000, help="Resample the rows to this many.")
]
Agents = Annotated[
    int | None,
    Option(min=1, max=10_000, help="Conversations at once; the next starts as one ends."),
]
Scale = Annotated[
    float,
    Option(
        min=0.001, max=100, callback=check_finite, help="Make the prompts this many times as long."
    ),
]
StarvedAfter = Annotated[
    float, positive_option("Mean service times after which being passed is starving.")
]


def resolve_state_dir(given: Path | None) -> Path:
    return (given or default_state_dir()).expanduser().absolute()


def with_options_of(
    group: Callable[..., Any],
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the options of `group`. Its first parameter gets a function that builds it."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        shared = inspect.signature(group).parameters
        own = list(inspect.signature(command).parameters.values())[1:]

        def run(**given: Any) -> None:
            values = {name: given.pop(name) for name in shared}
            command(lambda **changes: group(**values | changes), **given)

        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*shared.values(), *own)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        run.__name__ = command.__name__
        run.__doc__ = command.__doc__
        return run

    return decorate
