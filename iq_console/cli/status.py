"""The command that says in one screenful how a running server is."""

import time
from contextlib import closing
from typing import TYPE_CHECKING, Any

from iq_console.cli import options as opt
from iq_console.cli.output import print_json, show, table
from iq_console.reports import words
from iq_console.reports.journal import describe
from scheduler.core.events import OUTCOMES
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.screen.board import Board
    from iq_console.screen.people import Person

_FIRST_WORD_S, _CATCHING_UP_S = 2.0, 0.4
_LISTED = 10
_WIDTH = 100


def status(state_dir: opt.StateDir = None, json: opt.AsJson = False) -> None:
    """Say how a running server is: who waits and why, who uses it, and anything that is wrong."""
    from iq_console.screen.desk import Desk
    from iq_console.screen.panes import header, people
    from iq_console.screen.sources import Live
    from iq_console.screen.verdict import verdict
    from iq_console.server.control import SocketLink, occupant

    state_dir = opt.state_dir_of(state_dir)
    with closing(SocketLink(state_dir)) as link:
        live, until_s = Live(link, hides_text=True), time.monotonic() + _FIRST_WORD_S
        while time.monotonic() < until_s and not live.gone:
            time.sleep(0.05)
            live.advance()
            if live.board.ledger.header is not None:
                until_s = min(until_s, time.monotonic() + _CATCHING_UP_S)
    desk, board = Desk("attached", live, read_only=True, view="people"), live.board
    if (run := board.ledger.header) is None:
        raise InferQueueError(f"The server ({occupant(state_dir)}) is still loading. Try again.")
    everyone = people.rows(desk)
    if json:
        print_json(_figures(board, everyone))
        return
    model, controls = run.model, board.ledger.controls
    where = f"http://{run.address}/v1" if run.address else "no API"
    listed = [one.terms.name for one in board.models()]
    name = model.name if model.name in listed else board.first_model
    show(f"{board.source} {name} on {model.device}, {where}", "bold")
    show(f"Up {words.seconds(board.now)} as run {run.run}, policy {controls.policy}")
    show(verdict(desk, _WIDTH) + ", and stopping" * controls.draining, "bold")
    show("  ".join(filter(None, map(str.strip, header.gauges(board, 200).plain.split("  ")))))
    for one in board.ledger.statuses.values():
        show(f"{'ok' if one.ok else 'PROBLEM'}: {one.part}: {one.text}", "bold red" * (not one.ok))
    for terms, state, moved, _ in board.models() if len(board.models()) > 1 else ():
        why = f": {moved.why}" * (state == "failed")
        show(f"{terms.name} is {state}{why}", "bold red" * bool(why))
    for replica in board.ledger.replicas.values():
        show(describe(replica)[1], "bold red" * (replica.state == "lost"))
    for line in filter(None, (model.warning, *model.notices)):
        show(line, "yellow")
    table(
        f"The last 5 minutes{f', {_LISTED} of {len(everyone)}' * (len(everyone) > _LISTED)}",
        ("", "running", "waiting", "share", "due", "wait", "asked", "refused"),
        (
            [
                one.name + " (HELD)" * one.held,
                *map(str, (one.running, one.waiting)),
                *map(words.share, (one.share, one.due)),
                words.seconds(one.lately.mean_wait_s),
                *map(str, (one.lately.asked, one.lately.refused)),
            ]
            for one in everyone[:_LISTED]
        ),
    )


def _figures(board: "Board", everyone: list["Person"]) -> dict[str, Any]:
    run, ledger = board.ledger.header, board.ledger
    assert run is not None
    return {
        "source": run.source,
        "run": run.run,
        "model": run.model.name,
        "models": {one.terms.name: one.state for one in board.models()},
        "replicas": {name: one.state for name, one in ledger.replicas.items()},
        "address": run.address,
        "up_s": board.now,
        "policy": ledger.controls.policy,
        "dial": ledger.controls.dial,
        "slots": run.settings.slots,
        "batch_limit": board.batch_limit,
        "running": len(board.running()),
        "waiting": len(board.queue()),
        "totals": {name: ledger.totals[name] for name in ("offered", *OUTCOMES)},
        "problems": {one.part: one.text for one in ledger.statuses.values() if not one.ok},
        "tenants": {
            one.name: {
                name: getattr(one, name) for name in ("running", "waiting", "share", "due", "held")
            }
            for one in everyone
        },
    }
