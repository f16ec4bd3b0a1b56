"""A model's default sampling parameters, which an Ollama Modelfile or the config file can set."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_NonNegative = Annotated[float, Meta(ge=0, le=100)]
_Penalty = Annotated[float, Meta(ge=-10, le=10)]


class SamplingDefaults(Struct, frozen=True):
    """The sampling parameters for requests that do not set their own, under Ollama's names."""

    temperature: _NonNegative | None = None
    top_k: Annotated[int, Meta(ge=0, le=1 << 30)] | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    typical_p: _NonNegative | None = None
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=10)] | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1, le=1 << 20)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    mirostat: Annotated[int, Meta(ge=0, le=2)] | None = None
    mirostat_tau: _NonNegative | None = None
    mirostat_eta: _NonNegative | None = None
    seed: Annotated[int, Meta(ge=-1, le=1 << 62)] | None = None  # -1 asks for a random seed.
    stop: tuple[str, ...] | None = None
    # This is Ollama's name for `max_tokens`. A value below 1 means no limit.
    num_predict: Annotated[int, Meta(ge=-2, le=1 << 30)] | None = None

    def as_dict(self) -> dict[str, Any]:
        """Returns the sampling parameters that are set, without any field that a subclass adds."""
        values = {name: getattr(self, name) for name in SamplingDefaults.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}
