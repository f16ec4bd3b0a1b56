"""Decides each API key's rate limits: requests a minute, tokens a minute, and concurrency.

The two per-minute rate limits are token buckets. A request is checked twice. `RateLimiter.admit`
runs before its body is read, and charges one request. `RateLimitReservation.reserve_tokens` runs
once its prompt is tokenized, and charges the prompt. Output tokens are charged as they are
generated, so a bucket can go into debt. To keep a burst of requests from running far past the
limit, each answer in flight also reserves the tokens that it is likely to need. A request over any
limit gets a 429.

Only the event loop uses this module.
"""

from __future__ import annotations

import copy
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeVar

import anyio
from msgspec import Struct
from msgspec.structs import replace

from iq_console.api.access.resource_quotas import END_USER_SHARE_DIVISOR, is_end_user
from iq_console.api.errors import ApiError, rate_limit_error
from iq_console.config.config_file import ApiKey
from scheduler.core.events import LimitReached
from scheduler.task import Task

# A key may have this many requests whose bodies are still being read or tokenized.
MAX_UNQUEUED_REQUESTS = 512
# An answer reserves at least this many tokens, unless its own limit is lower.
_MIN_TYPICAL_ANSWER_TOKENS = 256
# The moving average of answer lengths gives this weight to the newest answer.
_NEWEST_ANSWER_WEIGHT = 0.25
# Beyond this rate, a key's 429 responses are delayed.
_MAX_REJECTIONS_PER_MINUTE = 600
# A 429 that would be delayed for longer is sent at once, so that delays hold few connections.
_MAX_REJECTION_DELAY_S = 50.0
_RATE_LIMIT_RETRY_S = 0.05

_Result = TypeVar("_Result")
_Resource = Literal["requests", "tokens"]
_RESOURCES: tuple[_Resource, ...] = ("requests", "tokens")


class KeyUsage(Struct, frozen=True):
    """One API key's recent usage, which a restart carries to the next process."""

    buckets: dict[str, tuple[int, float]]  # The limit and the level, of "requests" and "tokens".
    mean_answer_tokens: float


class _TokenBucket:
    """A token bucket that holds up to `limit`, and refills from empty to full in one minute."""

    def __init__(self, per_minute: int) -> None:
        self.limit = per_minute
        self._level = float(per_minute)
        self._refilled_at_s = time.monotonic()

    def level(self) -> float:
        """Returns how much the bucket holds now. The level is negative while it is in debt."""
        now = time.monotonic()
        self._level = min(self.limit, self._level + (now - self._refilled_at_s) * self.limit / 60)
        self._refilled_at_s = now
        return self._level

    def take(self, amount: float) -> None:
        self._level = self.level() - amount

    def wait_s(self, amount: float) -> float:
        """Returns the seconds until the bucket has refilled to `amount`, or to its limit."""
        return max(0.0, min(amount, self.limit) - self.level()) * 60 / self.limit


