"""What `doctor` looks at. Each check returns what it found, or raises what is wrong and its fix."""

from __future__ import annotations

import locale
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from iq_console import terminal, words
from iq_console.api.listener import bind
from iq_console.config import load_config
from iq_console.control import occupant
from scheduler.errors import InferQueueError
from scheduler.files import explain
from scheduler.models import pull
from scheduler.models.gpu import REBUILD, build_warning, find_gpu
from scheduler.models.shape import OVERHEAD_BYTES, read_shape
from scheduler.runtime.engines import choose_model, default_pool

_MIN_DISK_BYTES = 256 << 20


@dataclass(frozen=True)
class Checks:
    model_name: str | None
    kv_tokens: int | None
    host: str
    port_number: int
    db: str | None
    state_dir: Path
    config_file: Path | None

    def gpu(self) -> str:
        try:
            from scheduler.backends.llama.library import offloads
        except (ImportError, OSError, RuntimeError) as error:
            raise InferQueueError(
                f"llama.cpp does not load ({error}). Install it again: {REBUILD}"
            ) from None
        found = find_gpu()
        if warning := build_warning(found, offloads()):
            raise InferQueueError(warning)
        if found is None and shutil.which("nvidia-smi"):
            raise InferQueueError(
                "nvidia-smi is installed, but the driver shows no GPU. Run it to see why."
            )
        if found is None:
            return "no NVIDIA GPU; llama.cpp " + (
                "can offload" if offloads() else "runs on the CPU"
            )
        return f"{found.name}, {words.size(found.free_bytes)} free; llama.cpp can offload"

    def _model_path(self) -> Path:
        name = choose_model(self.model_name)
        if (path := pull.cached(name)) is None:
            raise InferQueueError(f"{name} is not fetched yet. Run `iq-console pull {name}`.")
        return path

    def model(self) -> str:
        if self.model_name == "mock":
            return "MOCK: no model is loaded"
        from scheduler.backends.llama.library import llama
        from scheduler.backends.llama.loading import open_model

        path = self._model_path()
        model = open_model(path)
        templated = bool(llama.llama_model_chat_template(model, None))
        llama.llama_model_free(model)
        if not templated:
            raise InferQueueError(
                f"{path} has no chat template, so ChatML stands in. Use an instruct model."
            )
        return f"{path} loads"

    def memory(self) -> str:
        if self.model_name == "mock":
            return "the mock needs none"
        shape, found = read_shape(self._model_path()), find_gpu()
        pool = self.kv_tokens or default_pool()
        needed = shape.weight_bytes + pool * shape.kv_bytes_per_token() + OVERHEAD_BYTES
        room = (
            found.free_bytes if found else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        )
        text = f"{words.size(needed)} for the model and {pool} KV tokens, of {words.size(room)}"
        if needed > room:
            raise InferQueueError(f"It needs {text}. Lower --kv-tokens, or choose a smaller model.")
        return text

    def predictor(self) -> str:
        from huggingface_hub import try_to_load_from_cache

        from scheduler.predictors.encoder import NAME
        from scheduler.predictors.head import SHIPPED, Head

        Head.load(SHIPPED)
        fetched = isinstance(try_to_load_from_cache(NAME, "model.safetensors"), str)
        return f"{NAME} is " + ("cached" if fetched else "fetched at the first start (270 MB)")

    def port(self) -> str:
        if (holder := occupant(self.state_dir) or "").endswith(f":{self.port_number}"):
            return f"in use by this state directory's server ({holder})"
        bind(self.host, self.port_number).close()
        return f"{self.host}:{self.port_number} is free"

    def state(self) -> str:
        folder = next(path for path in (self.state_dir, *self.state_dir.parents) if path.exists())
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InferQueueError(
                f"Cannot write in {folder}: {explain(error)}. Give another --state-dir."
            ) from None
        if (free := shutil.disk_usage(folder).free) < _MIN_DISK_BYTES:
            raise InferQueueError(
                f"{folder} has only {words.size(free)} free. Make room for recordings."
            )
        return f"{self.state_dir}, {words.size(free)} free"

    def config(self) -> str:
        return (
            f"{len(load_config(self.config_file).keys)} keys" if self.config_file else "none given"
        )

    def database(self) -> str:
        if not self.db:
            return "none given; recordings are the store"
        from scheduler.telemetry.postgres.connection import connect, schema_version

        with connect(self.db) as connection:
            major = connection.info.server_version // 10000
            return f"PostgreSQL {major}, schema {schema_version(connection)}"

    def terminal(self) -> str:
        try:
            terminal.require_terminal("")
        except InferQueueError:
            return "none here: `serve` works, and the console needs one (ssh -t)"
        columns, lines = shutil.get_terminal_size()
        if columns < 80 or lines < 24:
            raise InferQueueError(
                f"At {columns}x{lines} some panes are hidden. Enlarge it to 80x24."
            )
        return f"{columns}x{lines}, {os.environ.get('TERM')}, {locale.getencoding()}"


NAMES = ("gpu", "model", "memory", "predictor", "port", "state", "config", "database", "terminal")
