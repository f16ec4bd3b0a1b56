"""What `doctor` looks at. Each check returns what it found, or raises what is wrong and its fix.

A check may return figures for `--json` beside its text.
"""

from __future__ import annotations

import locale
import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from iq_console.api.http_server import bind_socket
from iq_console.config.config_file import Config, load_config
from iq_console.reports import formatting
from iq_console.server import terminal_detach
from iq_console.server.control_socket import lock_holder
from iq_console.server.model_specs import build_model_specs
from scheduler.backends.engine_factory import EngineOptions, open_codec
from scheduler.backends.interface import Codec
from scheduler.cluster.options import ClusterOptions
from scheduler.cluster.remote_replicas import Cluster
from scheduler.cluster.startup import make_join_request
from scheduler.core.settings import ModelKind
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.models.hardware import host_memory_limits
from scheduler.models.hardware.gpu_status import CUDA_REBUILD_COMMAND, unused_gpu_warning
from scheduler.models.sizing import format_sizes
from scheduler.models.sizing.fit_to_memory import KV_TOKENS_MULTIPLE, LoadOptions, MemoryLayout
from scheduler.models.sources import ollama_store, pull
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.registry.catalog_builder import CatalogBuilder
from scheduler.serving.registry.model_opener import MemorySurvey, survey_local_memory

if TYPE_CHECKING:
    from scheduler.backends.llama.devices import Device

_MIN_DISK_BYTES = 256 << 20


