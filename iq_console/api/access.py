"""Who is calling."""

from __future__ import annotations

import ipaddress
from urllib.parse import unquote

from starlette.datastructures import Headers

from iq_console.api.config import Config, Key, digest
from iq_console.api.errors import ApiError
from iq_console.api.intake import Intake
from iq_console.api.limits import Allowance
from scheduler.task import Caller

_USER_HEADERS = ("x-openwebui-user-email", "x-openwebui-user-id", "x-openwebui-user-name")
_LOCAL_NAMES = ("localhost", "host.docker.internal")


class Booth:
    """What is one key's own, in front of the queue."""

    def __init__(self, key: Key | None) -> None:
        self.allowance, self.intake = Allowance(key), Intake()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Gate:
    """Once it has had a key it never opens again, even with no key left."""

    def __init__(self, config: Config, loopback: bool, keyed: bool = False) -> None:
        self.keyed, self._loopback = keyed, loopback
        self._keys: dict[str, Booth] = {}
        self._anyone, self._guards_metrics = Booth(None), False
        self._config = self._wanted = config
        self._adopt()

    def follow(self, config: Config) -> None:
        """The one call that any thread may make. The next request is judged by it."""
        self.keyed |= bool(config.client_keys)
        self._wanted = config

    def _adopt(self) -> None:
        config = self._config = self._wanted
        self.keyed |= bool(config.client_keys)
        self._guards_metrics |= any(key.metrics for key in config.keys)
        self._keys = {key.sha256: self._keys.get(key.sha256) or Booth(key) for key in config.keys}
        for key in config.keys:
            self._keys[key.sha256].allowance.follow(key)

    def rivals(self, booth: Booth) -> int:
        """How many other keys have anything in flight."""
        return sum(bool(b.allowance.tenants) for b in self._keys.values() if b is not booth)

    def _booth(self, headers: Headers) -> tuple[Booth, Key]:
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        found = self._keys.get(digest(secret.strip())) if scheme.lower() == "bearer" else None
        if found is None or found.allowance.key is None:
            raise ApiError(
                401,
                "Send a valid API key as `Authorization: Bearer KEY`.",
                "invalid_api_key",
                headers={"www-authenticate": "Bearer"},
            )
        return found, found.allowance.key

    def admit_to_metrics(self, headers: Headers) -> None:
        if self._config is not self._wanted:
            self._adopt()
        if not self._guards_metrics:
            self.admit(headers)
        elif not self._booth(headers)[1].metrics:
            raise ApiError(403, "Only a key made with --metrics may read these.", "wrong_key")

    def admit(self, headers: Headers) -> tuple[Caller, Booth]:
        if self._config is not self._wanted:
            self._adopt()
        if not self.keyed:
            self._refuse_browsers(headers)
            return Caller(origin="api"), self._anyone
        found, key = self._booth(headers)
        if key.metrics:
            raise ApiError(403, "This key was made only to read /metrics.", "wrong_key")
        tenant = key.tenant
        if key.trust_user_headers and (
            user := next(filter(None, map(headers.get, _USER_HEADERS)), "")
        ):
            tenant += f"/{unquote(user)[:254]}"
        scope = "" if self._config.share_cache else tenant
        caller = Caller(
            tenant=tenant,
            service_class=key.service_class,
            weight=key.weight,
            crowd=key.crowd,
            cache_scope=scope,
            origin="api",
        )
        return caller, found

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
