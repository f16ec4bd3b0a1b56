"""How `--model` flags and the config's entries combine into the list of models to serve."""

import pytest

from iq_console.config.config_file import Config, parse_config
from iq_console.server.models_to_serve import build_model_specs
from scheduler.backends.interface import EngineOptions
from scheduler.errors import InferQueueError

CONFIG = """
[models.a]
source = "a.gguf"
slots = 2

[models.b]
source = "b.gguf"
slots = 3
mmproj = "p.gguf"
kv_tokens = 99
"""


def test_a_flag_overrides_the_config_and_a_path_is_relative_to_the_config(tmp_path):
    config_file = tmp_path / "c.toml"
    config = parse_config(CONFIG, config_file)

    def listed(model_flags, flags=()):
        specs = build_model_specs(model_flags, EngineOptions(slots=7), config, config_file, flags)
        return [(spec.engine.name, spec.engine.model, spec.engine.slots) for spec in specs]

    a = ("a", str(tmp_path / "a.gguf"), 2)
    b = ("b", str(tmp_path / "b.gguf"), 3)
    assert listed([]) == [a, b]
    assert listed(["b"]) == [b, a]
    assert listed(["b=x/y:Q4"], ["slots"]) == [("b", "x/y:Q4", 7), (*a[:2], 7)]
    file_with_equals_sign = tmp_path / "n=1.gguf"
    file_with_equals_sign.touch()
    assert listed([str(file_with_equals_sign)]) == [("", str(file_with_equals_sign), 7), a, b]


@pytest.mark.parametrize(
    ("model_flags", "cause"),
    [(["a=mock", "A=mock"], "Two models"), (["mock", "x.gguf"], "beside")],
)
def test_models_that_cannot_be_served_together_are_rejected(model_flags, cause):
    with pytest.raises(InferQueueError, match=cause):
        build_model_specs(model_flags, EngineOptions(), Config(), None, ())
