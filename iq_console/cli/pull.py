"""`iq-console pull` downloads a model, so that a later start does not have to."""

import sys
from typing import Annotated

from typer import Argument

from iq_console.cli.output import print_message


def pull(
    model: Annotated[
        str | None, Argument(help="Anything that --model takes. [default: the default model]")
    ] = None,
) -> None:
    """Download a model and its projector ahead of time. The last line is the path of its GGUF."""
    from scheduler.backends.engine_factory import choose_model
    from scheduler.deferred_install import require_llama_cpp
    from scheduler.errors import InferQueueError
    from scheduler.models.sources.pull import projector_path, pull_projector
    from scheduler.models.sources.pull import pull as pull_model

    if model is None:  # The default model depends on the GPU memory that llama.cpp sees.
        require_llama_cpp([None])
    model = choose_model(model)
    path = pull_model(model)
    try:
        projector = pull_projector(model, ask_hub=True)
    except InferQueueError:
        if projector_path(model):  # Otherwise nothing is known to be missing.
            raise
    else:
        if projector:
            print_message(f"Its projector is {projector}")
    sys.stderr.flush()
    print(path)
