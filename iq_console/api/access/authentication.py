"""Who is calling."""

from __future__ import annotations

import ipaddress
import math
import statistics
from collections.abc import Sequence

import anyio
from msgspec.structs import replace
from starlette.datastructures import Headers

from iq_console.api.access.credential_headers import Credential, api_key, bearer, person
from iq_console.api.access.rate_limits import RateLimiter
from iq_console.api.access.resource_quotas import TenantQuotas
from iq_console.api.access.tenant_workers import TenantWorkers
from iq_console.api.errors import ApiError
from iq_console.config.config_file import ApiKey, Config, hash_api_key
from scheduler.task import Caller

_OWN_CREDENTIALS = (bearer, api_key)
_LOCAL_NAMES = ("localhost", "host.docker.internal")


class KeyState:
    """What is one key's own, in front of the queue."""

    def __init__(self, key: ApiKey | None) -> None:
        self.rate_limiter = RateLimiter(key)
        self.workers = TenantWorkers()
        self.quotas = TenantQuotas()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Authenticator:
    """Once it has had a key it never opens again, even with no key left."""

    def __init__(self, config: Config, loopback: bool, keyed: bool = False) -> None:
        self.requires_key = keyed
        self._loopback = loopback
        self._keys: dict[str, KeyState] = {}
        self._anyone = KeyState(None)
        self._guards_metrics = False
        self._config = self._wanted = config
        self._adopt()

    def update_config(self, config: Config) -> None:
        """The one call that any thread may make. The next request is judged by it."""
        self.requires_key |= bool(config.client_keys)
        self._wanted = config

    def _adopt(self) -> None:
        config = self._config = self._wanted
        self.requires_key |= bool(config.client_keys)
        self._guards_metrics |= any(key.metrics for key in config.keys)
        self._keys = {
            key.sha256: self._keys.get(key.sha256) or KeyState(key) for key in config.keys
        }
        by_tenant: dict[str, list[KeyState]] = {}
        for key in config.keys:
            self._keys[key.sha256].rate_limiter.follow(key)
            by_tenant.setdefault(key.tenant, []).append(self._keys[key.sha256])
        for booths in by_tenant.values():  # A second key buys its tenant no more.
            RateLimiter.share([key_state.rate_limiter for key_state in booths])
            for key_state in booths:
                key_state.workers = booths[0].workers
                key_state.quotas = booths[0].quotas
        self._weights = {key.tenant: key.weight for key in config.client_keys}
        self._mean_weight = statistics.fmean(self._weights.values() or [1.0])

    def rivals(self, key_state: KeyState) -> int:
        """How many other tenants have anything in flight."""
        return len(
            {b.workers for b in self._keys.values() if b.rate_limiter.tenants} - {key_state.workers}
        )

    def connection_share(self, key_state: KeyState, free: int) -> float:
        """How many busy connections a tenant may have, while `free` more could become busy.

        A tenant of average weight may have as many as are left, so some always are.
        """
        key = key_state.rate_limiter.key
        if key is None or len(self._weights) == 1:
            return key_state.quotas.connections.total + free
        return math.ceil(free * self._weights[key.tenant] / self._mean_weight)

    async def slow_a_flood(self, key_state: KeyState) -> None:
        """Before a refusal. Even those take time from the model, if they come by the hundred."""
        if delay_s := key_state.rate_limiter.rejection_delay_s(bool(self.rivals(key_state))):
            await anyio.sleep(delay_s)

    def _booth(
        self, headers: Headers, credentials: Sequence[Credential]
    ) -> tuple[KeyState, ApiKey]:
        """A client may send a placeholder in one header, and its key in another."""
        secrets = filter(None, (credential(headers) for credential in credentials))
        found = next(
            filter(None, (self._keys.get(hash_api_key(secret)) for secret in secrets)), None
        )
        if found is None or found.rate_limiter.key is None:
            raise ApiError(
                401,
                "Send a valid API key as `Authorization: Bearer KEY`.",
                "invalid_api_key",
                headers={"www-authenticate": "Bearer"},
            )
        return found, found.rate_limiter.key

    def authorize_metrics(self, headers: Headers) -> None:
        if self._config is not self._wanted:
            self._adopt()
        if not (self.requires_key or self._guards_metrics):
            self._refuse_browsers(headers)
        elif not self._booth(headers, _OWN_CREDENTIALS)[1].metrics:
            message = (
                "Only a metrics key may read these. Make one: `iq-console key NAME --metrics`."
            )
            raise ApiError(403, message, "wrong_key")

    def authenticate(
        self, headers: Headers, credentials: Sequence[Credential] = _OWN_CREDENTIALS
    ) -> tuple[Caller, KeyState]:
        if self._config is not self._wanted:
            self._adopt()
        if not self.requires_key:
            self._refuse_browsers(headers)
            return Caller(origin="api"), self._anyone
        found, key = self._booth(headers, credentials)
        if key.metrics:
            raise ApiError(403, "This key was made only to read /metrics.", "wrong_key")
        tenant = key.tenant
        if key.trust_user_headers and (user := person(headers)):
            tenant += f"/{user[:254]}"
        scope = "" if self._config.share_cache else tenant
        caller = Caller(
            tenant=tenant,
            service_class=key.service_class,
            weight=key.weight,
            crowd=key.crowd,
            cache_scope=scope,
            origin="api",
            key_id=key.sha256,
        )
        return caller, found

    def lowered(self, caller: Caller, asked: str) -> Caller:
        """In the class that it asks for, if that is below its key's."""
        if not asked:
            return caller
        classes = self._config.service_classes()
        own = caller.service_class
        if asked not in classes:
            message = f"X-InferQueue-Class must be one of {', '.join(classes)}."
            raise ApiError(400, message, "invalid_value")
        order = list(classes)
        lower = (
            order.index(asked) > order.index(own) and classes[asked].weight <= classes[own].weight
        )
        return replace(caller, service_class=asked, key_class=own) if lower else caller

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
