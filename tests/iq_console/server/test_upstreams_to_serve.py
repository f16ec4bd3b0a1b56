"""Which models `--upstream` and the config's `upstream` serve, and with which keys."""

import os
import pty
import subprocess
import sys

import httpx
import pytest
from helpers import COMMAND, cli, free_port, is_ready, until, user

from iq_console.cli.server import first_run
from iq_console.config.config_file import parse_config
from iq_console.server.options import ServerOptions
from iq_console.server.startup_checks import check_options, wait_for_upstream_models
from scheduler.backends.estimating_codec import estimate_tokens
from scheduler.backends.interface import EngineOptions
from scheduler.errors import InferQueueError
from scheduler.serving.registry.catalog_builder import CatalogBuilder
from scheduler.upstream.address import parse_upstream_url
from scheduler.upstream.server_info import UpstreamInfo, UpstreamModel

SECRET = "sk-hush"
# As a `sitecustomize`, this fails and notes each process's import of what an upstream does without.
WITHOUT_LLAMA_CPP = """
import pathlib, sys

class Missing:
    def find_spec(self, name, *_):
        if name in ("llama_cpp", "ray", "torch"):
            pathlib.Path(__file__).with_name(f"imported-{name}").touch()
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Missing())
"""


@pytest.fixture
def options_for(tmp_path):
    def options_for(*urls, config="", **options):
        path = tmp_path / "team.toml"
        return ServerOptions(
            state_dir=tmp_path / "state",
            engine=EngineOptions(slots=128, auto_slots=True),
            upstream_urls=urls,
            config=parse_config(config, path),
            config_file=path,
            **options,
        )

    return options_for


def catalog_of(options, warnings=None):
    warn = (warnings if warnings is not None else []).append
    return CatalogBuilder().build(check_options(options, warn).model_specs, None)


def urls_by_model(catalog):
    return {model.name: [one.url for one in model.upstreams] for model in catalog.models}


def test_estimated_tokens_keep_prefixes_and_are_never_negative():
    text = "Grüße, 世界! \ud800" * 4
    start, whole = estimate_tokens(text), estimate_tokens(text + "more text")
    assert whole[: len(start)] == start and len(whole) == len(start) + 3 and min(whole) >= 0


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("http://gpu:8000/v1/", "http://gpu:8000"),
        ("gpu/api/v1/chat/completions", "http://gpu/api"),
        ("127.0.0.1:11434/api/tags", "http://127.0.0.1:11434"),
        ("HTTPS://[::1]/Team/v1", "https://[::1]/Team"),
        *((bad, None) for bad in ("", "11434", "ftp://gpu", "gpu:70000", "http://a b", "a..b")),
    ],
)
def test_a_url_is_reduced_to_its_root_or_refused(typed, url):
    if url:
        assert parse_upstream_url(typed, "--upstream") == url
    else:
        with pytest.raises(InferQueueError, match="such as http"):
            parse_upstream_url(typed, "--upstream")


def test_upstreams_that_list_one_name_are_its_replicas(stand_ins, options_for):
    one = stand_ins("vLLM", models=["a", "b"], context_tokens=999)
    two = stand_ins("other", models=["B:latest", "mock"])
    options = options_for(one.url, two.url + "/v1", one.url)
    catalog = catalog_of(options)
    assert urls_by_model(catalog) == {"a": [one.url], "b": [one.url, two.url], "mock": [two.url]}
    b = catalog.find("b", "embeds")  # The upstream decides what its model can do.
    assert (b.context_tokens, b.settings.slots, b.source) == (999, 1024, "real")
    assert b.model_on(options.upstream_watcher.infos[two.url]).name == "B:latest"
    assert not catalog.local_models and catalog.find("", "reranks").name == "a"
    with pytest.raises(InferQueueError, match="no model 'c'"):
        catalog.find("c", "embeds")


