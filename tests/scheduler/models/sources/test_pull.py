"""Finding and fetching models. `repo:quant` is tested against a stand-in hub on loopback."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import COMMAND, FRANCE, GREEDY, MODEL, cli, client_of, until

from benchmarks.synthetic_models import architectures

DATA = b"GGUF" + bytes(range(256)) * 8000
FILES = (
    "m-Q4_K_M.gguf",
    "m-IQ4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q5_K_XL.gguf",
    "mtp-Q4_K_M.gguf",
    "mtp-m-Q8_0.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
)


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _head(self, status, length):
        self.send_response(status)
        self.send_header("ETag", f'"{hashlib.sha256(DATA).hexdigest()}"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def do_HEAD(self):
        self._head(200, len(DATA))

    def do_GET(self):
        if self.path.startswith("/api/"):
            body = json.dumps(
                [{"type": "file", "path": name, "size": len(DATA), "oid": "0"} for name in FILES]
            ).encode()
            self._head(200 if "/acme/m/" in self.path else 404, len(body))
            self.wfile.write(body)
            return
        start = int(self.headers["Range"][6:-1])
        self.server.starts.append(start)
        self._head(206, len(DATA) - start)
        if self.server.stall.is_set():
            self.wfile.write(DATA[start:])
        else:
            self.wfile.write(DATA[start : len(DATA) // 2])
            self.server.stall.wait(60)


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.starts = []
    server.stall = threading.Event()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    server.env = os.environ | {
        "HF_ENDPOINT": endpoint,
        "XDG_CACHE_HOME": str(tmp_path),
        "NO_PROXY": "127.0.0.1",
    }
    server.env.pop("HF_HUB_OFFLINE", None)
    server.pull = lambda name: subprocess.run(
        [*COMMAND, "pull", name], env=server.env, capture_output=True, text=True
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.stall.set()
    server.shutdown()
    server.server_close()


def test_a_killed_download_resumes_and_is_then_cached(hub, tmp_path):
    process = subprocess.Popen(
        [*COMMAND, "pull", "acme/m:q4_k_m"], env=hub.env, stderr=subprocess.DEVNULL
    )
    until(lambda: any(part.stat().st_size > 500_000 for part in tmp_path.rglob("*.part")))
    process.kill()
    process.wait()
    hub.stall.set()
    for _ in range(2):
        path = Path(hub.pull("acme/m:q4_k_m").stdout.splitlines()[-1])
        assert (path.name, path.read_bytes()) == (FILES[0], DATA)
    assert len(hub.starts) == 2 and hub.starts[1] > 500_000


def test_shards_are_all_fetched_and_a_wrong_name_is_explained(hub):
    hub.stall.set()
    path = Path(hub.pull("acme/m:Q8_0").stdout.strip())
    assert "00001-of" in path.name and len(list(path.parent.glob("*.gguf"))) == 2
    assert "It has: m-Q4_K_M.gguf" in hub.pull("acme/m:Q2_K").stderr
    missing = hub.pull("acme/other:Q8_0")
    assert (
        missing.returncode == 1
        and "Cannot fetch" in missing.stderr
        and "Traceback" not in missing.stderr
    )


def test_a_quant_names_the_model_and_not_its_neighbours(hub):
    hub.stall.set()
    for _ in range(2):  # the second time, from the cache
        for quant in ("UD-Q4_K_M", "Q4_K_M"):
            assert Path(hub.pull(f"acme/m:{quant}").stdout.strip()).name == f"m-{quant}.gguf"
    assert hub.pull("acme/m:Q5_K_XL").stdout.strip().endswith("m-UD-Q5_K_XL.gguf")


def test_pull_prints_a_starters_path(gguf):
    assert cli("pull", MODEL).out.splitlines()[-1] == str(gguf)


def test_a_missing_or_corrupt_model_is_named(gguf, tmp_path):
    (tmp_path / "junk.gguf").write_text("<html>")
    (tmp_path / "cut.gguf").write_bytes(gguf.read_bytes()[:5_000_000])
    for name, cause in (
        ("none.gguf", "No model file"),
        ("junk.gguf", "not a GGUF"),
        ("cut.gguf", "corrupt"),
    ):
        ran = cli("serve", "--no-api", "--model", tmp_path / name)
        assert ran.status == 1 and cause in ran.err and name in ran.err


def test_a_model_that_is_overwritten_in_place_goes_on_serving(tmp_path, servers):
    path = architectures.write_random_model(tmp_path / "m.gguf", architectures.full_attention())
    client = client_of(servers(model=str(path), threads=1))
    request = {"messages": FRANCE, "max_tokens": 8, **GREEDY}
    before = client.chat.completions.create(**request).choices
    path.write_bytes(b"")
    assert client.chat.completions.create(**request).choices == before


def test_doctor_passes_a_good_installation_and_gives_fixes(gguf, tmp_path):
    assert cli("doctor", "--model", gguf, "--port", 0, "--json").json["checks"]["model"]["ok"]
    (tmp_path / "file").touch()
    ran = cli(
        "doctor",
        "--model",
        "acme/m:Q4_0",
        "--port",
        0,
        "--state-dir",
        tmp_path / "file/state",
        "--db",
        "nonsense",
    )
    assert ran.status == 1
    for fix in ("iq-console pull", "another --state-dir", "postgresql://"):
        assert fix in ran.out
