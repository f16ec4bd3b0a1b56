"""The commands that prepare for serving: a model, and keys."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from iq_console.cli import options as opt
from iq_console.cli.output import tell


def pull(
    model: Annotated[str | None, Argument(help="As for --model. [the default model]")] = None,
) -> None:
    """Fetch a model ahead of time. The last line of output is the GGUF's path."""
    from scheduler.backends.engines import choose_model
    from scheduler.models import pull as models

    path = models.pull(choose_model(model))
    sys.stderr.flush()
    print(path)


def key(
    tenant: Annotated[str, Argument(help="Whose key it is.")],
    config: Annotated[Path, Option(help="The config to add it to; made if it is missing.")],
    service_class: Annotated[
        Literal["interactive", "default", "batch"] | None, Option("--class")
    ] = None,
    weight: Annotated[float | None, opt.above_zero("Its share, against 1 for others.")] = None,
    requests_per_minute: Annotated[int | None, Option(min=1)] = None,
    tokens_per_minute: Annotated[int | None, Option(min=1)] = None,
    concurrency: Annotated[int | None, Option(min=1, help="Answers in flight at once.")] = None,
    trust_user_headers: Annotated[
        bool, Option("--trust-user-headers", help="Tell Open WebUI's users apart.")
    ] = False,
    crowd: Annotated[
        float | None,
        Option(min=1, callback=opt.finite, help="The most weights that its users get in all. [4]"),
    ] = None,
) -> None:
    """Make an API key. It is printed once; the config keeps only its hash."""
    from iq_console.api.config import add_key

    secret = add_key(
        config,
        tenant=tenant,
        weight=weight,
        requests_per_minute=requests_per_minute,
        tokens_per_minute=tokens_per_minute,
        concurrency=concurrency,
        trust_user_headers=trust_user_headers or None,
        crowd=crowd,
        **{"class": service_class},
    )
    tell(f"Added to {config}. Start the server with --config {config}, or restart it.")
    print(secret)