def test_flags_and_entries_choose_rename_and_mix_with_a_local_model(stand_ins, options_for):
    many = stand_ins("vLLM", models=["a", "b", "c", "d"])
    single = stand_ins("other", models=["weights.gguf"])
    down = f"http://127.0.0.1:{free_port()}"
    config = f"""
        [models.chat]
        upstream = ["{single.url}", "{many.url}", "{down}"]
        slots = 300
        temperature = 0
        [models.typo]
        upstream = "{many.url}"
        source = "e"
        [models.d]
        aliases = ["dee"]
    """
    warnings = []
    options = options_for(many.url, config=config, models=("c", "a=mock", "bee=b"))
    catalog = catalog_of(options, warnings)
    assert urls_by_model(catalog) == {
        "c": [many.url],
        "a": [],
        "bee": [many.url],
        "chat": [single.url, down],
        "d": [many.url],
    }
    assert catalog.find().name == "c" and catalog.find("dee").name == "d"
    chat = catalog.find("chat")
    assert chat.model_on(options.upstream_watcher.infos[single.url]).name == "weights.gguf"
    assert (chat.settings.slots, chat.settings.auto_slots) == (300, False)
    assert "ignored" in chat.codec.card.notices[0]
    assert any("no model e." in line and "a, b, c, d" in line for line in warnings)


def test_an_unknown_name_is_the_upstreams_and_no_other_model_answers_for_it(stand_ins, options_for):
    upstream = stand_ins("SGLang", models=["a"])  # It would answer for any name.
    options = options_for(upstream.url, models=("Org/typo", "one=a", "two=a", "x=lost.gguf"))
    warnings = []
    specs = check_options(options, warnings.append).model_specs
    assert [bool(spec.upstreams) for spec in specs] == [True, True, True, False]
    assert "no model Org/typo." in warnings[0] and "one and two are one model" in warnings[1]
    with pytest.raises(InferQueueError, match="no model 'b'"):
        catalog_of(options_for(upstream.url, models=("b",))).find("b")
    only_entry = f'[models.b]\nupstream = "{upstream.url}"\nsource = "b"'
    with pytest.raises(InferQueueError, match="one of: a"):
        catalog_of(options_for(config=only_entry))
    proxy = stand_ins("other")
    catalog = catalog_of(options_for(upstream.url, proxy.url, models=("b",)))
    assert urls_by_model(catalog)["b"] == [proxy.url]


def test_a_removed_model_is_not_replaced_by_the_upstreams_only_other(stand_ins, options_for):
    upstream = stand_ins("vLLM", models=["a", "b"])
    options = options_for(config=f'[models.a]\nupstream = "{upstream.url}"')
    assert catalog_of(options).has_model("a")
    upstream.models = ["b"]
    with pytest.raises(InferQueueError, match="no model a"):
        catalog_of(options)


def test_only_an_upstream_may_have_over_128_slots(options_for):
    with pytest.raises(InferQueueError, match="from 1 to 128"):
        catalog_of(options_for(config='[models.a]\nsource = "mock"\nslots = 129'))


def test_each_upstream_gets_its_own_key(options_for, tmp_path, monkeypatch):
    (tmp_path / "key").write_text("from-file\n")
    config = """
        [server]
        upstream_key = "from-server"
        [models.a]
        upstream = "a"
        upstream_key_file = "key"
        [models.b]
        upstream = "b"
        upstream_key = ""
    """

    def keys(**options):
        upstreams = options_for("a", "c", config=config, **options).upstreams
        assert "from-" not in repr(upstreams)
        return {address.name: address.key for address in upstreams.addresses}

    assert keys() == {"a": "from-file", "b": "", "c": "from-server"}
    monkeypatch.setenv("INFERQUEUE_UPSTREAM_KEY", "from-environment")
    assert keys()["c"] == "from-environment"
    assert keys(upstream_key_file=tmp_path / "key")["c"] == "from-file"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'[models.a]\nupstream = "http://me:{SECRET}@localhost:1"', "no user, password"),
        (f'[models.a]\nupstream = "localhost:1/?key={SECRET}"', "no user, password"),
        (f'[models.a]\nupstream = "localhost:1"\nupstream_key = "{SECRET}\\nx"', "one line"),
        (f'[models.a]\nsource = "mock"\nupstream_key = "{SECRET}"', "Give its `upstream`"),
        (f'[models.a]\nupstream = "localhost:1"\napi_key = "{SECRET}"', "`upstream_key`?"),
        ("[models.a]\nupstream = []", "a list of URLs"),
    ],
)
def test_a_mistake_is_named_without_the_key(options_for, text, cause):
    with pytest.raises(InferQueueError) as raised:
        _ = options_for(config=text).upstreams
    assert cause in str(raised.value) and SECRET not in str(raised.value)


