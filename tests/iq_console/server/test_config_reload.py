"""A server that is run by its config, and without restarts."""

import os
import re
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest
from helpers import (
    CHAT,
    COMMAND,
    FORMATS,
    LONG,
    SHORT,
    cli,
    free_port,
    http,
    is_ready,
    live,
    raw_request,
    stop_server,
    submit,
    until,
)
from prometheus_client.parser import text_string_to_metric_families

from iq_console.config.config_file import load_config
from iq_console.server import commands
from iq_console.server.api_key_editing import add_key


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr("iq_console.server.config_reload._POLL_INTERVAL_S", 0.0)
    monkeypatch.setattr("iq_console.server.config_reload._SHORTER_FILE_DELAY_S", 0.0)
    monkeypatch.setattr("iq_console.server.lifecycle._HOUSEKEEPING_INTERVAL_S", 0.02)
    (path := tmp_path / "team.toml").write_text("")
    return path


@pytest.fixture
def start(servers, config, tmp_path):
    def start(**options):
        state = tmp_path / "state"
        return servers(config=load_config(config), config_file=config, state_dir=state, **options)

    return start


def key(config, tenant, *flags):
    return cli("key", tenant, "--config", config, *flags).out.strip()


def status(server, secret=None):
    return http(server, "POST", CHAT, secret, json=SHORT).status_code


def health(server):
    return server.service.bus.request_log.statuses["config"]


def test_keys_come_and_go_and_the_last_ones_going_opens_nothing(start, config):
    server = start()
    assert status(server) == 200
    ann = key(config, "ann")
    bob = key(config, "bob")
    until(lambda: health(server).text == "2 keys")
    assert [status(server, secret) for secret in (None, ann, bob)] == [401, 200, 200]
    assert cli("key", "bob", "--revoke", "--config", config).status == 0
    until(lambda: status(server, bob) == 401)
    assert status(server, ann) == 200
    config.write_text("version = 1\n")
    until(lambda: "everyone is rejected" in health(server).text)
    assert (status(server), status(server, ann)) == (401, 401)
    stop_server(server)
    again = start()
    assert status(again) == 401
    stop_server(again)
    assert status(start(flags=frozenset({"allow_keyless"}))) == 200


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_text("[[keys]\n"),
        lambda path: path.unlink(),
        lambda path: path.write_text(""),
        lambda path: path.write_text(" \n"),
        lambda path: path.write_text(path.read_text()[:4]),
        lambda path: path.write_text(path.read_text()[:-2]),
    ],
    ids=["invalid", "missing", "empty", "blank", "cut in a comment", "cut in a number"],
)
def test_a_bad_edit_keeps_the_last_good_config_and_is_said(start, config, spoil):
    config.write_text("# The team's keys\n")
    ann = key(config, "ann", "--requests-per-minute", 10)
    server = start()
    good = config.read_text()
    spoil(config)
    until(lambda: not health(server).ok)
    assert "team.toml" in health(server).text and (status(server, ann), status(server)) == (
        200,
        401,
    )
    config.write_text(good)
    until(lambda: health(server).ok)


def test_a_file_that_has_lost_its_end_is_believed_only_if_it_stays_so(start, config, monkeypatch):
    ann = key(config, "ann")
    half = config.read_text()
    bob = key(config, "bob")
    monkeypatch.setattr("iq_console.server.config_reload._SHORTER_FILE_DELAY_S", 1e9)
    reloader = (server := start())._config_reloader
    config.write_text(half)
    for _ in range(3):
        until(lambda before=reloader._polled_at: reloader._polled_at > before)
    assert status(server, bob) == 200
    monkeypatch.setattr("iq_console.server.config_reload._SHORTER_FILE_DELAY_S", 0.0)
    until(lambda: status(server, bob) == 401)
    assert cli("key", "ann", "--revoke", "--config", config).status == 0
    until(lambda: "everyone is rejected" in health(server).text)
    assert (status(server), status(server, ann)) == (401, 401)


