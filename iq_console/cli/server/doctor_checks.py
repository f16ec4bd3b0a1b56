"""The checks that `doctor` makes of the machine: its GPU, upstreams, port, TLS, disk and so on.

Each check returns what it found, or raises an error that names the problem and its fix.
"""

from __future__ import annotations

import locale
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from iq_console.api.http.tls_certificate import TlsFiles, load_certificate
from iq_console.api.http_server import bind_socket
from iq_console.config.config_file import Config, load_config
from iq_console.reports.formatting import byte_size
from iq_console.server.parent_process import terminal_detach
from iq_console.server.state_dir_lock import lock_holder
from iq_console.server.tls_monitor import keys_in_clear_warning
from iq_console.server.upstreams_to_serve import Upstreams
from scheduler import deferred_install
from scheduler.backends.engine_factory import EngineOptions
from scheduler.cluster.options import ClusterOptions
from scheduler.cluster.ray_tls import tls_status
from scheduler.cluster.remote_replicas import Cluster
from scheduler.cluster.startup import make_join_request
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.models.hardware.gpu_status import CUDA_REBUILD_COMMAND, unused_gpu_warning
from scheduler.serving.registry.catalog import ModelSpec

# With less disk space than this, recordings would soon fail.
_MIN_FREE_DISK_BYTES = 256 << 20


def check_gpu(engine: EngineOptions) -> str:
    """Checks that llama.cpp loads, and that it sees the GPU if the machine has one."""
    if engine.model == "mock" and deferred_install.is_deferred("llama.cpp"):
        return "the mock needs none, and llama.cpp is compiled for the first local model"
    try:
        from scheduler.backends.llama.devices import gpus
    except (ImportError, OSError, RuntimeError) as error:
        raise InferQueueError(
            f"llama.cpp does not load ({error}). Install it again: {CUDA_REBUILD_COMMAND}"
        ) from None
    found = gpus()
    if found:
        return "; ".join(
            f"{gpu.name} ({gpu.description}), {byte_size(gpu.free_bytes)} free" for gpu in found
        )
    if engine.gpu_layers != 0:
        warning = unused_gpu_warning()
        if warning:
            raise InferQueueError(warning)
    if shutil.which("nvidia-smi") and "CUDA_VISIBLE_DEVICES" not in os.environ:
        raise InferQueueError(
            "nvidia-smi is installed, but the driver shows no GPU. Run it to see why."
        )
    return "llama.cpp sees no GPU, and runs on the CPU"


def check_replicas(
    options: ClusterOptions | None, engine: EngineOptions
) -> str | tuple[str, dict[str, Any]]:
    """Joins the Ray cluster, and checks that its nodes have the GPUs or cores for every replica."""
    if options is None:
        return "one, in the server's own process"
    with closing(Cluster(make_join_request(options, engine))) as cluster:
        nodes, replicas, resources, *_ = cluster.joined
    listed = "; ".join(f"{node.name} (GPUs: {node.gpus}, cores: {node.cores})" for node in nodes)
    max_replicas = resources.max_replicas(nodes)
    if replicas > max_replicas:
        flags = "--replicas" if resources.gpus else "--replicas or --threads"
        raise InferQueueError(
            f"Only {max_replicas} of {replicas} replicas have a place, on {listed}. "
            f"Lower {flags}, or add a node."
        )
    where = "each on a GPU" if resources.gpus else "on CPU cores"
    text = f"{replicas}, {where}. {listed}"
    figures = {"replicas": replicas, "boxes": [node._asdict() for node in nodes]}
    if options.is_local:
        return text, figures
    ok, tls = tls_status()
    return f"{text}. {tls}", figures | {"warning": not ok}


