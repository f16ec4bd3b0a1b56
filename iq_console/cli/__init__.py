"""The command line. Each command imports what it needs only when it runs."""

import typer

from iq_console.cli import (
    asking,
    benching,
    checking,
    keys,
    learning,
    planning,
    preparing,
    reporting,
    serving,
    simulating,
    status,
    watching,
)
from scheduler.policies import BASELINES, LIVE

_POLICIES = "\n\n".join(f"{name}: {policy.promise}" for name, policy in (LIVE | BASELINES).items())

cli = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
cli.callback(invoke_without_command=True)(serving.console)
for _command in (
    serving.serve,
    watching.attach,
    status.status,
    watching.stop,
    watching.replay,
    asking.explain,
    asking.usage,
    reporting.report,
    simulating.sweep,
    planning.plan,
    learning.label,
    learning.train,
    learning.evaluate,
    learning.forget,
    preparing.pull,
    keys.key,
    keys.keys,
    benching.bench,
    checking.doctor,
):
    cli.command()(_command)
cli.command(epilog=_POLICIES)(simulating.simulate_policies)
cli.command("import")(reporting.import_recordings)
