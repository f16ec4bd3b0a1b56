"""Fixtures that all the tests share, and the hook that runs the tests marked `isolated`."""

import gc
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # This is for torch, and not for llama.cpp.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # Several test files share the cores.
os.environ.pop("INFERQUEUE_DB", None)
os.environ.pop("INFERQUEUE_UPSTREAM_KEY", None)
# A server that is given no model looks for Ollama, unless this names another machine.
os.environ["OLLAMA_HOST"] = "ollama.invalid"
gc.set_threshold(20_000, 20, 100)  # A server sets the same thresholds.

import pytest
import typer.main
from helpers import MODEL, cli, client_of, free_port, start_server, start_service, stop_server

from benchmarks.harness import network_namespaces
from iq_console.config.config_file import load_config
from scheduler.models.sources.pull import pull
from scheduler.serving.service import Service

# Each httpx client would read every certificate again, which takes longer than most requests.
ssl.create_default_context = cache(ssl.create_default_context)
# Typer would build the whole command tree again for each in-process run of the CLI.
typer.main.get_command = cache(typer.main.get_command)

# A test that uses one of these fixtures gets its marker.
_MARKERS = {
    "gguf": "model",
    "scripted": "model",
    "llama_server": "model",
    "ollama_server": "isolated",
    "postgres": "postgres",
    "servers": "slow",
}


def pytest_collection_modifyitems(items):
    # The Ray tests take longest, so they start first, or the other workers would wait for them.
    items.sort(key=lambda item: item.path.parent.name != "cluster")
    for item in items:
        for fixture, marker in _MARKERS.items():
            if fixture in item.fixturenames:
                item.add_marker(marker)
        if item.get_closest_marker("isolated") and not network_namespaces.is_isolated():
            item.add_marker(pytest.mark.timeout(0))  # Each has its limit in the isolated run.


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Takes the result of a test marked `isolated` from a run in a namespace with no route out."""
    if not pyfuncitem.get_closest_marker("isolated") or network_namespaces.is_isolated():
        return None
    assert network_namespaces.ISOLATED_ENV_VAR not in os.environ, (
        "the namespace has more than loopback"
    )
    why = network_namespaces.why_unavailable()
    if why:
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"No network namespace: {why}")
    isolated_tests = tuple(
        item.nodeid
        for item in pyfuncitem.session.items
        if item.path == pyfuncitem.path and item.get_closest_marker("isolated")
    )
    output = _run_isolated(isolated_tests, pyfuncitem.config.rootpath)
    assert f"PASSED {pyfuncitem.nodeid}" in output.splitlines(), output
    return True


@cache
def _run_isolated(node_ids, root):
    """Runs a file's isolated tests together, since each start of pytest takes seconds."""
    command = [sys.executable, "-m", "pytest", "-q", "-rp", "-p", "no:cacheprovider", *node_ids]
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    with tempfile.TemporaryDirectory() as folder:
        ran = subprocess.run(
            [*network_namespaces.ISOLATE_COMMAND, *command],
            cwd=root,
            env=environment | {"TMPDIR": folder},
            capture_output=True,
            text=True,
            check=False,
        )
    return ran.stdout + ran.stderr


@pytest.fixture(autouse=True)
def _own_state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))


@pytest.fixture(scope="session")
def gguf():
    return pull(MODEL)


@pytest.fixture
def servers(tmp_path):
    """Starts servers in this process, on the mock unless told otherwise, and stops them."""
    started = []

    def start(**options):
        options.setdefault("state_dir", tmp_path / f"state{len(started)}")
        started.append(start_server(**options))
        return started[-1]

    yield start
    for server in started:
        stop_server(server)


@pytest.fixture
def no_predictor(monkeypatch):
    """Keep the servers that a test starts from starting their length predictor's process.

    That process takes most of a small server's start-up time, and only affects the queue's order.
    """
    monkeypatch.setattr(Service, "start_predictor", lambda service, setup, **_: None)


@pytest.fixture
def services():
    """Starts services, without a server around them, and closes them."""
    started = []

    def start(model, **options):
        started.append(start_service(model, **options))
        return started[-1]

    yield start
    for service in started:
        service.close()


@pytest.fixture
def keyed(tmp_path, servers):
    """Starts a server with keys, and returns it with their secrets."""

    def start(keys, extra="", **options):
        path = tmp_path / "config.toml"
        path.write_text(extra)
        secrets = [
            cli("key", tenant, "--config", path, *flags).out.strip() for tenant, *flags in keys
        ]
        return servers(config=load_config(path), **options), *secrets

    return start


@pytest.fixture(scope="module")
def server(gguf, tmp_path_factory):
    """A server on the real 135M model, which a file's tests share."""
    server = start_server(
        model=str(gguf),
        kv_tokens=1024,
        max_output_tokens=120,
        state_dir=tmp_path_factory.mktemp("api"),
    )
    yield server
    stop_server(server)


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    from tiny_models.scripted_qwen import write_scripted

    folder = tmp_path_factory.mktemp("scripted")
    model = write_scripted(folder / "scripted.gguf")
    server = start_server(model=str(model), threads=1, state_dir=folder / "state")
    yield server
    stop_server(server)


@pytest.fixture
def stand_ins():
    """Starts stand-ins for "vLLM", "SGLang" or an "other" server, and stops them."""
    from upstreams.stand_in_kinds import STAND_INS

    started = []

    def start(kind="vLLM", **options):
        # A port from the kernel could go to another connection while the stand-in is stopped.
        options.setdefault("port", free_port() if "PYTEST_XDIST_WORKER" in os.environ else 0)
        started.append(STAND_INS[kind](**options).start())
        return started[-1]

    yield start
    for stand_in in started:
        stand_in.stop()


@pytest.fixture(scope="session")
def llama_server(tmp_path_factory):
    """The real llama-server, with two slots and the model "tiny". Leave it running and idle."""
    from upstreams.real_servers import start_llama_server

    server = start_llama_server(tmp_path_factory.mktemp("llama-server"))
    yield server
    server.stop()


@pytest.fixture(scope="session")
def ollama_server(tmp_path_factory):
    """The real Ollama, with two slots and the model "tiny:latest". Leave it running and idle."""
    from upstreams.real_servers import start_ollama

    if not network_namespaces.is_isolated():  # Fixtures also run outside the namespace.
        yield None
        return
    server = start_ollama(tmp_path_factory.mktemp("ollama"))
    yield server
    server.stop()


class Postgres:
    """A throwaway PostgreSQL server on loopback, with its data in a temporary folder."""

    def __init__(self, folder):
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
        assert found[-1], "PostgreSQL is missing. Run scripts/install-test-programs.sh."
        self._bin = Path(found[-1]).parent
        self._folder = folder
        self._databases = 0
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        self.port = free_port()
        self.password = "hush-hush-9"
        (folder / "password").write_text(self.password)
        if self._user:
            shutil.chown(folder, self._user)
        self._run(
            "initdb", "-U", "iq", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "-N"
        )

    def _run(self, program, *words):
        command = [self._bin / program, "-D", "data", *words]
        subprocess.run(
            command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL
        )

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync=off"
        self._run("pg_ctl", "-w", "-l", "log", "-o", options, "start")

    def stop(self):
        self._run("pg_ctl", "-w", "-m", "fast", "stop")

    def url(self, database):
        return f"postgresql://iq:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        import psycopg

        self._databases += 1
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE test{self._databases}")
        return self.url(f"test{self._databases}")


@pytest.fixture(scope="session")
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder))
        server.start()
        yield server
        server.stop()
