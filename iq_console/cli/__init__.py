"""The command line. Each command imports what it needs only when it runs."""

import typer

from iq_console.cli import bench, keys, pull
from iq_console.cli.history import report_import, usage
from iq_console.cli.predictor import train_evaluate_forget
from iq_console.cli.server import attach_stop_replay, doctor, serve, status
from iq_console.cli.simulate import compare, plan
from scheduler.policies import BASELINES, LIVE

_POLICIES = "\n\n".join(f"{name}: {policy.promise}" for name, policy in (LIVE | BASELINES).items())

cli = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
cli.callback(invoke_without_command=True)(serve.console)
for _command in (
    serve.serve,
    attach_stop_replay.attach,
    status.status,
    attach_stop_replay.stop,
    attach_stop_replay.replay,
    usage.explain,
    usage.usage,
    report_import.report,
    compare.sweep,
    plan.plan,
    train_evaluate_forget.label,
    train_evaluate_forget.train,
    train_evaluate_forget.evaluate,
    train_evaluate_forget.forget,
    pull.pull,
    keys.key,
    keys.keys,
    bench.bench,
    doctor.doctor,
):
    cli.command()(_command)
cli.command("compare", epilog=_POLICIES)(compare.simulate_policies)
cli.command("import")(report_import.import_recordings)