class RateLimiter:
    """Enforces one API key's limits on requests a minute, tokens a minute and concurrency.

    On a server without API keys it enforces nothing, and only counts the answers in flight.
    """

    def __init__(self, key: ApiKey | None) -> None:
        self.key = key
        # These two count by sender's name, since one key may stand for many end users.
        self.in_flight: Counter[str] = Counter()  # Each of a request's answers counts.
        self.unqueued: Counter[str] = Counter()  # These requests are being read or tokenized.
        self.reserved_tokens = 0  # The answers in flight are expected to use this many more.
        self._mean_answer_tokens = 0.0
        self._buckets: dict[_Resource, _TokenBucket] = {}
        self._rejections = _TokenBucket(_MAX_REJECTIONS_PER_MINUTE)
        # These are the limiters, including this one, that use up one limit together.
        self._concurrency_group: Sequence[RateLimiter] = [self]
        self._tokens_group: Sequence[RateLimiter] = [self]
        self.update_limits(key)

    def admit(self, tenant: str) -> RateLimitReservation:
        """Counts a new request against the key's rate limits, or raises a 429 if it is over one.

        A rejected request is not counted. An admitted one must release the reservation that is
        returned.
        """
        self._check_bucket("requests", 1)
        self._check_bucket("tokens", 1)
        self.check_concurrency(1)
        if self.key and self.unqueued.total() >= MAX_UNQUEUED_REQUESTS:
            raise self.limit_error(f"{MAX_UNQUEUED_REQUESTS} requests that are not yet queued")
        per_person = MAX_UNQUEUED_REQUESTS // END_USER_SHARE_DIVISOR
        if is_end_user(tenant) and self.unqueued[tenant] >= per_person:
            raise self.limit_error(
                f"{per_person} requests that are not yet queued, for each person"
            )
        self.charge("requests", 1)
        return RateLimitReservation(self, tenant)

    def adopt(self, task: Task, output_limit: int) -> RateLimitReservation:
        """Counts an answer that began before a restart as in flight, even if that exceeds a limit.

        The previous process has charged its request, its prompt and its `resumed_tokens`.
        """
        reservation = RateLimitReservation(self, task.caller.tenant)
        reservation.reserve_rest(task, output_limit)
        return reservation

    def check_concurrency(self, new_answers: int) -> None:
        """Raises a 429 if `new_answers` more generations would exceed the concurrency limit."""
        limit = self.key.concurrency if self.key else None
        if not limit:
            return
        in_flight = sum(limiter.in_flight.total() for limiter in self._concurrency_group)
        if in_flight + new_answers > limit:
            raise self.limit_error(f"{limit} answers at once", "concurrency")

    def check_tokens(self, tokens: int) -> None:
        """Raises a 429 unless the key's tokens-a-minute limit has room for `tokens` more.

        The tokens that its unfinished answers are expected to generate count as used already.
        """
        self._check_bucket("tokens", tokens)
        bucket = self._buckets.get("tokens")
        reserved = sum(limiter.reserved_tokens for limiter in self._tokens_group)
        if bucket and reserved and bucket.level() - reserved < tokens:
            limit = f"{bucket.limit} tokens a minute, whose rest its answers in flight may need"
            raise self.limit_error(limit, "tokens_per_minute")

    def _check_bucket(self, resource: _Resource, amount: int) -> None:
        bucket = self._buckets.get(resource)
        if bucket is None:
            return
        wait_s = bucket.wait_s(amount)
        if wait_s:
            limit = f"{bucket.limit} {resource} a minute"
            raise self.limit_error(limit, f"{resource}_per_minute", wait_s)

    def charge(self, resource: _Resource, amount: float) -> None:
        """Deducts requests or tokens from the key's per-minute allowance, even into debt.

        A negative amount is a refund.
        """
        if resource in self._buckets:
            self._buckets[resource].take(amount)

    @property
    def typical_answer_tokens(self) -> int:
        """The output tokens that a new answer is assumed to need, going by the key's last ones."""
        return max(_MIN_TYPICAL_ANSWER_TOKENS, round(self._mean_answer_tokens))

    def record_answer_length(self, tokens: int) -> None:
        """Updates the key's moving average of output lengths, which sizes later reservations."""
        self._mean_answer_tokens += (tokens - self._mean_answer_tokens) * _NEWEST_ANSWER_WEIGHT

    def response_headers(self) -> dict[str, str]:
        """Returns OpenAI's x-ratelimit-* headers for the limits that this key has."""
        headers = {}
        for resource, bucket in self._buckets.items():
            remaining = max(0, math.floor(bucket.level()))
            reset_s = math.ceil(bucket.wait_s(bucket.limit))
            headers[f"x-ratelimit-limit-{resource}"] = str(bucket.limit)
            headers[f"x-ratelimit-remaining-{resource}"] = str(remaining)
            headers[f"x-ratelimit-reset-{resource}"] = f"{reset_s}s"
        return headers

    def limit_error(self, text: str, name: str = "fixed", wait_s: float | None = None) -> ApiError:
        """Returns the 429 for a rate limit, such as "60 requests a minute", with the key's headers.

        `name` is the limit's field in the config. Without `wait_s`, it lifts as requests end.
        """
        limit = LimitReached(name, text, time.time() + wait_s if wait_s else None)
        error = rate_limit_error(limit, wait_s or 1)
        error.headers |= self.response_headers()
        return error

    def rejection_delay_s(self, others_busy: bool) -> float:
        """Returns how long to delay the next 429, to slow down a client that retries in a loop.

        Nothing is delayed unless other tenants are busy, since the loop then harms nobody.
        """
        wait_s = self._rejections.wait_s(1)
        max_delay_s = _MAX_REJECTION_DELAY_S if others_busy else 0.0
        if wait_s > max_delay_s:
            return 0.0
        self._rejections.take(1)
        return wait_s

    def update_limits(self, key: ApiKey | None) -> None:
        """Adopts a key's limits from a reloaded config. Its recent usage still counts."""
        self.key = key
        old_buckets = self._buckets
        self._buckets = {}
        for resource in _RESOURCES:
            limit = getattr(key, f"{resource}_per_minute") if key else None
            if not limit:
                continue
            old = old_buckets.get(resource)
            if old is not None and old.limit == limit:
                # The bucket is copied, because the new config may no longer share it.
                self._buckets[resource] = copy.copy(old)
                continue
            self._buckets[resource] = _TokenBucket(limit)
            if old is not None:
                self.charge(resource, min(old.limit - old.level(), limit))

    def export_usage(self) -> KeyUsage:
        """Returns what `import_usage` needs to go on from here in another process."""
        buckets = {str(name): (one.limit, one.level()) for name, one in self._buckets.items()}
        return KeyUsage(buckets, self._mean_answer_tokens)

    def import_usage(self, usage: KeyUsage) -> None:
        """Adds the key's recent usage in another process to that here, under today's limits.

        The key's buckets are its own afterwards, until `share_limits` is called.
        """
        self._mean_answer_tokens = usage.mean_answer_tokens
        used_here = {name: one.limit - one.level() for name, one in self._buckets.items()}
        self._buckets = {}
        for resource in _RESOURCES:
            if resource in usage.buckets:
                limit, level = usage.buckets[resource]
                self._buckets[resource] = _TokenBucket(limit)
                self.charge(resource, limit - level)
        self.update_limits(self.key)
        for resource, used in used_here.items():
            self.charge(resource, used)

    @staticmethod
    def share_limits(limiters: Sequence[RateLimiter]) -> None:
        """Makes a tenant's API keys share one allowance.

        They do so if all their settings are equal, or if one limit is equal and one of them sets
        `shares_limits`. Other keys keep their own.

        Keys that share a limit then draw on one token bucket, or one count of answers in flight.
        """
        for resource in _RESOURCES:
            for group in _group_by_shared_limit(limiters, f"{resource}_per_minute"):
                buckets = [limiter._buckets[resource] for limiter in group]
                emptiest = min(buckets, key=_TokenBucket.level)
                for limiter in group:
                    limiter._buckets[resource] = emptiest
                    if resource == "tokens":
                        limiter._tokens_group = group
        for group in _group_by_shared_limit(limiters, "concurrency"):
            for limiter in group:
                limiter._concurrency_group = group


