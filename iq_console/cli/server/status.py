"""The command that says in one screenful how a running server is."""

import time
from contextlib import closing
from typing import TYPE_CHECKING, Any

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_json, print_line, print_table
from iq_console.reports import formatting
from iq_console.reports.log_lines import describe_event
from scheduler.core.events import OUTCOMES
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.screen.state.dashboard import DashboardState
    from iq_console.screen.state.tenant_usage import TenantUsage

_FIRST_WORD_S = 2.0
_CATCHING_UP_S = 0.4
_LISTED = 10
_WIDTH = 100


def status(state_dir: opt.StateDir = None, json: opt.AsJson = False) -> None:
    """Say how a running server is: who waits and why, who uses it, and anything that is wrong."""
    from iq_console.screen import header
    from iq_console.screen.panes import people
    from iq_console.screen.state.event_sources import LiveSource
    from iq_console.screen.state.ui_state import UiState
    from iq_console.screen.summary_line import summary_line
    from iq_console.server.control_socket import SocketLink, lock_holder

    state_dir = opt.resolve_state_dir(state_dir)
    with closing(SocketLink(state_dir)) as link:
        live = LiveSource(link, hides_text=True)
        until_s = time.monotonic() + _FIRST_WORD_S
        while time.monotonic() < until_s and not live.server_gone:
            time.sleep(0.05)
            live.advance()
            if live.dashboard.request_log.header is not None:
                until_s = min(until_s, time.monotonic() + _CATCHING_UP_S)
    ui = UiState("attached", live, read_only=True, view="people")
    dashboard = live.dashboard
    if (run := dashboard.request_log.header) is None:
        raise InferQueueError(f"The server ({lock_holder(state_dir)}) is still loading. Try again.")
    everyone = people.listed_tenants(ui)
    if json:
        print_json(_figures(dashboard, everyone))
        return
    model = run.model
    controls = dashboard.request_log.controls
    where = f"http://{run.address}/v1" if run.address else "no API"
    listed = [one.terms.name for one in dashboard.models()]
    name = model.name if model.name in listed else dashboard.main_model
    print_line(f"{dashboard.source_label} {name} on {model.device}, {where}", "bold")
    print_line(f"Up {formatting.seconds(dashboard.now)} as run {run.run}, policy {controls.policy}")
    print_line(summary_line(ui, _WIDTH) + ", and stopping" * controls.draining, "bold")
    print_line(
        "  ".join(
            filter(None, map(str.strip, header.gauges_line(dashboard, 200).plain.split("  ")))
        )
    )
    for one in dashboard.request_log.statuses.values():
        print_line(
            f"{'ok' if one.ok else 'PROBLEM'}: {one.part}: {one.text}", "bold red" * (not one.ok)
        )
    for terms, state, moved, _ in dashboard.models() if len(dashboard.models()) > 1 else ():
        why = f": {moved.why}" * (state == "failed")
        print_line(f"{terms.name} is {state}{why}", "bold red" * bool(why))
    for replica in dashboard.request_log.replicas.values():
        print_line(describe_event(replica)[1], "bold red" * (replica.state == "lost"))
    for line in filter(None, (model.warning, *model.notices)):
        print_line(line, "yellow")
    print_table(
        f"The last 5 minutes{f', {_LISTED} of {len(everyone)}' * (len(everyone) > _LISTED)}",
        ("", "running", "waiting", "share", "due", "wait", "asked", "refused"),
        (
            [
                one.name + " (HELD)" * one.held,
                *map(str, (one.running, one.waiting)),
                *map(formatting.percent, (one.share, one.fair_share)),
                formatting.seconds(one.recent.mean_wait_s),
                *map(str, (one.recent.requests, one.recent.rejected)),
            ]
            for one in everyone[:_LISTED]
        ),
    )


def _figures(board: "DashboardState", everyone: list["TenantUsage"]) -> dict[str, Any]:
    run = board.request_log.header
    request_log = board.request_log
    assert run is not None
    return {
        "source": run.source,
        "run": run.run,
        "model": run.model.name,
        "models": {one.terms.name: one.state for one in board.models()},
        "replicas": {name: one.state for name, one in request_log.replicas.items()},
        "address": run.address,
        "up_s": board.now,
        "policy": request_log.controls.policy,
        "dial": request_log.controls.dial,
        "slots": run.settings.slots,
        "batch_limit": board.batch_limit,
        "running": len(board.running()),
        "waiting": len(board.queue()),
        "totals": {name: request_log.totals[name] for name in ("offered", *OUTCOMES)},
        "problems": {one.part: one.text for one in request_log.statuses.values() if not one.ok},
        "tenants": {
            one.name: {
                "running": one.running,
                "waiting": one.waiting,
                "share": one.share,
                "due": one.fair_share,
                "held": one.held,
            }
            for one in everyone
        },
    }
