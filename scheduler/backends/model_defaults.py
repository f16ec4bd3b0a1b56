"""Gives a codec the defaults of its Modelfile and of the config, which prevail over the GGUF's."""

from __future__ import annotations

from msgspec.structs import replace

from scheduler.backends.engine import Codec
from scheduler.models.ollama import Modelfile
from scheduler.models.parameters import Parameters
from scheduler.task import PENALTY_WINDOW


def set_defaults(codec: Codec, modelfile: Modelfile, configured: Parameters) -> None:
    """The config prevails over the Modelfile, and a request over both."""
    given = modelfile.parameters.given() | configured.given()
    max_tokens = given.pop("num_predict", 0)
    if "repeat_last_n" in given:
        given["repeat_window"] = min(given.pop("repeat_last_n"), PENALTY_WINDOW)
    if given.get("seed") == -1:
        del given["seed"]
    codec.defaults = replace(codec.defaults, **given)
    codec.card = codec.card._replace(
        system=modelfile.system,
        messages=modelfile.messages,
        default_max_tokens=max_tokens if max_tokens > 0 else None,
        notices=(*codec.card.notices, *modelfile.notices) if codec.kind == "generates" else (),
    )
