"""Connects and migrates, and keeps the password out of every message."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from scheduler.errors import InferQueueError

Connection = psycopg.Connection[Any]
_MIGRATIONS = sorted((Path(__file__).parent / "migrations").glob("*.sql"))
_LOCK = 0x1F_E4_00_01  # any number that is ours
_TIMED_TABLES = ("iq_events", "iq_requests", "iq_samples")
_NO_RIGHTS = (
    "Its user needs rights: as the database's owner, run `GRANT USAGE, CREATE ON SCHEMA public TO "
    "USER` and `GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA public TO USER`."
)
_ADVICE = {
    "42501": _NO_RIGHTS,
    "3F000": _NO_RIGHTS,  # it may use no schema on its search path
    "25006": "That server is read-only. Give --db the primary.",
    "53100": "Its disk is full. Delete old runs, or give it room.",
}


def check_url(url: str) -> dict[str, Any]:
    """The parser's own message may quote the password, so it is never passed on."""
    try:
        parts = conninfo_to_dict(url)
        if not re.search("[@/]", _authority(url)):
            return parts
    except psycopg.Error:
        pass
    raise InferQueueError(
        "--db is not a PostgreSQL URL. Write postgresql://user:password@host:5432/database, "
        "with any @, / or % in the password percent-encoded."
    )


def _authority(url: str) -> str:
    """What stands before the last @: a raw @ or / there would make part of a password a host."""
    return url.partition("://")[2].partition("?")[0].rpartition("@")[0]


@contextmanager
def connect(url: str) -> Iterator[Connection]:
    parts = check_url(url)
    # A peer that stops answering must become an error, not an endless wait.
    patience: dict[str, Any] = {
        "connect_timeout": 5,
        "tcp_user_timeout": 15000,
        "keepalives_idle": 15,
    }
    settings: dict[str, Any] = patience | parts | {"client_encoding": "UTF8"}
    try:
        with psycopg.connect(**settings, autocommit=True) as connection:
            yield connection
    except psycopg.Error as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        for secret in (str(parts.get(key) or "") for key in ("password", "sslpassword")):
            for form in {secret, unquote(secret)} - {""}:
                cause = cause.replace(form, "***")
        advice = _ADVICE.get(error.sqlstate or "", "Check --db, and that the server runs.")
        raise InferQueueError(f"PostgreSQL: {cause}. {advice}") from None


def stored_encoding(connection: Connection) -> str:
    """What is safe to store, by Python's name for it."""
    own = connection.info.parameter_status("server_encoding") or ""
    return {"UTF8": "utf-8", "SQL_ASCII": "utf-8", "LATIN1": "latin-1"}.get(own, "ascii")


def schema_version(connection: Connection) -> int:
    if connection.execute("SELECT to_regclass('iq_migrations')").fetchall()[0][0] is None:
        return 0
    version = int(connection.execute("SELECT count(*) FROM iq_migrations").fetchall()[0][0])
    if version > len(_MIGRATIONS):
        raise InferQueueError(
            f"The database has schema {version}, and this InferQueue knows up to "
            f"{len(_MIGRATIONS)}. Upgrade InferQueue."
        )
    return version


def migrate(connection: Connection) -> bool:
    """Bring the schema up to date. Returns whether the tables are hypertables."""
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        if not (version := schema_version(connection)):
            connection.execute(
                "CREATE TABLE IF NOT EXISTS iq_migrations "
                "(version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
            )
        for number, path in enumerate(_MIGRATIONS[version:], start=version + 1):
            connection.execute(path.read_bytes())
            connection.execute("INSERT INTO iq_migrations (version) VALUES (%s)", [number])
    # The functions, not the extension's name, say that hypertables can be made. TimescaleDB has
    # had `by_range` since 2.13.
    (functions,) = connection.execute(
        "SELECT count(DISTINCT proname) FROM pg_proc "
        "WHERE proname IN ('create_hypertable', 'by_range') AND pg_function_is_visible(oid)"
    ).fetchall()[0]
    if functions < 2:
        return False
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        for table in _TIMED_TABLES:
            connection.execute(
                "SELECT create_hypertable(%s::regclass, by_range('at'), "
                "if_not_exists => true, migrate_data => true)",
                [table],
            )
    return True
