"""`--ollama-store` serves all of a folder that is laid out like Ollama's store, and follows it."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from helpers import CHAT, cli, events_of, http, phases, until, user
from ollama_stores import add_to_store

from benchmarks.synthetic_models import architectures
from benchmarks.synthetic_models.gguf_writer import write_gguf
from iq_console.config.config_file import Config, ModelEntry
from iq_console.server.models_to_serve import build_model_specs
from iq_console.server.ollama_store_models import StoreWatcher
from iq_console.server.options import ServerOptions
from iq_console.server.parent_process.descriptor_channel import DescriptorChannel, socket_pair
from iq_console.server.restart import messages as msg
from iq_console.server.restart.new_server import Predecessor
from scheduler.backends.engine_factory import EngineOptions
from scheduler.core import events as ev
from scheduler.errors import InferQueueError, ModelError
from scheduler.models.sizing.split_kv_budget import MemoryEstimate
from scheduler.serving.registry.catalog_builder import CatalogBuilder
from scheduler.serving.registry.fetch_and_size_model import AvailableMemory, ModelOpener
from scheduler.serving.worker import background_model_loader, worker


class Store:
    """A store in which each model is newer than those that were added before it."""

    def __init__(self, root):
        self.root = root
        self._count = 0

    def add(self, name, **blobs):
        manifest = add_to_store(self.root, f"registry.ollama.ai/library/{name}/latest", **blobs)
        self._count += 1
        os.utime(manifest, (self._count, self._count))
        return manifest

    def weights(self, layers=1):
        path = self.root.with_name("tiny.gguf")
        architectures.write_random_model(path, architectures.full_attention(layers))
        return path.read_bytes()

    def specs(self, *flags, engine=None, **entries):
        engine = engine or EngineOptions(threads=1, kv_tokens=512, slots=2)
        return build_model_specs(flags, engine, Config(models=entries), None, (), str(self.root))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Store(tmp_path / "store")


@pytest.fixture
def no_trial_process(monkeypatch):
    """Has models tried in this process, since starting another takes most of a test's time."""

    class InThisProcess:
        def call(self, function):
            return function()

        def close(self):
            pass

    monkeypatch.setattr("scheduler.serving.registry.catalog_builder.EngineProcesses", InThisProcess)


def errors_of(specs):
    return {spec.label: spec.store_entry.error for spec in specs if spec.store_entry.error}


def test_listed_models_come_first_and_keep_their_names(store):
    store.add("large", model=b"GGUF" * 9)
    store.add("small", model=b"GGUF")
    store.add("copy", model=b"GGUF")
    store.add("shadowed", model=b"GGUF" * 2)
    (store.root / "manifests/registry.ollama.ai/library/small/.DS_Store").touch()
    (store.root / "blobs" / f"sha256-{'0' * 64}-partial").touch()
    names = [spec.label.removesuffix(":latest") for spec in store.specs()]
    assert names == ["small", "copy", "shadowed", "large"]
    entries = {
        "small": ModelEntry(pinned=True, aliases=("copy",)),
        "shadowed": ModelEntry(source="/m.gguf"),
    }
    large, small, shadowed = store.specs("large", **entries)
    assert (large.label, large.can_wait, small.pinned) == ("large:latest", False, True)
    assert str(store.root) in small.engine.model and shadowed.engine.model == "/m.gguf"


def test_a_model_that_cannot_be_served_is_left_out_with_its_reason(store):
    store.add("cloud")
    store.add("tuned", model=b"GGUF", adapter=b"x")
    store.add("damaged", model=b"GGUF").write_text("")
    for number in range(65):
        store.add(f"m{number}", model=b"GGUF%d" % number)
    errors = errors_of(store.specs("m0", typo=ModelEntry()))
    for name, reason in {
        "cloud:latest": "cloud",
        "tuned:latest": "LoRA",
        "damaged:latest": "is damaged",
        "typo": "has no typo:latest",
        "m1:latest": "At most 64",
    }.items():
        assert reason in errors[name]
    assert not {"m0:latest", "m64:latest"} & errors.keys()


