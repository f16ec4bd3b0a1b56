"""The headers in which clients say who they are."""

from __future__ import annotations

import base64
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import unquote

import msgspec
from starlette.datastructures import Headers

from iq_console.api.errors import ApiError

Credential = Callable[[Headers], str]


def _authorization(headers: Headers, scheme: str) -> str:
    given, _, value = headers.get("authorization", "").partition(" ")
    return value.strip() if given.lower() == scheme else ""


def bearer(headers: Headers) -> str:
    return _authorization(headers, "bearer")


def api_key(headers: Headers) -> str:
    return headers.get("x-api-key", "").strip()


def in_url(headers: Headers) -> str:
    """As in http://me:KEY@host, for a client that has a setting for nothing but its URL."""
    with suppress(ValueError):
        name, _, password = base64.b64decode(_authorization(headers, "basic")).partition(b":")
        return (password or name).decode()
    return ""


class _Claims(msgspec.Struct):
    email: str = ""
    sub: str = ""


def person(headers: Headers) -> str:
    """Whom Open WebUI asks for. Its key is what is trusted, so a token's signature is not read."""

    def sent(name: str) -> str:
        raw = headers.get(f"x-openwebui-user-{name}", "").encode("latin-1")
        return raw.decode(errors="backslashreplace").strip()

    if plain := sent("email") or sent("id") or unquote(sent("name")):
        return plain
    if not (token := sent("jwt")):
        return ""
    try:
        payload = base64.urlsafe_b64decode(token.split(".")[1] + "==")
        claims = msgspec.json.decode(payload, type=_Claims)
    except (ValueError, IndexError, RecursionError, msgspec.MsgspecError):
        claims = _Claims()
    if not (name := claims.email or claims.sub):
        raise ApiError(400, "X-OpenWebUI-User-Jwt names no `email` or `sub`.", "invalid_user")
    return name
