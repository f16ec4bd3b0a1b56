"""What the cache holds for whom, how often it is hit, and why it was last missed."""

from __future__ import annotations

from rich.text import Text

from iq_console.reports import reasons, words
from iq_console.screen.board import Board
from iq_console.screen.desk import Desk, Orders
from iq_console.screen.drawing import (
    Column,
    Picture,
    Table,
    gauge,
    paragraph,
    position_of,
    who,
    who_width,
    window_of,
)
from scheduler.core.cache.store import POOLS_OF_IDLE_PREFIXES
from scheduler.core.events import Holding, Record

_SPAN_S = 300.0
_HOLDINGS: Orders[Holding] = {
    "": lambda _: 0,
    "pool": lambda one: -one.pool,
    "host": lambda one: -one.host,
    "age": lambda one: one.conversation,
}
_MISSES: Orders[Record] = {
    "": lambda _: 0,
    "read": lambda r: r.cached_tokens - r.arrival.prompt_tokens,
    "tenant": lambda r: r.arrival.tenant,
    "reason": lambda r: r.miss,
}


def _started(board: Board) -> list[Record]:
    """Oldest first."""
    records = (*board.ledger.ended, *board.ledger.live.values())
    return sorted((r for r in records if r.started_s is not None), key=lambda r: r.started_s or 0)


def _bar(parts: list[tuple[float, str, str]], whole: float, width: int) -> Text:
    bar, so_far = Text(), 0.0
    for cells, char, style in parts:
        so_far += cells
        bar.append(char * (min(width, round(so_far / whole * width)) - len(bar)), style)
    return bar


def totals(desk: Desk, width: int, height: int) -> Picture:
    board = desk.board
    picture = Picture(title=f"Cache  {board.source}", note="█ running  ▓ idle  ▒ in host memory")
    picture.inks = {"█": "green", "▓": "cyan", "▒": "blue"}
    if (header := board.ledger.header) is None:
        return picture
    reuses = header.settings.cached_prefixes or len(board.models()) > 1
    if (use := board.cache) is None or not reuses:
        why = "Prefixes are not reused." if use else "This run says nothing of its cache."
        picture.lines = paragraph(why, width, "dim")
        return picture
    settings, sample, room = header.settings, board.sample, max(4, min(40, width - 52))

    def meter(label: str, parts: list[tuple[float, str, str]], whole: int, shared: int) -> Text:
        used = sum(part[0] for part in parts)
        bar = _bar([*parts, (whole, "░", "dim")], max(1, whole), room)
        counts = f" {words.count(used)} of {words.count(whole)} tokens"
        return Text.assemble(f"{label:<6}", bar, f"{counts}, {words.count(shared)} shared")

    lately = [r for r in _started(board) if (r.started_s or 0) >= board.now - _SPAN_S]
    sent = sum(record.arrival.prompt_tokens for record in lately)
    hit = sum(record.cached_tokens for record in lately) / (sent or 1)
    back = sum(record.restored_tokens for record in lately) / (sent or 1)
    rate = f" {hit:.0%} of {words.count(sent)} in 5 min, {back:.0%} from host"
    pooled = [(sample.kv_running * 1.0, "█", "green"), (sample.kv_idle, "▓", "cyan")]
    limit = settings.host_tokens and settings.host_tokens * board.ledger.serving
    limit = max(use.host, POOLS_OF_IDLE_PREFIXES * board.pool_tokens) if limit is None else limit
    host = meter("host", [(use.host, "▒", "blue")], limit, use.shared_host)
    if most := sample.host_limit_bytes:  # All the models share it, and their tokens differ in size.
        bar = _bar([(sample.host_bytes, "▒", "blue"), (most, "░", "dim")], most, room)
        sizes = f" {words.size(sample.host_bytes)} of {words.size(most)}"
        host = Text.assemble("host  ", bar, f"{sizes}, {words.count(use.host)} tokens")
    picture.lines = [
        meter("pool", pooled, board.pool_tokens, use.shared_pool),
        host,
        Text.assemble("hits  ", gauge(hit, room), rate if sent else " no prompts lately"),
    ]
    return picture


def conversations(desk: Desk, width: int, height: int) -> Picture:
    board = desk.board
    table = Table(
        (
            Column("began", 6, 1),
            Column("who", 9),
            Column("pool", 5, 0, True),
            Column("host", 5, 0, True),
            Column("now", 11, 2),
            Column("", 0, 3),
        ),
        width,
    )
    picture = Picture([table.heading], f"By conversation{desk.sorted_by(_HOLDINGS)}")
    if (use := board.cache) is None:
        return picture
    records = sorted((*board.ledger.ended, *board.ledger.live.values()), key=lambda r: r.arrival.id)
    latest = {r.arrival.conversation or r.arrival.id: r for r in records}
    most = max((one.pool + one.host for one in use.largest), default=0)
    most = max(1, most, use.shared_pool + use.shared_host)

    def add(name: str, tenant: Text, pool: int, host: int, now: str, running: bool) -> None:
        parts = [(pool * 1.0, *(("█", "green") if running else ("▓", "cyan"))), (host, "▒", "blue")]
        bar = _bar(parts, most, max(0, table.spare))
        picture.lines.append(
            table.row(name, tenant, words.count(pool), words.count(host), now, bar)
        )

    if use.shared_pool or use.shared_host:
        add("shared", Text("several", "italic"), use.shared_pool, use.shared_host, "", False)
    shown = 0
    for one in desk.sorted(use.largest, _HOLDINGS):
        record = latest.get(one.conversation)
        if len(picture.lines) >= height or (
            desk.filter and not (record and desk.matching([record]))
        ):
            continue
        now = "idle"
        if record is not None and record.end is None:
            now = record.phases[-1][1]
        elif record is not None and record.end is not None:
            now = f"{'tool' if record.end.called else now} "
            now += words.seconds(board.now - record.end.t)
        tenant = who(record, 9) if record else Text("-")
        add(f"#{one.conversation}", tenant, one.pool, one.host, now, one.running)
        shown += 1
    picture.note = f"{shown} of {use.conversations}; tokens that are its alone"
    return picture


def missed(desk: Desk) -> list[Record]:
    newest_first = [record for record in reversed(_started(desk.board)) if record.miss]
    return desk.sorted(desk.matching(newest_first), _MISSES)


def misses(desk: Desk, width: int, height: int) -> Picture:
    records = missed(desk)
    names = who_width(records[:200], max(8, width // 5))
    table = Table(
        (
            Column("#", 5, 2),
            Column("ago", 5, 3, True),
            Column("who", names),
            Column("read", 5, 1, True),
            Column("why", 0, least=min(22, width - 10)),
        ),
        width,
    )
    picture = Picture([table.heading], f"Last misses{desk.sorted_by(_MISSES)}")
    picture.note = "read: tokens not cached" * table.has("read")
    for position in window_of(len(records), position_of(desk.selected, records), height - 1):
        record = records[position]
        line = table.row(
            str(record.arrival.id),
            words.seconds(desk.board.now - (record.started_s or 0)),
            who(record, names),
            words.count(record.arrival.prompt_tokens - record.cached_tokens),
            Text(
                reasons.why_missed(record.miss, record.changed_at),
                "" if record.miss == "new" else "yellow",
            ),
        )
        picture.add_request(line, record, desk, width)
    return picture
