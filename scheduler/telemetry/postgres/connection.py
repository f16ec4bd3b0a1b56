"""Connects to PostgreSQL and migrates its schema. No error message ever shows the password."""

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
# This arbitrary number names the advisory lock that keeps two servers from migrating at once.
_MIGRATION_LOCK = 0x1F_E4_00_01
_TIME_SERIES_TABLES = ("iq_events", "iq_requests", "iq_samples")
# With these defaults, a server that stops answering causes an error and not an endless wait.
_TIMEOUTS: dict[str, Any] = {"connect_timeout": 5, "tcp_user_timeout": 15000, "keepalives_idle": 15}
_PYTHON_ENCODINGS = {"UTF8": "utf-8", "SQL_ASCII": "utf-8", "LATIN1": "latin-1"}
_GRANT_ADVICE = (
    "Its user needs rights: as the database's owner, run `GRANT USAGE, CREATE ON SCHEMA public TO "
    "USER` and `GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA public TO USER`."
)
_ADVICE_BY_SQLSTATE = {
    "42501": _GRANT_ADVICE,
    "3F000": _GRANT_ADVICE,  # The user has no rights to any schema on its search path.
    "25006": "That server is read-only. Give --db the primary.",
    "53100": "Its disk is full. Delete old runs, or give it room.",
}


def check_url(url: str) -> dict[str, Any]:
    """Parses the `--db` URL into parameters, or raises an error that does not quote it."""
    credentials = url.partition("://")[2].partition("?")[0].rpartition("@")[0]
    try:
        parameters = conninfo_to_dict(url)
    except psycopg.Error:
        pass  # psycopg's own message may quote the password.
    else:
        # An unescaped @ or / would turn a part of the password into a host, which errors quote.
        if not re.search("[@/]", credentials):
            return parameters
    raise InferQueueError(
        "--db is not a PostgreSQL URL. Write postgresql://user:password@host:5432/database, "
        "with any @, / or % in the password percent-encoded."
    )


@contextmanager
def connect(url: str) -> Iterator[Connection]:
    """Opens a connection, and turns any database error in the block into an `InferQueueError`."""
    parameters: dict[str, Any] = _TIMEOUTS | check_url(url) | {"client_encoding": "UTF8"}
    try:
        with psycopg.connect(**parameters, autocommit=True) as connection:
            yield connection
    except psycopg.Error as error:
        first_line = (str(error).strip().splitlines() or [type(error).__name__])[0]
        cause = _hide_passwords(first_line, parameters)
        advice = _ADVICE_BY_SQLSTATE.get(
            error.sqlstate or "", "Check --db, and that the server runs."
        )
        raise InferQueueError(f"PostgreSQL: {cause}. {advice}") from None


def stored_encoding(connection: Connection) -> str:
    """Returns Python's name for an encoding whose characters this database can all store."""
    server_encoding = connection.info.parameter_status("server_encoding") or ""
    return _PYTHON_ENCODINGS.get(server_encoding, "ascii")


def schema_version(connection: Connection) -> int:
    """Returns how many migrations a database has had, and rejects one from a newer InferQueue."""
    if _scalar(connection, "SELECT to_regclass('iq_migrations')") is None:
        return 0
    version = int(_scalar(connection, "SELECT count(*) FROM iq_migrations"))
    if version > len(_MIGRATIONS):
        raise InferQueueError(
            f"The database has schema {version}, and this InferQueue knows up to "
            f"{len(_MIGRATIONS)}. Upgrade InferQueue."
        )
    return version


def migrate(connection: Connection) -> bool:
    """Brings the schema up to date, and returns whether its tables are TimescaleDB hypertables."""
    with _migration_lock(connection):
        version = schema_version(connection)
        if version == 0:
            connection.execute(
                "CREATE TABLE IF NOT EXISTS iq_migrations "
                "(version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
            )
        for number, path in enumerate(_MIGRATIONS[version:], start=version + 1):
            connection.execute(path.read_bytes())
            connection.execute("INSERT INTO iq_migrations (version) VALUES (%s)", [number])
    if not _supports_hypertables(connection):
        return False
    with _migration_lock(connection):
        for table in _TIME_SERIES_TABLES:
            connection.execute(
                "SELECT create_hypertable(%s::regclass, by_range('at'), "
                "if_not_exists => true, migrate_data => true)",
                [table],
            )
    return True


@contextmanager
def _migration_lock(connection: Connection) -> Iterator[None]:
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_MIGRATION_LOCK])
        yield


def _supports_hypertables(connection: Connection) -> bool:
    """Returns whether TimescaleDB is installed, in version 2.13 or later, which has `by_range`."""
    function_count = _scalar(
        connection,
        "SELECT count(DISTINCT proname) FROM pg_proc "
        "WHERE proname IN ('create_hypertable', 'by_range') AND pg_function_is_visible(oid)",
    )
    return bool(function_count == 2)


def _scalar(connection: Connection, query: Any) -> Any:
    return connection.execute(query).fetchall()[0][0]


def _hide_passwords(message: str, parameters: dict[str, Any]) -> str:
    for key in ("password", "sslpassword"):
        password = str(parameters.get(key) or "")
        if password:
            message = message.replace(password, "***").replace(unquote(password), "***")
    return message
