"""`iq-console status` prints a one-screen summary of a running server's queue and health."""

import shlex
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_json, print_line, print_table
from iq_console.reports import formatting
from iq_console.reports.log_lines import describe_event
from iq_console.reports.reason_code_text import wait_label
from scheduler.core.events import OUTCOMES, RunStarted
from scheduler.errors import InferQueueError
from scheduler.telemetry.request_log import is_waiting, waited_s

if TYPE_CHECKING:
    from iq_console.screen.state.dashboard import DashboardState
    from iq_console.screen.state.event_sources import LiveSource
    from iq_console.screen.state.tenant_usage import TenantUsage
    from iq_console.screen.state.ui_state import UiState

# Wait this long for the server's first event.
_FIRST_EVENT_S = 2.0
# After the first event, read for this long to catch up with the present.
_CATCH_UP_S = 0.4
_MAX_ROWS = 10
_SUMMARY_WIDTH = 100
# The console's line of gauges is laid out this wide, so that it leaves none out.
_GAUGES_WIDTH = 200


def status(
    state_dir: opt.StateDir = None,
    everything: Annotated[
        bool, Option("--all", help=f"List every tenant and request, and not only {_MAX_ROWS}.")
    ] = False,
    json: opt.AsJson = False,
) -> None:
    """Show a running server's requests, tenants, holds and problems."""
    from iq_console.screen.panes import tenant_shares
    from iq_console.screen.state.ui_state import UiState
    from iq_console.server.state_dir_lock import lock_holder

    locator = ["--state-dir", str(state_dir)] if state_dir else []
    state_dir = opt.resolve_state_dir(state_dir)
    live = _read_server(state_dir)
    ui = UiState("attached", live, read_only=True, view="people")
    dashboard = live.dashboard
    header = dashboard.request_log.header
    if header is None:
        raise InferQueueError(f"The server ({lock_holder(state_dir)}) is still loading. Try again.")
    tenants = tenant_shares.listed_tenants(ui)
    if json:
        print_json(_figures(header, dashboard, tenants))
        return
    _print_overview(header, dashboard, ui)
    _print_holds(dashboard, locator)
    _print_health(header, dashboard)
    max_rows = None if everything else _MAX_ROWS
    _print_tenants(tenants, max_rows)
    _print_requests(_requests_in_flight(dashboard), max_rows)


def _read_server(state_dir: Path) -> "LiveSource":
    """Attaches to the server for just long enough to learn its present state."""
    from iq_console.screen.state.event_sources import LiveSource
    from iq_console.server.control_socket import SocketLink

    with closing(SocketLink(state_dir)) as link:
        live = LiveSource(link, hides_text=True)
        deadline_s = time.monotonic() + _FIRST_EVENT_S
        while time.monotonic() < deadline_s and not live.server_gone:
            time.sleep(0.05)
            live.advance()
            if live.dashboard.request_log.header is not None:
                deadline_s = min(deadline_s, time.monotonic() + _CATCH_UP_S)
    link.check_compatible()
    return live


def _print_overview(header: RunStarted, dashboard: "DashboardState", ui: "UiState") -> None:
    from iq_console.screen.header import device_label, gauges_line
    from iq_console.screen.queue_summary_line import summary_line

    controls = dashboard.request_log.controls
    address = f"{header.url}/v1" if header.url else "no API"
    # The model that the run began with may since have been removed from the config.
    is_listed = any(model.name == header.model.name for model in dashboard.models())
    name = header.model.name if is_listed else dashboard.main_model
    has_upstreams = bool(dashboard.request_log.upstreams)
    device = device_label(dashboard, header) if has_upstreams else header.model.device
    print_line(f"{dashboard.source_label} {name} on {device}, {address}", "bold")
    uptime = formatting.seconds(dashboard.now)
    print_line(f"Up {uptime} as run {header.run}, policy {controls.policy}")
    summary = summary_line(ui, _SUMMARY_WIDTH)
    print_line(f"{summary}, and stopping" if controls.draining else summary, "bold")
    gauges = [gauge.strip() for gauge in gauges_line(dashboard, _GAUGES_WIDTH).plain.split("  ")]
    print_line("  ".join(filter(None, gauges)))


def _print_holds(dashboard: "DashboardState", locator: list[str]) -> None:
    """Prints each hold with the command that lifts it. `locator` has the flags for this server."""
    controls = dashboard.request_log.controls
    holds: list[tuple[str, list[str]]] = [("everyone", [])] if controls.held else []
    holds += [(tenant, [tenant]) for tenant in controls.held_tenants]
    for who, arguments in holds:
        command = shlex.join(["iq-console", "release", *arguments, *locator])
        print_line(f"HELD: {who}. `{command}` lifts the hold.", "bold yellow")


