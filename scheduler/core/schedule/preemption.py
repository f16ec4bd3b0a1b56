"""Decides whether a request fits, and who is paused so that it does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Literal

from scheduler.core.kvcache.tenant_quotas import key_of
from scheduler.core.queueing.fair_shares import FairShares
from scheduler.core.queueing.policy import ReplicaView
from scheduler.core.request import Account, Rank, ReplicaRequest, Request, Tier

Grounds = Literal["operator", "fair_share", "rank"]

PAYBACK = 2.0
_READER_TOKENS_PER_S = 10.0
_WIDTH_SLACK = 1.1  # A batch that is up to this much too wide is left to narrow as answers end.


def pause_cost_s(request: ReplicaRequest, floor: ReplicaView) -> float:
    cost = floor.estimates.cost
    if floor.kv_cache.can_offload(request):
        return 2 * cost.copy_s * floor.kv_cache.offload_size(request)
    return cost.prompt_s(request.computed)


def headroom(running: int, kv_tokens: int) -> int:
    """Cells for everyone to grow a little, or a start would be undone a step later."""
    return (running + 1) * min(16, kv_tokens // 128) if running else 0


def fits(request: ReplicaRequest, floor: ReplicaView) -> bool:
    """Whether it can start beside all that run."""
    if len(floor.running) >= floor.slots or not has_cells(request, floor):
        return False
    return not floor.settings.auto_slots or _lasts(request, floor)


def has_cells(
    request: ReplicaRequest, floor: ReplicaView, without: Sequence[ReplicaRequest] = ()
) -> bool:
    """This is all that one needs to take others' place, since that makes the batch no wider."""
    pool = floor.kv_cache
    staying = len(floor.running) - len(without)
    left = pool.cells_left_after(request, without) - headroom(staying, pool.capacity)
    if not 0 <= left < pool.idle_cells:
        return left >= 0
    beside = [running for running in floor.running.values() if running not in without]
    return left >= _reserved_from(request, beside, pool.protected_cells([request]))


def _reserved_from(
    request: ReplicaRequest, beside: Iterable[ReplicaRequest], reserved: Mapping[str, int]
) -> int:
    """Returns the cells of others' cache that it may not take.

    Its key's only running request may take other keys', and its tenant's only one its fellows'.
    """
    own = request.account.tenant
    others = {running.account.tenant for running in beside if running is not request}
    key_runs = key_of(own) in map(key_of, others)
    return sum(
        cells
        for tenant, cells in reserved.items()
        if (own in others if key_of(tenant) == key_of(own) else key_runs)
    )


def short_of_cells(floor: ReplicaView) -> ReplicaRequest | None:
    """Whom to pause so that each running answer has the cell for its next token, if anyone."""
    pool = floor.kv_cache
    running = floor.running.values()
    left = pool.available - sum(not request.prefilling for request in running)
    reserved = pool.protected_cells(running) if 0 <= left < pool.idle_cells else {}
    if left >= sum(reserved.values()):
        return None
    for request in running:
        floor.update_rank(request)
    return next(
        (r for r in worst_first(floor) if left < _reserved_from(r, running, reserved)), None
    )


def _lasts(request: ReplicaRequest, floor: ReplicaView) -> bool:
    """Whether the free cells last until its start has gained more than a pause for memory costs."""
    if not floor.running:
        return True
    cost = floor.estimates.cost
    batch = (request, *floor.running.values())
    if floor.kv_cache.has_host_room(request, request.tokens):
        pause_s = 2 * cost.copy_s * request.tokens
    else:
        pause_s = cost.prompt_s(request.tokens)
    # At each step, its row saves about its share of a step's fixed cost.
    steps = pause_s * len(batch) / max(cost.batch_s(1), 1e-9)
    if steps * len(batch) <= (left := floor.kv_cache.cells_left_after(request)):
        return True
    growth = sum(
        steps if r.predicted_length.expected_remaining(r.generated) > steps else -r.tokens
        for r in batch
    )
    return growth <= left


def should_offload_idle(request: ReplicaRequest, floor: ReplicaView) -> bool:
    """Whether idle prefixes would slow its steps by more than copying them out and back takes."""
    cost = floor.estimates.cost
    if not (cell_s := cost.idle_cell_s(len(floor.running) + 1)):
        return False
    reading_s = cost.dense * cost.masked_s * max(0, request.tokens - request.cached_tokens)
    return (
        cell_s * request.predicted_length.expected_remaining(request.generated) + reading_s
        > 2 * cost.copy_s
    )


def surplus(floor: ReplicaView) -> list[ReplicaRequest]:
    """Whom to pause, where the batch has become much wider than it should be."""
    if not floor.policy.pauses or len(floor.running) <= _WIDTH_SLACK * floor.slots + 1:
        return []
    for request in floor.running.values():
        floor.update_rank(request)
    worst = worst_first(floor)[: len(floor.running) - floor.slots]
    return [
        request
        for request in worst
        if not (request.at_front or request.in_time_slice(floor.now))
        and floor.estimates.gittins_index_s(request) > PAYBACK * pause_cost_s(request, floor)
    ]


