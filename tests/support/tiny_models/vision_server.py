"""Starts a server on a tiny vision model, for a file's tests to share."""

from helpers import start_server, stop_server

from benchmarks.synthetic_models.vision_models import write_vision_model


def vision_server(tmp_path_factory, design="qwen2vl", kv_tokens=2048, **options):
    """Yield a running server, and stop it afterwards. A module's fixture yields from this."""
    folder = tmp_path_factory.mktemp("vision")
    model, mmproj = write_vision_model(folder, design)
    options |= {"threads": 1, "kv_tokens": kv_tokens, "state_dir": folder}
    server = start_server(str(model), mmproj=mmproj, **options)
    yield server
    stop_server(server)