@dataclass(frozen=True)
class DoctorChecks:
    engine: EngineOptions
    given: Sequence[str]  # by `--model`
    max_loaded: int | None
    host: str
    port_number: int
    db: str | None
    state_dir: Path
    config_file: Path | None
    cluster: ClusterOptions | None
    config_problem: str = ""
    wishes: Sequence[ModelSpec] = ()

    def of(self, config: Config, flags: Collection[str]) -> DoctorChecks:
        """With the models listed. Most checks are of the first."""
        wishes = build_model_specs(self.given, self.engine, config, self.config_file, flags)
        return replace(self, engine=wishes[0].engine, wishes=wishes)

    def gpu(self) -> str:
        try:
            from scheduler.backends.llama.devices import gpus
        except (ImportError, OSError, RuntimeError) as error:
            raise InferQueueError(
                f"llama.cpp does not load ({error}). Install it again: {CUDA_REBUILD_COMMAND}"
            ) from None
        if found := gpus():
            return "; ".join(
                f"{one.name} ({one.description}), {formatting.byte_size(one.free_bytes)} free"
                for one in found
            )
        if self.engine.gpu_layers != 0 and (warning := unused_gpu_warning()):
            raise InferQueueError(warning)
        if shutil.which("nvidia-smi") and "CUDA_VISIBLE_DEVICES" not in os.environ:
            raise InferQueueError(
                "nvidia-smi is installed, but the driver shows no GPU. Run it to see why."
            )
        return "llama.cpp sees no GPU, and runs on the CPU"

    @cached_property
    def _gpus(self) -> list[Device]:
        """A replica has one, which is taken to be like this box's first."""
        from scheduler.backends.llama.devices import gpus

        return gpus()[: 1 if self.cluster else None]

    @cached_property
    def _survey(self) -> MemorySurvey:
        return (
            MemorySurvey.from_gpus(self._gpus)
            if self._gpus
            else survey_local_memory(host_memory_limits.HostMemoryBudget())
        )

    def _model_path(self, engine: EngineOptions | None = None) -> Path:
        name = (engine or self.engine).model
        name = self._survey.default_model_name if name is None else name
        if (path := pull.cached_path(name)) is None:
            raise InferQueueError(f"{name} is not fetched yet. Run `iq-console pull {name}`.")
        return path

    @cached_property
    def _kind(self) -> ModelKind:
        return self._opened_first[0].kind

    @cached_property
    def _opened_first(self) -> tuple[Codec, EngineOptions]:
        """Without its companions and its template, whose faults other checks report."""
        return self._opened(replace(self.engine, mmproj=None, draft=None, chat_template=None))

    def models(self) -> str:
        if len(self.wishes) == 1 and not self.engine.mmproj:
            return "one is listed"
        for wish in self.wishes if self.engine.model != "mock" else ():
            try:
                self._model_path(wish.engine)
            except InferQueueError as error:
                raise InferQueueError(f"{wish.label}: {error}") from None
        survey = self._survey if self.engine.model != "mock" else None
        catalog = CatalogBuilder(survey=survey).build(self.wishes, self.max_loaded)
        for unready in catalog.unavailable:
            raise InferQueueError(f"{unready.terms.name}: {unready.error}")
        listed = [served_model.terms for served_model in catalog.models]
        each = "; ".join(
            f"{one.name} {one.kind}, {formatting.byte_size(one.size_bytes)}" for one in listed
        )
        fit = sum(one.size_bytes for one in listed) <= (catalog.memory_budget_bytes or 0)
        together = fit and len(listed) <= (self.max_loaded or len(listed))
        return f"{each}. They {'fit together' if together else 'will take turns'}"

    def model(self) -> str:
        if self.engine.model == "mock":
            return "MOCK: no model is loaded"
        from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler
        from scheduler.backends.llama.tokenizer.codec import gguf_chat_template

        path = self._model_path()
        if self._kind != "generates":
            return f"{path} {self._kind}"
        with closing(MemoryProfiler(path, (), "f16")) as sizer:
            given = self.engine.chat_template or self._opened_first[1].modelfile_template
            if gguf_chat_template(sizer.model) is None and not given:
                raise InferQueueError(
                    f"{path} has no chat template, so ChatML stands in. Use an instruct model, "
                    "or give --chat-template."
                )
        return f"{path} loads"

    def format(self) -> str:
        if self.engine.model == "mock":
            return "the mock writes only filler"
        if self._kind != "generates":
            return f"none is needed: it {self._kind}"
        chat = self._opened(replace(self.engine, mmproj=None, draft=None))[0].chat
        if chat.template_error:
            raise InferQueueError(chat.template_error)
        return chat.description

    def modelfile(self) -> str:
        """What is not obeyed of the Modelfiles of Ollama's models."""
        said = []
        for wish in self.wishes:
            if ollama_store.listed_name(wish.engine.model or ""):
                notices = self._opened(replace(wish.engine, draft=None))[0].card.notices
                said.append(f"{wish.label}: {' '.join(notices) or 'all of it is obeyed.'}")
        return " ".join(said) or "no model is one of Ollama's"

    def drafts(self) -> str:
        if not self.engine.speculates:
            return "speculation is off, by --speculation"
        if self.engine.model == "mock":
            open_codec(self.engine)
            return "none are needed"
        said = [self._drafts_of(wish.engine) for wish in self.wishes]
        if len(said) == 1:
            return said[0]
        return "; ".join(f"{w.label}: {text}" for w, text in zip(self.wishes, said, strict=True))

    def _drafts_of(self, engine: EngineOptions) -> str:
        from scheduler.backends.llama.draft_model import can_speculate

        codec, options = self._opened(engine)
        if codec.kind != "generates":
            return "none are needed"
        if not can_speculate(path := self._model_path(engine)):
            unused = ", and its draft model is not used" * bool(engine.draft)
            return f"speculation is off, since {path.name} cannot take tokens back{unused}"
        sources = "a request's own text, its prediction, and its tenant's recent answers"
        model = f"{Path(options.draft or '').name}, " * bool(engine.draft)
        return f"speculation is on, from {model}{sources}"

    def _opened(self, engine: EngineOptions) -> tuple[Codec, EngineOptions]:
        """It fetches nothing."""
        for name in (engine.model, *[engine.draft] * bool(engine.draft and engine.speculates)):
            self._model_path(replace(engine, model=name))
        return open_codec(engine)

    def memory(self) -> str | tuple[str, dict[str, Any]]:
        if self.engine.model == "mock":
            return "the mock needs none"
        from scheduler.backends.llama.loading import device_layout
        from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler

        if self._kind != "generates":
            [only] = CatalogBuilder(survey=self._survey).build(self.wishes[:1], None).models
            return f"{formatting.byte_size(only.terms.size_bytes)}, for inputs of {only.context_tokens} tokens"
        wishes = self.engine
        with suppress(InferQueueError):  # another check says what is wrong with its companions
            wishes = self._opened(wishes)[1] if wishes.draft or wishes.mmproj else wishes
        room = self._survey.budget_bytes, self._survey.on_gpu
        with closing(MemoryProfiler(self._model_path(), self._gpus, wishes.kv_type)) as sizer:
            wishes = replace(
                wishes,
                slots=device_layout.max_slots_within(sizer, wishes, *room),
            )
            layout = device_layout.choose_layout(sizer, wishes)
            outline = sizer.outline
            places = sizer.measure(layout, wishes)
            text = format_sizes.describe_memory_use(
                layout.kv_tokens, outline.kv_bytes_per_token, places
            )
            if wishes.reserved_bytes:
                text += f", and {formatting.byte_size(wishes.reserved_bytes)} for its draft or projector"
            text += f". Up to {wishes.slots} slots. {device_layout.expert_notice(outline, layout)}".rstrip()
            if warning := device_layout.fit_warning(sizer, wishes, layout, places):
                raise InferQueueError(f"{warning} {text}")
        self._check_host(places[-1].total_bytes)
        return text, {
            "slots": wishes.slots,
            "kv_tokens": layout.kv_tokens,
            "kv_bytes_per_token": outline.kv_bytes_per_token,
            "total_bytes": sum(place.total_bytes for place in places),
            "places": msgspec.to_builtins(places),
        }

    def attention(self) -> str:
        """What this back end does at each step, beyond attending to the running requests."""
        if self.engine.model == "mock" or self._kind != "generates":
            return "no KV cache is kept"
        from scheduler.backends.llama import bindings
        from scheduler.backends.llama.loading import device_layout
        from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler

        with closing(MemoryProfiler(self._model_path(), self._gpus, self.engine.kv_type)) as sizer:
            layers = (sizer.outline.layers,) if self._gpus and self.engine.gpu_layers != 0 else ()
            bindings.log_messages.clear()
            sizer.measure(layout := MemoryLayout(KV_TOKENS_MULTIPLE, layers), LoadOptions())
        if slow := device_layout.quantized_kv_notice(self.engine, layout):
            return slow
        if bindings.attends_per_sequence():
            return "each request reads only its own cells"
        return (
            "on this back end every step goes over the whole used pool, so idle prefixes are moved "
            "to host memory where that is quicker"
        )

    def _check_host(self, each_bytes: int) -> None:
        """For the replicas on this box."""
        count = (self.cluster.replicas or 1) if self.cluster and self.cluster.is_local else 1
        if count > 1 and count * each_bytes > host_memory_limits.total_bytes():
            raise InferQueueError(
                f"{count} replicas of {formatting.byte_size(each_bytes)} each do not fit this box's "
                f"{formatting.byte_size(host_memory_limits.total_bytes())}. Lower --replicas or --kv-tokens."
            )

    def replicas(self) -> str | tuple[str, dict[str, Any]]:
        if self.cluster is None:
            return "one, in the server's own process"
        with closing(Cluster(make_join_request(self.cluster, self.engine))) as cluster:
            boxes, count, reservation, *_ = cluster.joined
        on_gpus = reservation.gpus
        places = reservation.max_replicas(boxes)
        each = "; ".join(f"{box.name} (GPUs: {box.gpus}, cores: {box.cores})" for box in boxes)
        if count > places:
            raise InferQueueError(
                f"Only {places} of {count} replicas have a place, on {each}. Lower --replicas"
                f"{' or --threads' * (not on_gpus)}, or add a box."
            )
        text = f"{count}, {'each on a GPU' if on_gpus else 'on the cores'}. {each}"
        return text, {"replicas": count, "boxes": [box._asdict() for box in boxes]}

    def predictor(self) -> str:
        from huggingface_hub import try_to_load_from_cache

        from scheduler.predictors.distilbert import DISTILBERT_REPO
        from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead

        RegressionHead.load(SHIPPED_HEAD)
        fetched = isinstance(try_to_load_from_cache(DISTILBERT_REPO, "model.safetensors"), str)
        return f"{DISTILBERT_REPO} is " + (
            "cached" if fetched else "fetched at the first start (270 MB)"
        )

    def port(self) -> str:
        if (holder := lock_holder(self.state_dir) or "").endswith(f":{self.port_number}"):
            return f"in use by this state directory's server ({holder})"
        bind_socket(self.host, self.port_number).close()
        return f"{self.host}:{self.port_number} is free"

    def state(self) -> str:
        folder = next(path for path in (self.state_dir, *self.state_dir.parents) if path.exists())
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InferQueueError(
                f"Cannot write in {folder}: {describe_os_error(error)}. Give another --state-dir."
            ) from None
        if (free := shutil.disk_usage(folder).free) < _MIN_DISK_BYTES:
            raise InferQueueError(
                f"{folder} has only {formatting.byte_size(free)} free. Make room for recordings."
            )
        return f"{self.state_dir}, {formatting.byte_size(free)} free"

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
            terminal_detach.require_terminal("")
        except InferQueueError:
            return "none here: `serve` works, and the console needs one (ssh -t)"
        columns, lines = shutil.get_terminal_size()
        if columns < 80 or lines < 24:
            raise InferQueueError(
                f"At {columns}x{lines} some panes are hidden. Enlarge it to 80x24."
            )
        return f"{columns}x{lines}, {os.environ.get('TERM')}, {locale.getencoding()}"


CHECK_NAMES = (
    "gpu",
    "model",
    "format",
    "modelfile",
    "drafts",
    "memory",
    "attention",
    "models",
    "replicas",
    "predictor",
    "port",
    "state",
    "config",
    "database",
    "terminal",
)