def test_the_start_waits_for_a_loading_upstream_and_not_for_a_missing_one(
    stand_ins, options_for, monkeypatch
):
    monkeypatch.setattr("iq_console.server.upstream_watcher._WAIT_FOR_PORT_S", 0.0)
    monkeypatch.setattr("iq_console.server.upstream_watcher._RETRY_AFTER_S", 0.0)
    upstream = stand_ins("vLLM", loading=True)

    def start():
        options = options_for(upstream.url)
        assert check_options(options, lambda _: None).model_specs == []
        end_load = lambda _: setattr(upstream, "loading", False)  # noqa: E731
        return wait_for_upstream_models(options, end_load, forever=False)

    assert [spec.label for spec in start()] == ["tiny"]
    upstream.key = SECRET
    with pytest.raises(InferQueueError, match="wants an API key"):
        start()
    upstream.stop()
    with pytest.raises(InferQueueError, match="cannot be reached"):
        start()


def test_no_model_answers_for_one_that_an_absent_upstream_may_have(stand_ins, options_for):
    present, absent = stand_ins("vLLM"), stand_ins("vLLM", loading=True)
    assert catalog_of(options_for(present.url)).find("big").name == "tiny"
    with pytest.raises(InferQueueError, match="no model 'big'"):
        catalog_of(options_for(present.url, absent.url)).find("big")


@pytest.mark.parametrize(
    ("host", "typed", "flags"),
    [
        ("0.0.0.0", "\n", ["--upstream", "http://127.0.0.1:11434"]),
        ("localhost:7", "what\n1\n", ["--upstream", "http://localhost:7"]),
        ("http://[::1]:7/", "2\n", ["--ollama-store", "auto"]),
        ("", "3\n", []),
        ("gpu-box:11434", "1\n", []),
    ],
)
def test_a_running_ollama_is_offered_on_this_machine_only(
    options_for, monkeypatch, host, typed, flags
):
    """The probe is replaced, since no test may reach this machine's own Ollama."""
    ollama = UpstreamInfo(kind="Ollama", models=(UpstreamModel(name="a"),))
    monkeypatch.setattr("scheduler.upstream.probe.probe_blocking", lambda _: ollama)
    monkeypatch.setenv("OLLAMA_HOST", host)
    added = []
    monkeypatch.setattr(os, "execv", lambda _, words: added.extend(words[len(sys.orig_argv) :]))
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keys.write(typed.encode())
        first_run.offer_running_ollama(options_for(models=("mock",)), can_ask=True)
        assert not added
        first_run.offer_running_ollama(options_for(), can_ask=True)
    assert added == flags


@pytest.mark.slow
def test_serve_follows_an_upstreams_models_and_key_without_llama_cpp(stand_ins, tmp_path, config):
    upstream = stand_ins("vLLM", key=SECRET)
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LLAMA_CPP)
    (tmp_path / "key").write_text(SECRET)
    text = f'[server]\nupstream = "{upstream.url}"\nupstream_key_file = "key"\nstate_dir = "s"\n'
    config.write_text(text)
    port = free_port()
    flags = ["--config", str(config), "--port", str(port), "--predictor", "prompt-length"]
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", trust_env=False, timeout=60)
    with (
        client,
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            [*COMMAND, "serve", *flags, "--kv-tokens", "8", "--gpu-layers", "99"],
            stderr=log,
            env=os.environ | {"PYTHONPATH": paths},
        ) as process,
    ):
        try:
            until(lambda: is_ready(port))
            assert "A cache salt keeps" in cli("doctor", *flags[:4]).out
            assert "loads and unloads its own" in cli("unload", "tiny", *flags[:2]).err

            upstream.key, upstream.models = SECRET + "2", ["new"]
            (tmp_path / "key").write_text(upstream.key)
            config.touch()
            until(lambda: [one["id"] for one in client.get("models").json()["data"]] == ["new"])
            body = {"model": "new", "messages": user("a prompt of well over eight tokens " * 9)}
            assert client.post("chat/completions", json=body).status_code == 200
        finally:
            process.terminate()
    assert process.returncode == 0 and not list(tmp_path.glob("imported-*"))
    written = [tmp_path / "log", *(tmp_path / "s" / "recordings").iterdir()]
    assert not any(SECRET in path.read_text() for path in written)
