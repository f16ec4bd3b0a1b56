"""One line of plain words: who waits, why, and whether the policy helps."""

from __future__ import annotations

from collections import Counter

from iq_console.reports import reasons
from iq_console.reports.words import harmless
from iq_console.screen.board import Board
from iq_console.screen.desk import Desk
from iq_console.screen.drawing import fitting, key_of, name_of

_TOLD_REASONS = ("share", "held", "memory", "model")
_LEAST_GAIN = 0.05


def _standing(board: Board) -> list[str]:
    """From the fullest wording to the briefest."""
    assert board.ledger.header is not None
    queue, busy = board.queue(), len(board.running())
    slots = f"{busy} of {max(busy, board.slots)} slots busy"
    if limit := board.batch_limit:
        limited = queue and (limit != "cap" or busy >= board.slots)
        slots = f"{busy} running" + (
            f", batch limited by {reasons.BATCH_LIMITS[limit]}" if limited else ""
        )
    if loading := next((one.terms.name for one in board.models() if one.state == "loading"), ""):
        slots = f"{slots}, " * bool(busy) + f"loading {harmless(loading[:24])}"
    if board.ledger.is_down:
        return [f"{len(queue)} waiting, and no replica works", "No replica works"][not queue :]
    if not queue:
        return [f"Nobody waits, {slots}", "Nobody waits"] if busy else ["Idle"]
    waiting = f"{len(queue)} waiting"
    if board.ledger.controls.held:
        return [f"{waiting}: admission is held, and nothing starts", f"{waiting}, held"]
    names = Counter(map(name_of, queue))
    name, count = names.most_common(1)[0]
    places = (board.places.get(r.arrival.id) for r in queue if name_of(r) == name)
    own = Counter(place.reason for place in places if place)
    why = next((r for r in _TOLD_REASONS if own[r] > (r == "share") * (count - 1) / 2), None)
    whose = harmless(name[:24]) + f" {count}" * (len(names) > 1)
    whose += f", {reasons.brief(why)}" if why else ""
    return [f"{waiting} ({whose}), {slots}", f"{waiting} ({whose})", waiting]


def _policy(desk: Desk) -> list[str]:
    result, policy = desk.what_if, desk.board.ledger.controls.policy
    if result is None or policy not in result.policies or not result.telling:
        return []
    if suggestion := result.suggestion():
        name, gain = suggestion
        press = f"press {key_of(name)}: " * desk.steers
        return [f"{lead}{name} would be {gain:.0%} quicker (SIMULATED)" for lead in (press, "")]
    if policy == "fifo":
        return []
    # After a switch the simulation is of what it would have done, given all this traffic.
    saved = -result.wait_change(policy)
    if abs(saved) < _LEAST_GAIN:
        return [f"{policy} and FIFO {same} (SIMULATED)" for same in ("wait alike here", "tie")]
    verb = "save" if saved > 0 else "add"
    verb = f"{verb}s" if result.steady and result.in_force == policy else f"would {verb}"
    whose = f"{'of' if saved > 0 else 'to'} FIFO's wait"
    return [f"{policy} {verb} {abs(saved):.0%} {words} (SIMULATED)" for words in (whose, "vs FIFO")]


def verdict(desk: Desk, width: int) -> str:
    standing, found = _standing(desk.board), desk.diagnosis()
    clauses = _policy(desk)
    if found.name not in ("idle", "healthy", "queue-bound") and desk.board.ledger.live:
        told = f"{found.name}: {found.evidence}"
        clauses = [*(f"{told}; {clause}" for clause in clauses), told, found.name]
    lines = [f"{one}; {clause}" for one in standing[:2] for clause in clauses]
    return fitting(width, *lines, *standing)
