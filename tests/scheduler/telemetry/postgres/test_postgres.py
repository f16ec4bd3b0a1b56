"""Storing runs in a real PostgreSQL server, which is stopped, frozen and restarted mid-run."""

import os
import re
import signal
from pathlib import Path

import psycopg
import pytest
from helpers import FORMATS, cli, free_port, stop_server, submit, until

from scheduler.telemetry.postgres import live_mirror

FORMAT_1_RECORDING = FORMATS / "recording-1.jsonl"


@pytest.fixture(autouse=True)
def _short_intervals(monkeypatch):
    monkeypatch.setattr(live_mirror, "_WRITE_EVERY_S", 0.1)
    monkeypatch.setattr(live_mirror, "_RECONNECT_AFTER_S", 0.2)


def query(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def test_an_outage_loses_no_event_and_the_reports_agree(servers, postgres):
    url = postgres.new_database()
    server = servers(db=url)
    statuses = server.service.bus.request_log.statuses
    until(lambda: "database" in statuses)
    assert statuses["database"].text == "plain tables"
    submit(server.service, "Before", 3, tenant="nul\0; DROP TABLE iq_runs").wait()
    until(lambda: query(url, "SELECT 1 FROM iq_requests"))
    postgres.stop()
    try:
        assert submit(server.service, "During", 3, origin="api").wait().outcome == "completed"
        until(lambda: not statuses["database"].ok)
    finally:
        postgres.start()
    until(lambda: statuses["database"].ok)
    submit(server.service, "Just before the stop", 3).wait()
    stop_server(server)

    recorded = server.recorder.path.read_text()
    lines = recorded.count("\n")
    assert query(url, "SELECT count(*), count(DISTINCT seq) FROM iq_events") == [(lines, lines)]
    assert query(url, "SELECT count(*) FROM iq_requests") == [(3,)]
    assert query(url, "SELECT count(*) FROM iq_events WHERE body::text LIKE '%During%'") == [(0,)]
    assert query(url, "SELECT count(*) FROM iq_runs WHERE ended_at IS NOT NULL") == [(1,)]
    assert (
        cli("report", "--db", url, "--json").json
        == cli("report", server.recorder.path, "--json").json
    )
    assert postgres.password not in recorded


def test_importing_twice_adds_nothing_and_the_documented_queries_run(postgres):
    url = postgres.new_database()
    assert "no run" in cli("report", "--db", url).err
    ((run, count),) = (
        cli("import", FORMAT_1_RECORDING, "--db", url, "--json").json["new_events"].items()
    )
    assert count == FORMAT_1_RECORDING.read_text().count("\n")
    assert (
        cli("import", FORMAT_1_RECORDING, "full-pool", "--db", url, "--json").json["new_events"][
            run
        ]
        == 0
    )
    assert cli("report", "--db", url, "--run", run).out == cli("report", FORMAT_1_RECORDING).out
    statements = re.findall(
        r"```sql\n(.*?)```",
        (Path(__file__).parents[4] / "docs/reference/telemetry.md").read_text(),
        re.S,
    )
    assert len(statements) >= 4
    cli("import", FORMATS / "recording-1-upstreams.jsonl", "--db", url)
    for statement in statements:
        rows = query(url, statement.replace("'1 day'", "'100 years'"))
        assert rows
        if "is_estimate" in statement:
            assert [row[2:] for row in rows[2:]] == [
                (6, 4, False, True, False),
                (36, 8, False, False, False),
                (10, 3, True, True, True),
            ]


def test_a_database_of_schema_1_opens_whole_and_a_newer_one_is_refused(postgres):
    url = postgres.new_database()
    query(url, (FORMATS / "database-1.sql").read_text())
    assert (
        cli("report", "--db", url, "--json").json
        == cli("report", FORMAT_1_RECORDING, "--json").json
    )
    assert set(
        cli("import", FORMAT_1_RECORDING, "--db", url, "--json").json["new_events"].values()
    ) == {0}
    query(url, "INSERT INTO iq_migrations SELECT generate_series(2, 99)")
    assert "Upgrade" in cli("import", FORMAT_1_RECORDING, "--db", url).err


def test_hypertables_are_created_if_timescaledbs_functions_exist(postgres):
    """TimescaleDB is not installed, so functions with its signatures record the calls."""
    url = postgres.new_database()
    query(
        url,
        """CREATE TABLE asked (name text);
        CREATE FUNCTION by_range(column_name name) RETURNS name LANGUAGE sql AS 'SELECT $1';
        CREATE FUNCTION create_hypertable(relation regclass, dimension name,
            if_not_exists boolean = false, migrate_data boolean = false)
        RETURNS void LANGUAGE sql AS 'INSERT INTO asked VALUES (relation::text)'""",
    )
    cli("import", FORMAT_1_RECORDING, "--db", url)
    assert query(url, "SELECT name FROM asked") == [
        ("iq_events",),
        ("iq_requests",),
        ("iq_samples",),
    ]


def test_passwords_are_never_shown(postgres, servers):
    wrong = postgres.url("postgres").replace(postgres.password, "s3cret")
    down = f"postgresql://iq:s3cret@127.0.0.1:{free_port()}/x"
    for url in (
        wrong,
        down,
        "postgresql://iq:s3cret%zz@127.0.0.1/x",
        "postgresql://iq:a@s3cret@127.0.0.1/x",
        "s3cret",
    ):
        ran = cli("report", "--db", url)
        assert ran.status == 1 and "--db" in ran.err and "s3cret" not in ran.err
    server = servers(db=down)
    assert submit(server.service, "Hi", 2).wait().outcome == "completed"
    stop_server(server)
    messages = " ".join(server.exit_messages)
    assert (
        "iq-console import" in messages
        and "s3cret" not in messages + server.recorder.path.read_text()
    )


def test_a_frozen_database_is_reported_and_then_catches_up(servers, postgres, monkeypatch):
    monkeypatch.setattr(live_mirror, "_UNRESPONSIVE_AFTER_S", 0.5)
    url = postgres.new_database()
    server = servers(db=url)
    statuses = server.service.bus.request_log.statuses
    until(lambda: "database" in statuses)
    is_mirror = "datname = current_database() AND pid <> pg_backend_pid() AND usename IS NOT NULL"
    ((pid,),) = query(url, f"SELECT pid FROM pg_stat_activity WHERE {is_mirror}")
    os.kill(pid, signal.SIGSTOP)
    try:
        submit(server.service, "During", 3).wait()
        until(lambda: "not answered" in statuses["database"].text and not statuses["database"].ok)
    finally:
        os.kill(pid, signal.SIGCONT)
    until(lambda: statuses["database"].ok and query(url, "SELECT 1 FROM iq_requests"))


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_in_another_encoding_keeps_every_name(servers, postgres, encoding):
    create = f"CREATE DATABASE {encoding} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'"
    query(postgres.url("postgres"), create)
    url = postgres.url(encoding.lower())
    server = servers(db=url)
    submit(server.service, "日本語😀", 3, tenant="zoë日本😀").wait()
    stop_server(server)
    assert list(cli("usage", "--db", url, "--json").json["tenants"]) == ["zoë日本😀"]
    assert cli("explain", "#1", "--db", url, "--json").json["outcome"] == "completed"


def test_a_user_without_rights_is_told_what_to_grant(postgres):
    url = postgres.new_database()
    query(url, f"CREATE ROLE guest LOGIN PASSWORD '{postgres.password}'")
    guest = url.replace("//iq:", "//guest:")
    for rights in ("CREATE", "ALL"):
        query(url, f"REVOKE {rights} ON SCHEMA public FROM PUBLIC")
        assert (
            "GRANT USAGE, CREATE ON SCHEMA" in cli("import", FORMAT_1_RECORDING, "--db", guest).err
        )
    query(url, "GRANT USAGE, CREATE ON SCHEMA public TO guest")
    assert cli("import", FORMAT_1_RECORDING, "--db", guest).status == 0


def test_an_older_timescaledb_gets_plain_tables(postgres):
    url = postgres.new_database()
    query(url, "CREATE FUNCTION create_hypertable(regclass, name) RETURNS int RETURN 1 / 0")
    assert cli("import", FORMAT_1_RECORDING, "--db", url).status == 0
    assert query(url, "SELECT count(*) FROM iq_requests") == [(4,)]
