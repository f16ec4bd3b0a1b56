"""The command that checks an installation."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.config_flags import command_line_flags, flags_from_config
from iq_console.cli.output import print_json, print_line
from iq_console.cli.server.serve import DEFAULT_PORT
from scheduler.cluster.options import ClusterOptions
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.cli.server.doctor_checks import DoctorChecks


def _checks(
    model: opt.Models = None,
    max_loaded: opt.MaxLoaded = None,
    mmproj: opt.Mmproj = None,
    draft: opt.DraftModel = None,
    speculation: opt.Speculation = "auto",
    slots: opt.Slots = "auto",
    kv_tokens: opt.KvTokens = None,
    kv_type: opt.KvType = "f16",
    gpu_layers: opt.GpuLayers = None,
    threads: opt.Threads = None,
    no_prefix_reuse: opt.NoPrefixReuse = False,
    chat_template: opt.ChatTemplate = None,
    replicas: opt.Replicas = None,
    ray: opt.Ray = None,
    allow_tokenless: opt.AllowTokenless = False,
    host: Annotated[str, Option()] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = DEFAULT_PORT,
    db: opt.Db = None,
    config_file: opt.ConfigFile = None,
    state_dir: opt.StateDir = None,
) -> "DoctorChecks":
    from iq_console.cli.server.doctor_checks import DoctorChecks
    from scheduler.backends.engine_factory import EngineOptions

    cap, auto_slots = opt.parse_slots(slots)
    engine = EngineOptions(
        mmproj=mmproj,
        draft=draft,
        speculates=speculation == "auto",
        slots=cap,
        auto_slots=auto_slots,
        kv_tokens=kv_tokens,
        kv_type=kv_type,
        gpu_layers=gpu_layers,
        threads=threads,
        reuse_prefixes=not no_prefix_reuse,
        chat_template=chat_template,
    )
    folder = opt.resolve_state_dir(state_dir)
    cluster = ClusterOptions.from_flags(ray, replicas, allow_tokenless)
    return DoctorChecks(
        engine, model or (), max_loaded, host, port, db, folder, config_file, cluster
    )


@opt.with_options_of(_checks)
def doctor(
    build: Callable[..., "DoctorChecks"], context: Context, json: opt.AsJson = False
) -> None:
    """Check the installation, and give the fix for each problem."""
    from iq_console.cli.server.doctor_checks import CHECK_NAMES
    from iq_console.config.config_file import Config, load_config

    checks = build()
    try:
        config = load_config(checks.config_file)
        checks = build(**flags_from_config(config, checks.config_file, context))
        checks = checks.of(config, command_line_flags(context))
    except InferQueueError as error:
        checks = replace(checks, config_problem=str(error), given=checks.given[:1]).of(Config(), ())
    found = {}
    for name in CHECK_NAMES:
        try:
            said = getattr(checks, name)()
            text, figures = (said, {}) if isinstance(said, str) else said
            found[name] = {"ok": True, "text": text, **figures}
        except (InferQueueError, ImportError, OSError, RuntimeError) as error:
            found[name] = {"ok": False, "text": str(error)}
        if not json:
            ok = found[name]["ok"]
            print_line(
                f"{'ok' if ok else 'PROBLEM':<8}{name:<10}{found[name]['text']}",
                "" if ok else "bold red",
            )
    healthy = all(check["ok"] for check in found.values())
    if json:
        print_json({"ok": healthy, "checks": found})
    raise Exit(0 if healthy else 1)
