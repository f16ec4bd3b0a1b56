"""Who is calling, and whether their limits let them."""

from __future__ import annotations

import ipaddress
import math
import time
from dataclasses import dataclass
from urllib.parse import unquote

from starlette.datastructures import Headers

from iq_console.api.config import Config, Key, digest
from iq_console.api.errors import ApiError, retry_after

_USER_HEADERS = ("x-openwebui-user-email", "x-openwebui-user-id", "x-openwebui-user-name")
_LOCAL_NAMES = ("localhost", "host.docker.internal")


class _Bucket:
    """Refills evenly over a minute."""

    def __init__(self, per_minute: int) -> None:
        self.limit = per_minute
        self._level, self._at = float(per_minute), time.monotonic()

    def level(self) -> float:
        now = time.monotonic()
        self._level = min(self.limit, self._level + (now - self._at) * self.limit / 60)
        self._at = now
        return self._level

    def take(self, amount: float) -> None:
        self._level = self.level() - amount

    def wait_s(self, amount: float) -> float:
        return max(0.0, min(amount, self.limit) - self.level()) * 60 / self.limit


class Allowance:
    """One key's limits. Prompts are charged on arrival and answers when they end."""

    def __init__(self, key: Key | None) -> None:
        self._running = 0
        self._concurrency = key.concurrency if key else None
        limits = (
            {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute} if key else {}
        )
        self._buckets = {name: _Bucket(limit) for name, limit in limits.items() if limit}

    def headers(self) -> dict[str, str]:
        headers = {}
        for name, bucket in self._buckets.items():
            headers[f"x-ratelimit-limit-{name}"] = str(bucket.limit)
            headers[f"x-ratelimit-remaining-{name}"] = str(max(0, math.floor(bucket.level())))
            headers[f"x-ratelimit-reset-{name}"] = f"{math.ceil(bucket.wait_s(bucket.limit))}s"
        return headers

    def check(self, answers: int, tokens: int) -> None:
        for name, amount in (("requests", 1), ("tokens", tokens)):
            if (bucket := self._buckets.get(name)) and (wait_s := bucket.wait_s(amount)):
                raise self._over(f"{bucket.limit} {name} a minute", wait_s)
        if self._concurrency and self._running + answers > self._concurrency:
            raise self._over(f"{self._concurrency} answers at once", 1)

    def begin(self, answers: int, tokens: int) -> None:
        self._running += answers
        self._charge(requests=1, tokens=tokens)

    def end(self, tokens: int) -> None:
        """Once for each answer. Negative `tokens` give back a prompt that was never served."""
        self._running -= 1
        self._charge(tokens=tokens)

    def _charge(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            if name in self._buckets:
                self._buckets[name].take(amount)

    def _over(self, limit: str, wait_s: float) -> ApiError:
        headers = self.headers() | retry_after(wait_s)
        message = f"This key may use {limit}. Try again in {headers['retry-after']} s."
        return ApiError(429, message, "rate_limit_exceeded", headers=headers)


@dataclass(frozen=True)
class Caller:
    tenant: str
    service_class: str
    weight: float
    cache_scope: str
    allowance: Allowance


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Gate:
    def __init__(self, config: Config, loopback: bool) -> None:
        self._keys = {key.sha256: (key, Allowance(key)) for key in config.keys}
        self._share_cache, self._loopback = config.share_cache, loopback
        self._anyone = Caller("local", "default", 1.0, "", Allowance(None))

    def caller(self, headers: Headers) -> Caller:
        if not self._keys:
            self._refuse_browsers(headers)
            return self._anyone
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        found = self._keys.get(digest(secret.strip())) if scheme.lower() == "bearer" else None
        if found is None:
            raise ApiError(
                401,
                "Send a valid API key as `Authorization: Bearer KEY`.",
                "invalid_api_key",
                headers={"www-authenticate": "Bearer"},
            )
        key, allowance = found
        tenant = key.tenant
        if key.trust_user_headers and (
            user := next(filter(None, map(headers.get, _USER_HEADERS)), "")
        ):
            tenant += f"/{unquote(user)[:254]}"
        scope = "" if self._share_cache else tenant
        return Caller(tenant, key.service_class, key.weight, scope, allowance)

    def _refuse_browsers(self, headers: Headers) -> None:
        """A page can post to loopback, or point a name of its own at it."""
        host = headers.get("host", "localhost").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        foreign = self._loopback and not (is_loopback(name) or name in (*_LOCAL_NAMES, "0.0.0.0"))
        if foreign or "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(
                403,
                "A server without keys refuses web pages, and host names other than localhost. "
                "Make a key with `iq-console key`.",
                "origin_not_allowed",
            )
