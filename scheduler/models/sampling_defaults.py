"""A model's default sampling parameters, as a Modelfile or the config sets them."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_NotNegative = Annotated[float, Meta(ge=0, le=100)]
_Penalty = Annotated[float, Meta(ge=-10, le=10)]


class SamplingDefaults(Struct, frozen=True):
    """Each applies to a request that leaves it out. The names are Ollama's."""

    temperature: _NotNegative | None = None
    top_k: Annotated[int, Meta(ge=0, le=1 << 30)] | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    typical_p: _NotNegative | None = None
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=10)] | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1, le=1 << 20)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    mirostat: Annotated[int, Meta(ge=0, le=2)] | None = None
    mirostat_tau: _NotNegative | None = None
    mirostat_eta: _NotNegative | None = None
    seed: Annotated[int, Meta(ge=-1, le=1 << 62)] | None = None  # -1 is a random one.
    stop: tuple[str, ...] | None = None
    num_predict: Annotated[int, Meta(ge=-2, le=1 << 30)] | None = None  # Below 1 is no limit.

    def as_dict(self) -> dict[str, Any]:
        """The parameters that are set, without any field that a subclass adds."""
        values = {name: getattr(self, name) for name in SamplingDefaults.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}
