"""`iq-console doctor` checks whether a server could start with these flags, and names each fix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Exit, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.config_file_flags import command_line_flags, flags_from_config
from iq_console.cli.output import print_json, print_line
from iq_console.cli.server.model_options import (
    ModelOptions,
    OllamaStore,
    Upstream,
    UpstreamKeyFile,
    model_options,
)
from iq_console.cli.server.tls_options import AllowPlainHttp, TlsCert, TlsKey
from scheduler import deferred_install
from scheduler.cluster.options import ClusterOptions
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from scheduler.backends.engine_factory import EngineOptions
    from scheduler.serving.registry.catalog import ModelSpec

# A check returns what it found, perhaps with figures for `--json`. It raises if there is a problem.
# A true "warning" among the figures makes its line stand out, and leaves the exit status alone.
Check = Callable[[], str | tuple[str, dict[str, Any]]]


@dataclass(frozen=True)
class _Flags:
    """The server's command-line flags that the checks of `iq-console doctor` depend on."""

    models: Sequence[str]
    engine: "EngineOptions"
    ollama_store: str | None
    upstream_urls: Sequence[str]
    upstream_key_file: Path | None
    max_loaded: int | None
    cluster: ClusterOptions | None
    host: str
    port: int
    tls_cert: Path | None
    tls_key: Path | None
    allow_plain_http: bool
    db: str | None
    config_file: Path | None
    state_dir: Path


@opt.with_options_of(model_options)
def _doctor_flags(
    build_models: Callable[[], ModelOptions],
    ollama_store: OllamaStore = None,
    upstream: Upstream = None,
    upstream_key_file: UpstreamKeyFile = None,
    max_loaded: opt.MaxLoaded = None,
    replicas: opt.Replicas = None,
    ray: opt.Ray = None,
    allow_tokenless: opt.AllowTokenless = False,
    host: Annotated[str, Option(help="The address on which the API would listen.")] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, help="The port on which the API would listen.")
    ] = opt.DEFAULT_PORT,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_plain_http: AllowPlainHttp = False,
    db: opt.Db = None,
    config_file: opt.ConfigFile = None,
    state_dir: opt.StateDir = None,
) -> _Flags:
    """Declares the serving flags that `doctor` accepts, and gathers their values."""
    models, engine = build_models()
    return _Flags(
        models=models,
        engine=engine,
        ollama_store=ollama_store,
        upstream_urls=upstream or (),
        upstream_key_file=upstream_key_file,
        max_loaded=max_loaded,
        cluster=ClusterOptions.from_flags(ray, replicas, allow_tokenless),
        host=host,
        port=port,
        tls_cert=tls_cert,
        tls_key=tls_key,
        allow_plain_http=allow_plain_http,
        db=db,
        config_file=config_file,
        state_dir=opt.resolve_state_dir(state_dir),
    )


@opt.with_options_of(_doctor_flags)
def doctor(build: Callable[..., _Flags], context: Context, json: opt.AsJson = False) -> None:
    """Check the GPU, models, upstreams, memory, port, TLS and config, and name each fix."""
    results = {}
    for name, check in _list_checks(build, context).items():
        result = _run_check(check)
        results[name] = result
        if json:
            continue
        if result.get("warning"):
            print_line(f"{'WARNING':<8}{name:<10}{result['text']}", "bold yellow")
        elif result["ok"]:
            print_line(f"{'ok':<8}{name:<10}{result['text']}")
        else:
            print_line(f"{'PROBLEM':<8}{name:<10}{result['text']}", "bold red")
        for line in result.get("details", ()):
            print_line(f"{'':<18}{line}")
    healthy = all(result["ok"] for result in results.values())
    if json:
        print_json({"ok": healthy, "checks": results})
    raise Exit(0 if healthy else 1)