def test_an_edit_keeps_what_a_key_has_used_and_reweighs_what_is_in_flight(start, config):
    ann = key(config, "ann", "--requests-per-minute", 2)
    server = start(slots=1)
    with raw_request(server, LONG, ann):
        until(lambda: live(server))
        assert status(server, ann) == 200
        edited = config.read_text().replace("minute = 2", "minute = 3\nweight = 5")
        config.write_text(edited + "[classes.default]\nweight = 2\n")
        until(lambda: server.service._dispatcher.requests[1].weight == 10)
        assert [status(server, ann) for _ in range(2)] == [200, 429]


def test_the_screens_choices_survive_a_restart_unless_a_flag_or_an_edit_says_otherwise(
    start, config
):
    def controls_after_restart(**options):
        stop_server(server := start(**options))
        return server.service.controls.policy, server.service.controls.dial

    server = start()
    for command in (
        commands.SetPolicy("sejf"),
        commands.SetDial(2),
        commands.HoldTenant("b", True),
    ):
        server.send(command)
    stop_server(server)
    assert controls_after_restart() == ("sejf", 2)
    assert controls_after_restart(flags=frozenset({"policy"})) == ("boost", 2)
    config.write_text('[server]\npolicy = "fifo"\n')
    assert controls_after_restart(settings={"policy": "fifo"}) == ("fifo", 2)
    assert start().service.controls.held_tenants == ("b",)


def test_choices_of_format_1_are_kept_and_damaged_ones_stop_nothing(start, tmp_path):
    (tmp_path / "state").mkdir()
    for data, policy in (((FORMATS / "choices-1.json").read_bytes(), "sejf"), (b"{\xff", "boost")):
        (tmp_path / "state/choices.json").write_bytes(data)
        stop_server(server := start())
        assert server.service.controls.policy == policy


@pytest.mark.terminal
def test_flags_stand_in_the_config_and_serve_logs_each_request_without_its_text(config, tmp_path):
    port = free_port()
    log = tmp_path / "log"
    flags = f'model = "mock"\npredictor = "prompt-length"\nstate-dir = "state"\nport = {port}\n'
    config.write_text(text := f"[server]\n{flags}slots = 2\nmax_tokens = 5\n")

    def ask():
        body = LONG | {"messages": [{"role": "user", "content": "zebra"}]}
        return httpx.post(f"http://127.0.0.1:{port}{CHAT}", json=body, trust_env=False)

    def state():
        ran = cli("status", "--state-dir", tmp_path / "state", "--json")
        return not ran.status and ran.json

    command = [*COMMAND, "serve", "--config", config, "--slots", "3"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            until(lambda: is_ready(port) and "has no keys" in log.read_text())
            assert until(state)["slots"] == 3 and "has no keys" in log.read_text()
            id = (answer := ask()).headers["x-request-id"]
            assert answer.json()["usage"]["completion_tokens"] == 5
            config.write_text(text.replace("s = 5", 's = 7\npolicy = "sejf"\nkv_tokens = 999'))
            until(lambda: state()["policy"] == "sejf")
            assert ask().json()["usage"]["completion_tokens"] == 7
            assert "kv_tokens: restart" in state()["problems"]["config"]
            assert "policy sejf" in cli("status", "--state-dir", tmp_path / "state").out
        finally:
            process.terminate()
    assert re.search(f"#1 {id} local completed .* output=5", log.read_text())
    assert "zebra" not in log.read_text()
    assert "No InferQueue is running" in cli("status", "--state-dir", tmp_path / "state").err


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("slot = 2", "`slots`?"),
        ("slots = 2.5", "slots"),
        ("dial = nan", "dial"),
        ("port = []", "one"),
    ],
)
def test_a_wrong_flag_in_the_config_is_named(config, line, named):
    config.write_text(f"[server]\n{line}\n")
    ran = cli("serve", "--config", config)
    assert ran.status == 1 and "team.toml" in ran.err and named in ran.err