def behind_followers(floor: ReplicaView) -> ReplicaRequest | None:
    """The next that can start, while each ahead of it waits for a prefix and has a slot kept."""
    nearest = islice(floor.queue.in_order(), max(0, floor.slots - len(floor.running)))
    other = next(
        (request for request in nearest if not floor.kv_cache.awaits_prefix(request)), None
    )
    return other if other and floor.policy.admits(other, floor) and fits(other, floor) else None


def _comfort(request: ReplicaRequest, floor: ReplicaView) -> tuple[bool, float]:
    """How little a pause would be felt (after Andes): not streamed, or far ahead of its reader."""
    if floor.settings.max_stall_s is None:
        return False, 0.0
    if not request.spec.streams:
        return True, 0.0
    read = (floor.now - request.first_token_s) * _READER_TOKENS_PER_S if request.generated else 0
    return False, max(0.0, request.generated - read)


def worst_first(floor: ReplicaView) -> list[ReplicaRequest]:
    """The running requests, from the first to give way. Their ranks must be fresh."""
    shares = floor.queue.shares
    ahead = {
        account
        for account in {request.account for request in floor.running.values()}
        if any(
            shares.lead_s(account, waiting) > shares.slack_s for waiting in floor.queue.by_account
        )
    }
    return sorted(
        floor.running.values(),
        key=lambda r: (not r.in_time_slice(floor.now), not r.at_front, r.account in ahead, r.rank),
        reverse=True,
    )


def grounds_for_preemption(
    waiting: Request, running_account: Account, running_rank: Rank, shares: FairShares
) -> Grounds | None:
    """Returns why a waiting request may preempt a running one, or None if it may not.

    This is the one rule of who may preempt whom. A replica's scheduler goes on to weigh the cost of
    the pause, and the router uses the rule to predict what a scheduler will do.
    """
    if running_rank[0] is Tier.FRONT:
        return None
    if waiting.at_front:
        return "operator"
    lead_s = shares.lead_s(running_account, waiting.account)
    if lead_s > shares.slack_s:
        return "fair_share"
    # With a lead between half the slack and the whole, neither tenant may preempt the other, so
    # that two tenants cannot keep preempting each other in turn.
    if waiting.rank < running_rank and lead_s >= -shares.slack_s / 2:
        return "rank"
    return None


def _gives_way(running: ReplicaRequest, waiting: ReplicaRequest, floor: ReplicaView) -> bool:
    grounds = grounds_for_preemption(waiting, running.account, running.rank, floor.queue.shares)
    if grounds is None:
        return False
    if grounds == "operator":
        return True
    gain_s = floor.estimates.gittins_index_s(running) * floor.batch_rows
    if grounds == "rank" and waiting.rank[0] is running.rank[0] and running.slice_ends_s is None:
        gain_s = min(gain_s, running.rank[1] - waiting.rank[1])
        if waiting.rank[0] is Tier.PROMOTED:
            return False
        # It was paused as the one who would feel it least, and that still holds.
        if waiting.preempted_out_of_order and _comfort(waiting, floor) > _comfort(running, floor):
            return False
    # A copy stalls every running request.
    return gain_s > PAYBACK * pause_cost_s(running, floor) * len(floor.running)


def _keeps_its_turn(running: ReplicaRequest, waiting: ReplicaRequest, floor: ReplicaView) -> bool:
    """Another key waits only until the turn has given a token, and been worth its copy."""
    if not running.in_time_slice(floor.now):
        return False
    if running.account.key_account == waiting.account.key_account:
        return True
    return running.last_token_s - running.state_since_s <= PAYBACK * pause_cost_s(running, floor)


def _enough(
    waiting: ReplicaRequest, floor: ReplicaView, choices: Iterable[ReplicaRequest]
) -> list[ReplicaRequest] | None:
    victims: list[ReplicaRequest] = []
    for running in choices:
        victims.append(running)
        if has_cells(waiting, floor, victims):
            return victims
    return None


def displaced_by(
    waiting: ReplicaRequest, floor: ReplicaView, spared: set[int], pauses: bool
) -> list[ReplicaRequest] | None:
    """Whom to pause for this request, or None if no swap is both enough and worth its cost.

    Under a policy that `pauses` nobody, only a slot that was lent for a turn is taken back.
    """
    choices = [
        running
        for running in worst_first(floor)
        if running.id not in spared
        and not _keeps_its_turn(running, waiting, floor)
        and (pauses or running.slice_ends_s is not None)
        and _gives_way(running, waiting, floor)
    ]
    # Shares come before comfort, so it decides only within the account that is first to give way.
    own = [running for running in choices if running.account == choices[0].account]
    own.sort(key=lambda r: (r.slice_ends_s is not None, _comfort(r, floor)), reverse=True)
    return _enough(waiting, floor, dict.fromkeys((*own, *choices)))


def lenders_to(stalled: ReplicaRequest, floor: ReplicaView) -> list[ReplicaRequest] | None:
    """Whom to pause for a stalled answer's turn, or None while others' turns are in the way."""
    if fits(stalled, floor):
        return []
    return _enough(
        stalled, floor, (r for r in worst_first(floor) if not r.in_time_slice(floor.now))
    )
