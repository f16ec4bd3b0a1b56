"""The command that fetches a model ahead of serving."""

import sys
from typing import Annotated

from typer import Argument


def pull(
    model: Annotated[str | None, Argument(help="As for --model. [the default model]")] = None,
) -> None:
    """Fetch a model ahead of time. The last line of output is the GGUF's path."""
    from scheduler.backends.engine_factory import choose_model
    from scheduler.models.sources import pull as models

    path = models.pull(choose_model(model))
    sys.stderr.flush()
    print(path)