def check_upstreams(
    upstreams: Upstreams, specs: Sequence[ModelSpec], shares_cache: bool
) -> tuple[str, dict[str, Any]]:
    """Checks that each upstream has answered, and has the models that the config expects of it."""
    problems = [*map(str, upstreams.watcher.errors.values()), *upstreams.problems(specs)]
    if problems:
        raise InferQueueError(" ".join(dict.fromkeys(problems)))
    text = " ".join(upstreams.describe(address, shares_cache) for address in upstreams.addresses)
    details = [
        f"{spec.label}: {spec.upstream_model.kind}, on {', '.join(a.name for a in spec.upstreams)}"
        for spec in specs
        if spec.upstream_model
    ]
    return text, {"details": details}


def check_predictor() -> str:
    """Checks that the bundled length predictor loads, and says whether DistilBERT is downloaded."""
    if deferred_install.is_deferred("predictor"):
        return "torch and DistilBERT are installed in the background at the first start"
    from huggingface_hub import try_to_load_from_cache

    from scheduler.predictors.distilbert_embeddings import DISTILBERT_REPO
    from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead

    RegressionHead.load(SHIPPED_HEAD)
    if isinstance(try_to_load_from_cache(DISTILBERT_REPO, "model.safetensors"), str):
        return f"{DISTILBERT_REPO} is cached"
    return f"{DISTILBERT_REPO} is downloaded at the first start (270 MB)"


def check_port(host: str, port: int, state_dir: Path) -> str:
    server = lock_holder(state_dir) or ""
    if server.endswith(f":{port}"):
        return f"in use by this state directory's server ({server})"
    bind_socket(host, port).close()
    return f"{host}:{port} is free"


def check_tls(
    cert: Path | None, key: Path | None, host: str, config: Config, allow_plain_http: bool
) -> tuple[str, dict[str, bool]]:
    """Checks the certificate, or without one that no API key would cross a network in clear.

    Whatever the server would start with is only a warning, as it is there.
    """
    files = TlsFiles.from_flags(cert, key)
    if files is not None:
        certificate = load_certificate(files)
        found, warning = certificate.describe(), certificate.warning(datetime.now(UTC))
    elif allow_plain_http:
        found, warning = "off, which --allow-plain-http accepts", ""
    else:
        found = "off, and no API key crosses a network"
        warning = keys_in_clear_warning(host, config)
    return warning or found, {"warning": bool(warning)}


def check_state_dir(state_dir: Path) -> str:
    """Checks that the state directory, or the nearest parent that exists, can take recordings."""
    folder = next(path for path in (state_dir, *state_dir.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InferQueueError(
            f"Cannot write in {folder}: {describe_os_error(error)}. Give another --state-dir."
        ) from None
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < _MIN_FREE_DISK_BYTES:
        raise InferQueueError(
            f"{folder} has only {byte_size(free_bytes)} free. Free some space for recordings."
        )
    return f"{state_dir}, {byte_size(free_bytes)} free"


def check_config(path: Path | None, problem: str) -> str:
    """Returns a phrase for `doctor` that says how many API keys the config file has.

    `problem` is the error message from an earlier attempt to read the file, or "". If there is one,
    it is raised as an `InferQueueError`.
    """
    if problem:
        raise InferQueueError(problem)
    if path is None:
        return "none given"
    count = len(load_config(path).client_keys)
    return f"{count} keys" if count else "no keys: `iq-console key` makes one"


def check_database(url: str | None) -> str:
    """Checks that PostgreSQL answers, and that the server could create its tables there."""
    if not url:
        return "none given; runs are kept in recordings"
    from scheduler.telemetry.postgres.connection import connect, migrate, schema_version

    with connect(url) as connection:
        major = connection.info.server_version // 10000
        version = schema_version(connection)
        if not version:
            with connection.transaction(force_rollback=True):
                migrate(connection)
        return f"PostgreSQL {major}, schema {version}"


def check_terminal() -> str:
    try:
        terminal_detach.require_terminal("")
    except InferQueueError:
        return "none here: `serve` works, and the console needs one (ssh -t)"
    columns, lines = shutil.get_terminal_size()
    if columns < 80 or lines < 24:
        raise InferQueueError(f"At {columns}x{lines} some panes are hidden. Enlarge it to 80x24.")
    return f"{columns}x{lines}, {os.environ.get('TERM')}, {locale.getencoding()}"
