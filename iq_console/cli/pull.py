"""`iq-console pull` downloads a model, so that a later start does not have to."""

import sys
from typing import Annotated

from typer import Argument


def pull(
    model: Annotated[
        str | None, Argument(help="Anything that --model takes. [default: the default model]")
    ] = None,
) -> None:
    """Download a model ahead of time. The last line of output is the path of its GGUF."""
    from scheduler.backends.engine_factory import choose_model
    from scheduler.models.sources.pull import pull as pull_model

    path = pull_model(choose_model(model))
    sys.stderr.flush()
    print(path)
