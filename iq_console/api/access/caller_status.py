"""Describes a caller's own limits, budgets and use, as GET /v1/me gives them."""

from __future__ import annotations

from msgspec import Struct

from iq_console.api.access.authentication import KeyState
from iq_console.api.access.token_budgets import TokenBudgets
from scheduler.task import Caller
from scheduler.telemetry.recordings.sequential_reader import iso_time


class BudgetStatus(Struct, frozen=True):
    """One budget of tokens, with how much of it has been used."""

    limit: int
    used: int
    remaining: int
    resets_at: str  # This is in ISO 8601, with the server's offset from UTC.


class RateLimits(Struct, frozen=True):
    """An API key's rate limits. None means no limit."""

    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None


class TokenUse(Struct, frozen=True, omit_defaults=True):
    """The prompt and output tokens of a tenant with all its people, or those of one person."""

    tokens_today: int
    tokens_this_month: int
    # So many of those are estimates, since no upstream has told them.
    estimated_today: int = 0
    estimated_this_month: int = 0


class CallerStatus(Struct, frozen=True, kw_only=True, rename={"service_class": "class"}):
    """What a caller may know of their own API key. The fields are the keys of its JSON."""

    tenant: str
    person: str | None  # This is set if a trusted key's request names an end user.
    service_class: str
    weight: float
    expires: str | None
    models: tuple[str, ...] | None  # None means every model.
    limits: RateLimits
    budgets: dict[str, BudgetStatus]  # The keys are the config's, such as "tokens_per_day".
    use: TokenUse


def describe_caller(caller: Caller, key_state: KeyState, budgets: TokenBudgets) -> CallerStatus:
    """Returns the status of a caller, given what `Authenticator.authenticate` returned."""
    key = key_state.rate_limiter.key
    tenant, _, person = caller.tenant.partition("/")
    used, uses = budgets.use_by(caller.tenant)
    limits = RateLimits()
    if key is not None:
        limits = RateLimits(key.requests_per_minute, key.tokens_per_minute, key.concurrency)
    return CallerStatus(
        tenant=tenant,
        person=person or None,
        service_class=caller.service_class,
        weight=caller.weight,
        expires=iso_time(key.expires.timestamp()) if key and key.expires else None,
        models=key.models if key else None,
        limits=limits,
        budgets={
            use.budget.name: BudgetStatus(
                use.limit, use.used, use.remaining, iso_time(use.resets_at)
            )
            for use in uses
        },
        use=TokenUse(*used, *budgets.estimated_use_by(caller.tenant)),
    )
