"""Finding and fetching models. `repo:quant` is tested against a stand-in hub on loopback."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import COMMAND, MODEL, cli, until

from scheduler.backends.llama import loading
from scheduler.models import gpu, pull
from scheduler.models.shape import Shape

DATA = b"GGUF" + bytes(range(256)) * 8000
FILES = (
    "m-Q4_K_M.gguf",
    "m-IQ4_K_M.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
)
BIG_GPU = gpu.Gpu("NVIDIA Test", 1 << 30, 24 << 30, 0)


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
    server.starts, server.stall = [], threading.Event()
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


def test_the_default_model_needs_a_gpu_with_room_and_a_build_that_uses_it():
    small = gpu.Gpu("NVIDIA Test", 0, 4 << 30, 0)
    cases = ((BIG_GPU, True), (BIG_GPU, False), (small, True), (None, False))
    assert [pull.default_model(*case) for case in cases] == [pull.GPU_DEFAULT] + [
        pull.STARTERS[1]
    ] * 3


def test_a_gpu_that_the_build_cannot_use_is_said_loudly(gguf, monkeypatch):
    monkeypatch.setattr(loading, "find_gpu", lambda: BIG_GPU)
    monkeypatch.setattr(loading.library, "offloads", lambda: False)
    info = loading.load(gguf, sequences=1, kv_tokens=256).info
    assert (info.device, info.gpu_layers) == ("CPU", 0)
    assert "GPU NOT USED" in info.warning and "GGML_CUDA=on" in info.warning


def test_llama_8b_takes_128_kib_a_token_and_is_offloaded_as_far_as_it_fits():
    keys = {
        "block_count": 32,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
        "embedding_length": 4096,
    }
    shape = Shape.of(
        ({f"llama.{k}": v for k, v in keys.items()} | {"general.architecture": "llama"}).get,
        4_900_000_000,
    )
    assert shape.kv_bytes_per_token() == 128 << 10
    assert [shape.layers_that_fit(gib << 30, 16384, "f16") for gib in (1, 4, 24)] == [0, 15, 33]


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