def _group_by_shared_limit(
    limiters: Sequence[RateLimiter], limit_field: str
) -> Iterable[list[RateLimiter]]:
    """Groups the rate limiters of a tenant's API keys, so that each group shares one allowance.

    `limit_field` names the limit, such as "tokens_per_minute". Keys are grouped if all their
    settings but expiry and models are equal. They are also grouped if just this limit is equal, and
    one of them sets `shares_limits`. Keys without the limit are left out.
    """
    keys = {
        limiter: limiter.key
        for limiter in limiters
        if limiter.key and getattr(limiter.key, limit_field)
    }
    shared_values = {getattr(key, limit_field) for key in keys.values() if key.shares_limits}
    groups: defaultdict[int | ApiKey, list[RateLimiter]] = defaultdict(list)
    for limiter, key in keys.items():
        value = getattr(key, limit_field)
        if value in shared_values:
            groups[value].append(limiter)
        else:
            groups[replace(key, sha256="", expires=None, models=None)].append(limiter)
    return groups.values()


@dataclass(slots=True)
class _AnswerTokens:
    """One unfinished answer's output limit, and its tokens reserved and charged so far."""

    prompt: int  # For an upstream's model this is an estimate, until the answer ends.
    count: int  # An upstream's several answers to one request are accounted for together.
    limit: int
    reserved: int
    charged: int


