"""Reads API keys and end users' names from HTTP headers."""

from __future__ import annotations

import base64
from collections.abc import Callable
from urllib.parse import unquote

import msgspec
from starlette.datastructures import Headers

from iq_console.api.errors import ApiError

# A reader returns the API key from one header, or "" if the request lacks that header.
CredentialReader = Callable[[Headers], str]


def _read_authorization(headers: Headers, scheme: str) -> str:
    given_scheme, _, value = headers.get("authorization", "").partition(" ")
    return value.strip() if given_scheme.lower() == scheme else ""


def read_bearer_token(headers: Headers) -> str:
    return _read_authorization(headers, "bearer")


def read_x_api_key(headers: Headers) -> str:
    return headers.get("x-api-key", "").strip()


def read_basic_auth(headers: Headers) -> str:
    """Returns the API key from HTTP Basic auth, for clients that take only http://me:KEY@host."""
    try:
        name, _, password = base64.b64decode(_read_authorization(headers, "basic")).partition(b":")
        return (password or name).decode()
    except ValueError:
        return ""


class _JwtClaims(msgspec.Struct):
    email: str = ""
    sub: str = ""


def read_open_webui_user(headers: Headers) -> str:
    """Returns the end user on whose behalf Open WebUI sent a request, or "" if it names none.

    A JWT's signature is not verified, because it is the request's API key that is trusted.
    """

    def header(suffix: str) -> str:
        # Starlette decodes headers as Latin-1, but these are sent in UTF-8.
        raw = headers.get(f"x-openwebui-user-{suffix}", "").encode("latin-1")
        return raw.decode(errors="backslashreplace").strip()

    user = header("email") or header("id") or unquote(header("name"))
    if user:
        return user
    jwt = header("jwt")
    if not jwt:
        return ""
    try:
        payload = base64.urlsafe_b64decode(jwt.split(".")[1] + "==")
        claims = msgspec.json.decode(payload, type=_JwtClaims)
    except (ValueError, IndexError, RecursionError, msgspec.MsgspecError):
        claims = _JwtClaims()
    user = claims.email or claims.sub
    if not user:
        raise ApiError(400, "X-OpenWebUI-User-Jwt names no `email` or `sub`.", "invalid_user")
    return user