def _print_health(header: RunStarted, dashboard: "DashboardState") -> None:
    """Prints the health of the recorder, database, models, replicas and so on, problems in red."""
    from iq_console.screen.panes.replicas import limit_label

    for part in dashboard.request_log.statuses.values():
        if part.ok:
            print_line(f"ok: {part.part}: {part.text}")
        else:
            print_line(f"PROBLEM: {part.part}: {part.text}", "bold red")
    if len(dashboard.models()) > 1:
        for model in dashboard.models():
            if model.state == "failed":
                print_line(f"{model.name} failed to load: {model.last_event.why}", "bold red")
            elif upstreams := ", ".join(model.settings.upstreams):
                print_line(f"{model.name} is {'down ' if model.is_down else ''}on {upstreams}")
            else:
                print_line(f"{model.name} is {model.state}")
    for replica in dashboard.request_log.replicas.values():
        _, text = describe_event(replica)
        if limit := limit_label(dashboard.upstream_readings.latest(replica.replica)):
            text += f", {limit}"
        print_line(text, "bold red" if replica.state == "lost" else "")
    for line in filter(None, (header.model.warning, *header.model.notices)):
        print_line(line, "yellow")


def _print_tenants(tenants: list["TenantUsage"], max_rows: int | None) -> None:
    rows = [
        [
            f"{tenant.name} (HELD)" if tenant.held else tenant.name,
            str(tenant.running),
            str(tenant.waiting),
            formatting.percent(tenant.share),
            formatting.percent(tenant.fair_share),
            formatting.seconds(tenant.recent.mean_wait_s),
            str(tenant.recent.requests),
            str(tenant.recent.rejected),
        ]
        for tenant in tenants
    ]
    heading = ("", "running", "waiting", "share", "fair share", "wait", "requests", "rejected")
    _print_first_rows("The last 5 minutes", heading, rows, max_rows)
    if any(tenant.recent.rejected for tenant in tenants):
        print_line(
            "This table's rejected include those declined for an expired key, an unknown model or "
            "a bad request. The run's totals above and `usage` leave those out."
        )


def _print_requests(requests: list[dict[str, Any]], max_rows: int | None) -> None:
    rows = [
        [
            str(request["number"]),
            request["id"] or "-",
            request["tenant"],
            request["model"],
            wait_label(request["wait_reason"] or request["state"]),
            formatting.seconds(request["wait_s"]),
            str(request["output_tokens"]),
        ]
        for request in requests
    ]
    if rows:
        heading = ("#", "id", "tenant", "model", "state", "waited", "tokens")
        _print_first_rows("Running, and then waiting in order", heading, rows, max_rows)


def _print_first_rows(
    title: str, heading: Sequence[str], rows: list[list[str]], max_rows: int | None
) -> None:
    if max_rows is not None and len(rows) > max_rows:
        title += f", {max_rows} of {len(rows)} (--all lists the rest)"
    print_table(title, heading, rows[:max_rows])


def _requests_in_flight(dashboard: "DashboardState") -> list[dict[str, Any]]:
    """Returns the running requests and then the queue, as `status --json` lists them."""
    wait_reasons = dashboard.wait_reasons()
    return [
        {
            "number": record.arrival.id,
            "id": record.arrival.request_id,
            "tenant": record.arrival.tenant,
            "model": record.arrival.model,
            "state": record.phases[-1][1] if is_waiting(record) else "running",
            "wait_reason": wait_reasons.get(record.arrival.id) or None,
            "wait_s": waited_s(record, dashboard.now),
            "output_tokens": record.generated,
        }
        for record in (*dashboard.running(), *dashboard.queue())
    ]


def _figures(
    header: RunStarted, dashboard: "DashboardState", tenants: list["TenantUsage"]
) -> dict[str, Any]:
    """Returns what `status --json` prints."""
    from iq_console.screen.state import server_limits

    request_log = dashboard.request_log
    slots = server_limits.total_slots(dashboard) if request_log.upstreams else header.settings.slots
    return {
        "source": header.source,
        "run": header.run,
        "model": header.model.name,
        "models": {model.name: model.state for model in dashboard.models()},
        "replicas": {name: replica.state for name, replica in request_log.replicas.items()},
        "address": header.address,
        "url": header.url,
        "up_s": dashboard.now,
        "policy": request_log.controls.policy,
        "dial": request_log.controls.dial,
        "slots": slots,
        "batch_limit": server_limits.batch_limit(dashboard),
        "running": len(dashboard.running()),
        "waiting": len(dashboard.queue()),
        "requests": _requests_in_flight(dashboard),
        "held": request_log.controls.held,
        "held_tenants": request_log.controls.held_tenants,
        "totals": {name: request_log.totals[name] for name in ("offered", *OUTCOMES)},
        "problems": {part.part: part.text for part in request_log.statuses.values() if not part.ok},
        "tenants": {
            tenant.name: {
                "running": tenant.running,
                "waiting": tenant.waiting,
                "share": tenant.share,
                "due": tenant.fair_share,
                "held": tenant.held,
            }
            for tenant in tenants
        },
    }
