"""The command that checks an installation."""

from typing import Annotated

from typer import Exit, Option

from iq_console.cli import options as opt
from iq_console.cli.output import print_json, show
from iq_console.cli.serving import DEFAULT_PORT
from scheduler.errors import InferQueueError


def doctor(
    model: opt.Model = None,
    kv_tokens: opt.KvTokens = None,
    host: Annotated[str, Option()] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = DEFAULT_PORT,
    db: opt.Db = None,
    config_file: opt.ConfigFile = None,
    state_dir: opt.StateDir = None,
    json: opt.Json = False,
) -> None:
    """Check the installation, and give the fix for each problem."""
    from iq_console.checks import NAMES, Checks

    checks = Checks(model, kv_tokens, host, port, db, opt.state_dir_of(state_dir), config_file)
    found = {}
    for name in NAMES:
        try:
            found[name] = {"ok": True, "text": getattr(checks, name)()}
        except (InferQueueError, ImportError, OSError, RuntimeError) as error:
            found[name] = {"ok": False, "text": str(error)}
        if not json:
            ok = found[name]["ok"]
            show(
                f"{'ok' if ok else 'PROBLEM':<8}{name:<10}{found[name]['text']}",
                "" if ok else "bold red",
            )
    healthy = all(check["ok"] for check in found.values())
    if json:
        print_json({"ok": healthy, "checks": found})
    raise Exit(0 if healthy else 1)