def test_revoking_leaves_the_rest_of_the_file_as_it_was(config):
    entries = [f'{{tenant = "{n}", sha256 = "{c * 64}"}}' for n, c in ("aa", "bb", "ac")]
    config.write_text(f"keys = [{', '.join(entries)}]\n")
    assert cli("key", "a", "--revoke", "--id", "cc", "--config", config).status == 0
    assert [k["id"] for k in cli("keys", "--config", config, "--json").json["keys"]] == [
        "a" * 8,
        "b" * 8,
    ]
    config.write_text("share_cache = true\n")
    key(config, "ann"), key(config, "ann")
    config.write_text(config.read_text() + "# Bob's laptop\n")
    key(config, "bob", "--concurrency", 7)
    assert "Revoked 2" in cli("key", "ann", "--revoke", "--config", config).err
    left = tomllib.loads(config.read_text())
    assert left["share_cache"] and len(left["keys"]) == 1 and "# Bob's laptop" in config.read_text()
    assert re.search(r"bob .* 7", cli("keys", "--config", config).out)
    assert "no such key" in cli("key", "ann", "--revoke", "--config", config).err


def test_keys_made_at_once_are_all_kept(config):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: add_key(config, tenant=str(number)), range(16)))
    assert len(load_config(config).keys) == 16


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_leaves_a_config_to_its_owner(config):
    os.chown(config, 1234, 5678)
    config.chmod(0o640)
    for flags in ((), ("--revoke",)):
        key(config, "ann", *flags)
        stat = config.stat()
        assert (stat.st_uid, stat.st_gid, stat.st_mode & 0o777) == (1234, 5678, 0o640)


def test_metrics_are_sound_and_are_confined_to_a_key_of_their_own(start, config):
    ann = key(config, "ann")
    scraper = key(config, "prometheus", "--metrics")
    server = start()

    def figures(secret):
        families = text_string_to_metric_families(http(server, "GET", "/metrics", secret).text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    results = [submit(server.service, "word " * 40, 3).wait() for _ in range(2)]
    endless = submit(server.service, "Go.", 4000, {"ignore_eos": True})
    until(lambda: figures(scraper)["inferqueue_output_tokens_total",] > 20)
    found = figures(scraper)
    prompt = "inferqueue_prompt_tokens_total"
    assert endless.result is None and found[prompt, "pool"] >= results[1].cached_tokens > 30
    sent = 2 * results[0].prompt_tokens + live(server)[0].arrival.prompt_tokens
    assert found[prompt, "pool"] + found[prompt, "computed"] == sent
    pool_tokens = server.service.bus.header.settings.kv_tokens
    assert found["inferqueue_kv_capacity_tokens", "pool"] == pool_tokens
    assert http(server, "GET", "/metrics", ann).status_code == 403
    assert status(server, scraper) == 403


def test_version_names_ours_and_llama_cpps():
    assert re.fullmatch(r"iq-console \d.*\nllama.cpp \w+.*\n", cli("--version").out)


def test_a_typo_in_a_flag_does_not_keep_a_revoked_key_alive(start, config):
    ann = key(config, "ann")
    bob = key(config, "bob")
    server = start()
    server._config_reloader.options = replace(server._config_reloader.options, with_config=lambda _: 1 / 0)
    assert cli("key", "bob", "--revoke", "--config", config).status == 0
    until(lambda: status(server, bob) == 401)
    until(lambda: "but for the keys that it lacks" in health(server).text)
    assert status(server, ann) == 200


def test_another_spelling_of_the_configs_path_opens_nothing(start, servers, config, tmp_path):
    key(config, "ann")
    stop_server(start())
    config.write_text("")
    roundabout = tmp_path / ".." / tmp_path.name / config.name
    assert status(servers(config_file=roundabout, state_dir=tmp_path / "state")) == 401