def test_a_store_without_models_says_why(store, monkeypatch):
    def refuse(path):
        raise PermissionError

    ran = cli("serve", "--no-api", "--ollama-store", store.root)
    assert ran.status == 1 and f"no models in {store.root}" in ran.err
    with pytest.raises(InferQueueError, match="Name it with --model"):
        store.specs(engine=EngineOptions(draft="x"))
    with pytest.raises(InferQueueError, match="mock"):
        store.specs("mock")
    monkeypatch.setattr(os, "listdir", refuse)  # The tests may run as root, who can read anything.
    assert "the group `ollama`" in errors_of(store.specs())["Ollama's store"]


@pytest.mark.model
def test_a_start_waits_for_one_chat_model_and_a_requested_one_is_opened_next(
    store, monkeypatch, no_trial_process
):
    def build():
        return [model.name for model in builder.build(store.specs(), None).models]

    monkeypatch.setattr("scheduler.serving.registry.opening_queue._OPENING_S", 0.0)
    store.add("junk", model=b"GGUF\x03\0\0\0" + bytes(16))
    for layers, name in enumerate("abc", start=1):
        store.add(name, model=store.weights(layers))
    builder = CatalogBuilder()
    catalog = builder.build(store.specs(), None)
    assert "only its own engine" in catalog.left_out["junk:latest"] and builder.check_files()
    with pytest.raises(ModelError, match="still being opened"):
        catalog.find("c")
    assert build() == ["a:latest", "c:latest"]
    monkeypatch.setattr("scheduler.serving.registry.opening_queue._OPENING_S", 60.0)
    assert build() == ["a:latest", "b:latest", "c:latest"] and not builder.check_files()

    monkeypatch.setattr("scheduler.serving.registry.fetch_and_size_model._MAX_WEIGHTS_SHARE", 0)
    with pytest.raises(InferQueueError, match="Pull a smaller quantization"):
        CatalogBuilder().build(store.specs("a")[:1], None)


@pytest.mark.model
def test_no_model_is_lost_while_the_store_is_away(store, tmp_path, no_trial_process):
    store.add("a", model=store.weights(1))
    builder = CatalogBuilder()
    [first] = builder.build(store.specs(), None).models
    store.add("b", model=store.weights(2))
    specs = store.specs()
    builder.build(specs, None)
    watcher = StoreWatcher(str(store.root))
    until(watcher.has_changed)

    store.root.rename(tmp_path / "away")
    until(lambda: watcher.has_changed() or watcher.is_away)
    assert watcher.is_away and builder.check_files() and first.files.changed
    assert builder.build(specs, None).names == ["a:latest", "b:latest"]
    (tmp_path / "away").rename(store.root)
    assert builder.check_files()
    kept, opened = builder.build(specs, None).models
    assert (kept.version, opened.name) == (first.version, "b:latest")


@pytest.mark.model
def test_the_first_model_leaves_gpu_memory_for_those_that_wait(
    store, monkeypatch, no_trial_process
):
    monkeypatch.setattr("scheduler.serving.registry.opening_queue._OPENING_S", 0.0)
    estimate = MemoryEstimate(1 << 20, 1 << 16, 1 << 20, is_fixed=False)
    monkeypatch.setattr(ModelOpener, "_estimate_memory", lambda *_: (estimate, 4096, 2))
    for layers, name in enumerate("ab", start=1):
        store.add(name, model=store.weights(layers))
    builder = CatalogBuilder(survey=AvailableMemory(1 << 30, 1 << 30))
    [first] = builder.build(store.specs(engine=EngineOptions()), None).models
    assert first.memory.is_fixed and first.settings.size_bytes == pytest.approx(1 << 29, rel=0.05)


