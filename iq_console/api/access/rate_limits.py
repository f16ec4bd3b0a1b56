"""One key's limits. They apply from a request's first byte."""

from __future__ import annotations

import copy
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from iq_console.api.access.resource_quotas import PERSON_DIVISOR
from iq_console.api.errors import ApiError, retry_after
from iq_console.config.config_file import ApiKey

MAX_UNQUEUED = 512  # a key's requests that are being read or prepared
_USUAL_ANSWER = 256
_REFUSALS_A_MINUTE = 600
_LONGEST_REFUSAL_S = 50.0


class _Bucket:
    """Refills evenly over a minute."""

    def __init__(self, per_minute: int) -> None:
        self.limit = per_minute
        self._level = float(per_minute)
        self._at = time.monotonic()

    def level(self) -> float:
        now = time.monotonic()
        self._level = min(self.limit, self._level + (now - self._at) * self.limit / 60)
        self._at = now
        return self._level

    def take(self, amount: float) -> None:
        self._level = self.level() - amount

    def wait_s(self, amount: float) -> float:
        return max(0.0, min(amount, self.limit) - self.level()) * 60 / self.limit


class RateLimiter:
    """Only the event loop calls it."""

    def __init__(self, key: ApiKey | None) -> None:
        self.tenants: Counter[str] = Counter()  # answers in flight, by who asked
        self.unqueued: Counter[str] = Counter()
        self.reserved = 0  # tokens that answers in flight may yet use
        self.mean_answer = 0.0  # lately
        self._buckets: dict[str, _Bucket] = {}
        self._same_concurrency: Sequence[RateLimiter] = [self]  # The keys that share that limit.
        self._same_tokens: Sequence[RateLimiter] = [self]
        self._refusals = _Bucket(_REFUSALS_A_MINUTE)
        self.follow(key)

    def follow(self, key: ApiKey | None) -> None:
        """What has been used still counts, under the new limits."""
        self.key = key
        old = self._buckets
        limits = (
            {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute} if key else {}
        )
        self._buckets = {name: _Bucket(limit) for name, limit in limits.items() if limit}
        for name in old.keys() & self._buckets.keys():
            if old[name].limit == self._buckets[name].limit:
                self._buckets[name] = copy.copy(old[name])  # It may no longer be shared.
            else:
                used = old[name].limit - old[name].level()
                self.charge(name, min(used, self._buckets[name].limit))

    @staticmethod
    def share(allowances: Sequence[RateLimiter]) -> None:
        """Join the limits that several of one tenant's keys use up together."""
        for name in ("requests", "tokens"):
            for group in _sharing(allowances, f"{name}_per_minute"):
                emptiest = min((one._buckets[name] for one in group), key=_Bucket.level)
                for one in group:
                    one._buckets[name] = emptiest
                    if name == "tokens":
                        one._same_tokens = group
        for group in _sharing(allowances, "concurrency"):
            for one in group:
                one._same_concurrency = group

    @property
    def usual_answer(self) -> int:
        return max(_USUAL_ANSWER, round(self.mean_answer))

    def headers(self) -> dict[str, str]:
        headers = {}
        for name, bucket in self._buckets.items():
            headers[f"x-ratelimit-limit-{name}"] = str(bucket.limit)
            headers[f"x-ratelimit-remaining-{name}"] = str(max(0, math.floor(bucket.level())))
            headers[f"x-ratelimit-reset-{name}"] = f"{math.ceil(bucket.wait_s(bucket.limit))}s"
        return headers

    def enter(self, tenant: str) -> Reservation:
        """Raises, with nothing charged, if the key has nothing left."""
        self.check("requests", 1)
        self.check("tokens", 1)
        self.check_answers(1)
        if self.key and self.unqueued.total() >= MAX_UNQUEUED:
            raise self.over(f"{MAX_UNQUEUED} requests that are not yet queued", 1)
        if "/" in tenant and self.unqueued[tenant] >= (own := MAX_UNQUEUED // PERSON_DIVISOR):
            raise self.over(f"{own} requests that are not yet queued, for each person", 1)
        self.charge("requests", 1)
        return Reservation(self, tenant)

    def check(self, name: str, amount: int) -> None:
        if (bucket := self._buckets.get(name)) and (wait_s := bucket.wait_s(amount)):
            raise self.over(f"{bucket.limit} {name} a minute", wait_s)

    def check_answers(self, more: int) -> None:
        most = self.key.concurrency if self.key else None
        if most and sum(a.tenants.total() for a in self._same_concurrency) + more > most:
            raise self.over(f"{most} answers at once", 1)

    def has_tokens_beside_reserved(self, amount: int) -> bool:
        bucket = self._buckets.get("tokens")
        reserved = sum(one.reserved for one in self._same_tokens)
        return not bucket or not reserved or bucket.level() - reserved >= amount

    def charge(self, name: str, amount: float) -> None:
        if name in self._buckets:
            self._buckets[name].take(amount)

    def rejection_delay_s(self, others_busy: bool) -> float:
        """How long to hold a refusal back, so that a key that retries in a loop is slowed.

        Past the longest delay it is sent at once, so that few connections are ever held.
        """
        if (wait_s := self._refusals.wait_s(1)) > _LONGEST_REFUSAL_S * others_busy:
            return 0.0
        self._refusals.take(1)
        return wait_s

    def over(self, limit: str, wait_s: float) -> ApiError:
        headers = self.headers() | retry_after(wait_s)
        message = f"This key may use {limit}. Try again in {headers['retry-after']} s."
        return ApiError(429, message, "rate_limit_exceeded", headers=headers)


def _sharing(allowances: Sequence[RateLimiter], limit: str) -> Iterable[list[RateLimiter]]:
    """Groups one tenant's keys that have this limit, by which of them use it up together.

    Keys that differ in any setting have a limit each, unless one of them has `shares_limits`.
    """
    keys = {one: one.key for one in allowances if one.key and getattr(one.key, limit)}
    shared = {getattr(key, limit) for key in keys.values() if key.shares_limits}
    groups: defaultdict[int | ApiKey, list[RateLimiter]] = defaultdict(list)
    for one, key in keys.items():
        value = getattr(key, limit)
        groups[value if value in shared else replace(key, sha256="")].append(one)
    return groups.values()


class Reservation:
    """One request's hold on its key's limits."""

    def __init__(self, allowance: RateLimiter, tenant: str) -> None:
        self.allowance = allowance
        self._tenant = tenant
        self._caps: dict[int, int] | None = None  # of the answers in flight, once it is queued
        self._charged: Counter[int] = Counter()  # The tokens of each answer, so far.
        self._ceilings: list[int] = []
        allowance.tenants[tenant] += 1
        allowance.unqueued[tenant] += 1

    def begin(self, prompt_tokens: int, answers: Sequence[tuple[int, bool]]) -> None:
        """Charges the prompts, and sets tokens aside for each answer until its length is known.

        An answer is its cap, and whether it is sure to run that far.
        """
        allowance = self.allowance
        caps = [cap if sure else min(cap, allowance.usual_answer) for cap, sure in answers]
        allowance.check_answers(len(caps) - 1)
        allowance.check("tokens", prompt_tokens + sum(caps[1:]))
        if not allowance.has_tokens_beside_reserved(prompt_tokens + sum(caps[1:])):
            raise allowance.over("only the tokens that its answers in flight may need", 1)
        allowance.charge("tokens", prompt_tokens)
        allowance.reserved += sum(caps)
        allowance.tenants[self._tenant] += len(caps) - 1
        allowance.unqueued -= Counter({self._tenant: 1})
        self._caps = dict(enumerate(caps))
        self._ceilings = [cap for cap, _ in answers]

    def spend(self, index: int, tokens: int) -> None:
        """Charge an answer's new tokens as it grows, since it may run for many minutes."""
        assert self._caps is not None
        self.allowance.charge("tokens", tokens)
        self._charged[index] += tokens
        still_needed = min(self._caps[index], self._ceilings[index] - self._charged[index])
        self.allowance.reserved -= self._caps[index] - still_needed
        self._caps[index] = still_needed

    def end(self, index: int, tokens: int) -> None:
        """Once for each answer. Negative `tokens` give back a prompt that was never served."""
        assert self._caps is not None
        self.allowance.reserved -= self._caps.pop(index)
        self.allowance.charge("tokens", tokens - self._charged[index])
        if tokens > 0:
            self.allowance.mean_answer += (tokens - self.allowance.mean_answer) / 4
        self._leave()

    def abandon(self) -> None:
        """For a request that never reached the queue."""
        self.allowance.unqueued -= Counter({self._tenant: 1})
        self._leave()

    def _leave(self) -> None:
        self.allowance.tenants -= Counter({self._tenant: 1})
