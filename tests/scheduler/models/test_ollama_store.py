"""`--model` on a store that is laid out as Ollama's."""

import hashlib
import json

import pytest
from helpers import CHAT, http, user

from scheduler.backends.engines import EngineOptions, open_engine
from scheduler.errors import InferQueueError
from scheduler.models.pull import check_name, pull


@pytest.fixture
def store(tmp_path, monkeypatch):
    def add(name, **layers):
        listed = []
        for kind, data in layers.items():
            digest = hashlib.sha256(data).hexdigest()
            (root / "blobs" / f"sha256-{digest}").write_bytes(data)
            listed.append(
                {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
            )
        (path := root / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
        return path

    ((root := tmp_path / "store") / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(root))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return add


def test_it_is_served_in_place_with_its_modelfile(gguf, store, servers):
    parameters = json.dumps({"temperature": 0.25, "stop": ["."], "num_ctx": 4096}).encode()
    store(
        "ollama.example/library/mario/latest",
        model=gguf.read_bytes(),
        system=b"You are Mario.",
        params=parameters,
    )
    server = servers(model="mario", kv_tokens=512)
    assert pull("ollama:Mario:latest").resolve().parent.name == "blobs"
    assert http(server, "GET", "/api/tags").json()["models"][0]["name"] == "mario:latest"
    assert (
        "You are Mario."
        in http(server, "POST", "/apply-template", json={"messages": user("Hi")}).text
    )
    usual = http(server, "GET", "/props").json()["default_generation_settings"]["params"]
    assert (usual["temperature"], usual["stop"]) == (0.25, ["."])
    reply = http(
        server, "POST", CHAT, json={"messages": user("Tell a story."), "max_tokens": 60}
    ).json()
    assert "." not in reply["choices"][0]["message"]["content"]


def test_names_as_ollama_lists_them(store):
    for path in ("ollama.example/library/a/8b", "ollama.example/me/b/q4", "hub.example/me/c/Q8_0"):
        store(path, model=b"GGUF" + path.encode())
    for name in ("a:8b", "ollama://library/a:8b", "me/b:q4", "hub.example/me/c:q8_0"):
        assert (
            pull(name).read_bytes().endswith(name.rpartition(":")[2].replace("q8", "Q8").encode())
        )
    for name in ("ollama:a", "a", "ollama:../../a"):
        with pytest.raises(InferQueueError, match=r"a:8b, hub.example/me/c:Q8_0, me/b:q4"):
            check_name(name)


@pytest.mark.parametrize(
    ("layers", "why"),
    [
        ({"license": b"x"}, "has no GGUF"),
        ({"model": b"GGUF", "adapter": b"x"}, "LoRA"),
        ({"model": b"GGUF\x03\0\0\0" + bytes(16)}, "cannot load.*only its own engine"),
    ],
)
def test_one_that_cannot_be_served_says_why(store, layers, why):
    store("ollama.example/library/odd/latest", **layers)
    with pytest.raises(InferQueueError, match=why):
        open_engine(EngineOptions(model="odd"))


def test_a_damaged_manifest_is_named(store):
    store("ollama.example/library/odd/latest").write_text('{"layers": [{"digest": "../x"}]}')
    with pytest.raises(InferQueueError, match="is damaged"):
        check_name("odd")