@pytest.mark.model
def test_a_restart_checks_and_opens_only_the_models_in_use(store, tmp_path):
    store.add("junk", model=b"GGUF")
    store.add("idle", model=store.weights(1))
    store.add("busy", model=store.weights(2))
    options = ServerOptions(host="box", port=1, state_dir=tmp_path)
    old_end, new_end = socket_pair()
    old = DescriptorChannel(old_end, msg.ToOldServer)
    in_use = ("busy:latest", "removed:latest")
    old.send(msg.Hello(msg.FORMAT, bytes(tmp_path), "box", 1, in_use, b"", in_use))
    with closing(old), closing(Predecessor(new_end)) as predecessor:
        specs = predecessor.check(options, store.specs())
        assert [spec.label for spec in specs if not spec.can_wait] == ["busy:latest"]
        assert list(old.receive()[0].content_ids) == ["busy:latest"]
        shutil.rmtree(store.root)
        with pytest.raises(InferQueueError, match="No model can be served"):
            predecessor.check(options, store.specs())


@pytest.mark.model
def test_doctor_outlives_a_model_on_which_llama_cpp_aborts(store, tmp_path):
    repeated_token = [*architectures.VOCABULARY, architectures.VOCABULARY[-1]]
    path = write_gguf(tmp_path / "bad.gguf", "llama", {}, {}, repeated_token)
    store.add("bad", model=path.read_bytes())
    ran = cli("doctor", "--ollama-store", store.root, "--port", 0)
    assert ran.status == 1 and "bad:latest: Reading the model ended its process" in ran.out


@pytest.mark.model
def test_the_server_follows_the_store(store, servers, monkeypatch, no_predictor, no_trial_process):
    def load_model(replica, model, *arguments, **options):
        if model.name == "broken:latest":
            raise InferQueueError("It cannot run.")
        return background_model_loader.load_model(replica, model, *arguments, **options)

    def listed():
        return [model["name"] for model in http(server, "GET", "/api/tags").json()["models"]]

    def ask(name):
        return http(server, "POST", CHAT, json={"model": name, "messages": user("Hi")})

    def system_of(name):
        return http(server, "POST", "/api/show", json={"model": name}).json().get("system")

    monkeypatch.setattr("iq_console.server.lifecycle._HOUSEKEEPING_INTERVAL_S", 0.02)
    monkeypatch.setattr(worker, "load_model", load_model)
    broken = store.add("broken", model=store.weights(1))
    weights = store.weights(2)
    first = store.add("a", model=weights, system=b"One")
    server = servers(model=None, ollama_store=str(store.root), kv_tokens=512, max_output_tokens=2)
    assert listed() == ["a:latest"] and server.service.health == "ok"
    assert "broken:latest is left out. It cannot run." in str(events_of(server.service, ev.Log))
    assert [ask(name).status_code for name in ("a", "broken", "other")] == [200, 404, 404]

    version = server.service.catalog.find("a").version
    store.add("a", model=weights, system=b"Two")
    until(lambda: system_of("a") == "Two")
    assert server.service.catalog.find("a").version == version  # It was not loaded again.

    # The model is removed with its weights while a request for it waits.
    server.service.set_controls(held=True)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, "a")
        until(lambda: phases(server))
        first.unlink()
        server.service.catalog.find("a").files.paths[0].resolve().unlink()
        until(lambda: not listed())
        server.service.set_controls(held=False)
        assert reply.result().status_code == 200
    assert ask("a").status_code == 404
    broken.unlink()
    until(lambda: "There are no models" in server.service.bus.request_log.statuses["store"].text)
    until(lambda: not server.service.model_instances())
    server.service.set_controls(dial=0.5)  # This has the queue ranked again, with no model left.

    store.add("b", model=store.weights(3))
    until(listed)
    assert ask("b").status_code == 200 and server.service.health == "ok"