def _list_checks(build: Callable[..., _Flags], context: Context) -> dict[str, Check]:
    """Returns every check that `doctor` runs, by name, in the order in which they are printed."""
    from iq_console.cli.server import doctor_checks as checks
    from iq_console.config.config_file import Config, load_config
    from iq_console.server.models_to_serve import build_model_specs
    from iq_console.server.options import ServerOptions
    from iq_console.server.upstreams_to_serve import Upstreams

    flags = build()
    config = Config()
    config_problem = ""
    upstreams = Upstreams()
    try:
        config = load_config(flags.config_file)
        flags = build(**flags_from_config(config, flags.config_file, context))
        options = ServerOptions(
            state_dir=flags.state_dir,
            engine=flags.engine,
            models=tuple(flags.models),
            ollama_store=flags.ollama_store,
            upstream_urls=tuple(flags.upstream_urls),
            upstream_key_file=flags.upstream_key_file,
            config=config,
            config_file=flags.config_file,
            command_line_flags=command_line_flags(context),
        )
        upstreams = options.upstreams
        upstreams.watcher.ask(upstreams.addresses)
        specs = options.model_specs
    except InferQueueError as error:
        # The config check reports this error, and the other checks go on with a local model.
        config_problem = str(error)
        specs = []
        urls = [config.server.get("upstream"), *(one.upstream for one in config.models.values())]
        has_upstream = flags.upstream_urls or any(urls)
        if not (has_upstream or deferred_install.is_deferred("llama.cpp")):
            first_model = flags.models[:1]
            specs = build_model_specs(first_model, flags.engine, Config(), flags.config_file, ())
    if upstreams.watcher.why_none_has_answered(upstreams.whole):
        specs = []  # A `--model` may name one of the upstream's, and must not be fetched.
    local_specs = [spec for spec in specs if not spec.upstreams]
    found = _local_checks(local_specs, flags) if local_specs else {}
    if upstreams.addresses:
        found["upstream"] = partial(checks.check_upstreams, upstreams, specs, config.share_cache)
    return found | {
        "predictor": checks.check_predictor,
        "port": partial(checks.check_port, flags.host, flags.port, flags.state_dir),
        "tls": partial(
            checks.check_tls,
            flags.tls_cert,
            flags.tls_key,
            flags.host,
            config,
            flags.allow_plain_http,
        ),
        "state": partial(checks.check_state_dir, flags.state_dir),
        "config": partial(checks.check_config, flags.config_file, config_problem),
        "database": partial(checks.check_database, flags.db),
        "terminal": checks.check_terminal,
    }


def _local_checks(specs: list["ModelSpec"], flags: _Flags) -> dict[str, Check]:
    """Returns the checks that matter only if this server runs some models itself."""
    from iq_console.cli.server import doctor_checks as checks
    from iq_console.cli.server.doctor_model_checks import ModelChecks
    from iq_console.cli.server.doctor_store_check import StoreCheck

    if flags.cluster:
        deferred_install.install_now("ray")
    if not specs[0].is_mock:
        deferred_install.install_now("llama.cpp")
    engine = specs[0].engine
    store = StoreCheck(specs, flags.max_loaded)
    model_checks: dict[str, Check] = {"store": store.check} if flags.ollama_store else {}
    if specs := store.specs_for_other_checks():
        models = ModelChecks(specs, flags.max_loaded, flags.cluster)
        model_checks |= {
            "model": models.check_model_file,
            "format": models.check_chat_format,
            "modelfile": models.check_modelfiles,
            "drafts": models.check_speculative_decoding,
            "memory": models.check_memory,
            "attention": models.check_attention,
        }
        if not all(spec.store_entry for spec in specs):
            model_checks["models"] = models.check_models_fit
    return {
        "gpu": partial(checks.check_gpu, engine),
        **model_checks,
        "replicas": partial(checks.check_replicas, flags.cluster, engine),
    }


def _run_check(check: Check) -> dict[str, Any]:
    try:
        found = check()
    except (InferQueueError, ImportError, OSError, RuntimeError) as error:
        return {"ok": False, "text": str(error)}
    if isinstance(found, str):
        return {"ok": True, "text": found}
    text, figures = found
    return {"ok": True, "text": text, **figures}
