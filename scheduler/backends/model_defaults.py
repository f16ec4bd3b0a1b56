"""Gives a codec the defaults of its Modelfile and of the config, which prevail over the GGUF's."""

from __future__ import annotations

from msgspec.structs import replace

from scheduler.backends.interface import Codec
from scheduler.models.sampling_defaults import SamplingDefaults
from scheduler.models.sources.ollama_store import Modelfile
from scheduler.task import MAX_PENALTY_WINDOW


def set_defaults(codec: Codec, modelfile: Modelfile, configured: SamplingDefaults) -> None:
    """The config prevails over the Modelfile, and a request over both."""
    given = modelfile.parameters.as_dict() | configured.as_dict()
    max_tokens = given.pop("num_predict", 0)
    if "repeat_last_n" in given:
        given["repeat_window"] = min(given.pop("repeat_last_n"), MAX_PENALTY_WINDOW)
    if given.get("seed") == -1:
        del given["seed"]
    codec.default_sampling = replace(codec.default_sampling, **given)
    codec.card = codec.card._replace(
        default_system_prompt=modelfile.system,
        preset_messages=modelfile.messages,
        default_max_tokens=max_tokens if max_tokens > 0 else None,
        notices=(*codec.card.notices, *modelfile.notices) if codec.kind == "generates" else (),
    )