class RateLimitReservation:
    """What one request takes of its API key's rate limits, from its first byte to its last token.

    A request that reaches the queue calls `reserve_tokens`, or `reserve_rest` if it was adopted in
    a restart, and later `finish_answer` once for each of its answers. Any other calls `abandon`.
    """

    def __init__(self, rate_limiter: RateLimiter, tenant: str) -> None:
        self.rate_limiter = rate_limiter
        self._tenant = tenant
        self._answers: list[_AnswerTokens] = []
        rate_limiter.in_flight[tenant] += 1
        rate_limiter.unqueued[tenant] += 1

    def reserve_tokens(self, tasks: Sequence[Task], output_limits: Sequence[int]) -> None:
        """Charges the prompts to the tokens-a-minute limit, and reserves tokens for the output.

        It raises a 429 if they do not fit. An answer of forced length, as with `ignore_eos`,
        reserves its whole output limit. Any other reserves the key's typical length.
        """
        limiter = self.rate_limiter
        answers = list(map(self._expected_tokens, tasks, output_limits))
        prompt_tokens = sum(len(task.tokens) for task in tasks)

        # `admit` has let the first answer in already, so only the others must fit.
        first_reserved = answers[0].reserved // answers[0].count
        limiter.check_concurrency(sum(task.answers for task in tasks) - 1)
        limiter.check_tokens(prompt_tokens + sum(one.reserved for one in answers) - first_reserved)

        limiter.charge("tokens", prompt_tokens)
        self._reserve(answers)

    def reserve_rest(self, task: Task, output_limit: int) -> None:
        """Reserves tokens for the rest of an adopted answer, and charges and checks nothing."""
        self._reserve([self._expected_tokens(task, output_limit)])

    def _expected_tokens(self, task: Task, limit: int) -> _AnswerTokens:
        charged = len(task.resumed_tokens)
        left = max(0, limit - charged)
        typical = min(left, self.rate_limiter.typical_answer_tokens * task.answers)
        reserved = left if task.has_forced_length else typical
        return _AnswerTokens(len(task.tokens), task.answers, charged + left, reserved, charged)

    def _reserve(self, answers: list[_AnswerTokens]) -> None:
        limiter = self.rate_limiter
        limiter.reserved_tokens += sum(answer.reserved for answer in answers)
        # The first answer is counted already.
        limiter.in_flight[self._tenant] += sum(answer.count for answer in answers) - 1
        _decrement(limiter.unqueued, self._tenant)
        self._answers = answers

    def charged_output(self, index: int) -> int:
        return self._answers[index].charged

    def charge_output(self, index: int, tokens: int) -> None:
        """Charges newly generated tokens to the rate limit, before their answer has ended."""
        answer = self._answers[index]
        self.rate_limiter.charge("tokens", tokens)
        answer.charged += tokens
        still_needed = min(answer.reserved, answer.limit - answer.charged)
        self.rate_limiter.reserved_tokens -= answer.reserved - still_needed
        answer.reserved = still_needed

    def finish_answer(self, index: int, prompt_tokens: int, output_tokens: int) -> None:
        """Ends the accounting of a request's answer number `index`, and frees its reserved tokens.

        The charge to the tokens-a-minute limit is corrected to these counts, which are 0 for an
        answer that never ran, and the answer stops counting as in flight.
        """
        answer = self._answers[index]
        self.rate_limiter.reserved_tokens -= answer.reserved
        correction = prompt_tokens - answer.prompt + output_tokens - answer.charged
        self.rate_limiter.charge("tokens", correction)
        if output_tokens > 0:
            self.rate_limiter.record_answer_length(output_tokens // answer.count)
        _decrement(self.rate_limiter.in_flight, self._tenant, answer.count)

    def abandon(self) -> None:
        """Stops counting a request as in flight, when it ends without reaching the scheduler."""
        if self._answers:  # The service can still refuse a request whose tokens are reserved.
            for index in range(len(self._answers)):
                self.finish_answer(index, 0, 0)
        else:
            _decrement(self.rate_limiter.unqueued, self._tenant)
            _decrement(self.rate_limiter.in_flight, self._tenant)


async def pass_rate_limits(check: Callable[[], _Result], held_s: float) -> _Result:
    """Returns the result of `check`, which raises a 429 if the key is over a rate limit.

    The requests that a restart has held for `held_s` arrive all at once, through no fault of their
    sender. So such a request waits for its key's limits, for up to twice as long again.
    """
    deadline = time.monotonic() + 2 * held_s
    while time.monotonic() < deadline:
        with suppress(ApiError):
            return check()
        await anyio.sleep(_RATE_LIMIT_RETRY_S)
    return check()


def _decrement(counts: Counter[str], tenant: str, amount: int = 1) -> None:
    """Lowers a tenant's count, and removes it at zero so that an idle counter is empty."""
    counts[tenant] -= amount
    if counts[tenant] <= 0:
        del counts[tenant]
