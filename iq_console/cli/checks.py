"""What `doctor` looks at. Each check returns what it found, or raises what is wrong and its fix.

A check may return figures for `--json` beside its text.
"""

from __future__ import annotations

import locale
import os
import shutil
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from iq_console.api.config import load_config
from iq_console.api.listener import bind
from iq_console.reports import words
from iq_console.server import terminal
from iq_console.server.control import occupant
from scheduler.backends.engines import EngineOptions, choose_model
from scheduler.errors import InferQueueError
from scheduler.files import explain
from scheduler.models import footprints, pull
from scheduler.models.chat.template import read_template
from scheduler.models.gpu import REBUILD, unused_card_warning

_MIN_DISK_BYTES = 256 << 20


@dataclass(frozen=True)
class Checks:
    engine: EngineOptions
    host: str
    port_number: int
    db: str | None
    state_dir: Path
    config_file: Path | None
    config_problem: str = ""

    def gpu(self) -> str:
        try:
            from scheduler.backends.llama.devices import gpus
        except (ImportError, OSError, RuntimeError) as error:
            raise InferQueueError(
                f"llama.cpp does not load ({error}). Install it again: {REBUILD}"
            ) from None
        if found := gpus():
            return "; ".join(
                f"{one.name} ({one.description}), {words.size(one.free_bytes)} free"
                for one in found
            )
        if warning := unused_card_warning():
            raise InferQueueError(warning)
        if shutil.which("nvidia-smi") and "CUDA_VISIBLE_DEVICES" not in os.environ:
            raise InferQueueError(
                "nvidia-smi is installed, but the driver shows no GPU. Run it to see why."
            )
        return "llama.cpp sees no GPU, and runs on the CPU"

    def _model_path(self) -> Path:
        name = choose_model(self.engine.model)
        if (path := pull.cached(name)) is None:
            raise InferQueueError(f"{name} is not fetched yet. Run `iq-console pull {name}`.")
        return path

    def model(self) -> str:
        if self.engine.model == "mock":
            return "MOCK: no model is loaded"
        from scheduler.backends.llama.codec import own_template
        from scheduler.backends.llama.memory import Sizer

        path = self._model_path()
        with closing(Sizer(path, (), "f16")) as sizer:
            if own_template(sizer.model) is None and self.engine.chat_template is None:
                raise InferQueueError(
                    f"{path} has no chat template, so ChatML stands in. Use an instruct model, "
                    "or give --chat-template."
                )
        return f"{path} loads"

    def format(self) -> str:
        if self.engine.model == "mock":
            return "the mock writes only filler"
        from scheduler.backends.llama.codec import LlamaCodec

        chat = LlamaCodec(self._model_path(), read_template(self.engine.chat_template)).chat
        if chat.fault:
            raise InferQueueError(chat.fault)
        return chat.account

    def memory(self) -> str | tuple[str, dict[str, Any]]:
        if self.engine.model == "mock":
            return "the mock needs none"
        from scheduler.backends.llama import sizing
        from scheduler.backends.llama.devices import gpus
        from scheduler.backends.llama.memory import Sizer

        wishes = self.engine
        with closing(Sizer(self._model_path(), gpus(), wishes.kv_type)) as sizer:
            layout, outline = sizing.lay_out(sizer, wishes), sizer.outline
            places = sizer.measure(layout, wishes)
            text = footprints.describe(layout.kv_tokens, outline.kv_bytes_per_token, places)
            text = f"{text}. {sizing.expert_notice(outline, layout)}".strip()
            if warning := sizing.fit_warning(sizer, wishes, layout, places):
                raise InferQueueError(f"{warning} {text}")
        return text, {
            "kv_tokens": layout.kv_tokens,
            "kv_bytes_per_token": outline.kv_bytes_per_token,
            "total_bytes": sum(place.total_bytes for place in places),
            "places": msgspec.to_builtins(places),
        }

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
        if self.config_problem:
            raise InferQueueError(self.config_problem)
        if self.config_file is None:
            return "none given"
        count = len(load_config(self.config_file).client_keys)
        return f"{count} keys" if count else "no keys: `iq-console key` makes one"

    def database(self) -> str:
        if not self.db:
            return "none given; recordings are the store"
        from scheduler.telemetry.postgres.connection import connect, migrate, schema_version

        with connect(self.db) as connection:
            major = connection.info.server_version // 10000
            version = schema_version(connection)
            if not version:
                with connection.transaction(force_rollback=True):
                    migrate(connection)  # to see that it may
            return f"PostgreSQL {major}, schema {version}"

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


NAMES = (
    "gpu",
    "model",
    "format",
    "memory",
    "predictor",
    "port",
    "state",
    "config",
    "database",
    "terminal",
)
