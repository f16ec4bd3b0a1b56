"""Real clients use InferQueue in front of the real llama-server, which has two slots and a key."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
from helpers import CHAT, cli, health_at, until, user
from upstreams.front import Front, openai_at
from upstreams.real_servers import CONTEXT_TOKENS, start_llama_server

pytestmark = pytest.mark.model

UPSTREAM_KEY = "the-upstreams-own-secret"
ASK = {"model": "tiny", "messages": user("Hi."), "temperature": 0, "max_tokens": 12}
ENDLESS = ASK | {"max_tokens": CONTEXT_TOKENS - 100, "stream": True}


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    server = start_llama_server(
        tmp_path_factory.mktemp("upstream"), "--api-key", UPSTREAM_KEY, "--metrics"
    )
    yield server
    server.stop()


@pytest.fixture(scope="module")
def direct(upstream):
    headers = {"authorization": f"Bearer {UPSTREAM_KEY}"}
    limits = httpx.Limits(max_keepalive_connections=0)  # One test restarts the upstream.
    return httpx.Client(
        base_url=upstream.url, headers=headers, limits=limits, trust_env=False, timeout=90
    )


@pytest.fixture(scope="module")
def front(upstream, tmp_path_factory):
    tenants = {"ann": (), "bob": (), "counted": (), "capped": ("--tokens-per-day", 100)}
    environment = {"INFERQUEUE_UPSTREAM_KEY": UPSTREAM_KEY}
    folder = tmp_path_factory.mktemp("front")
    with Front(folder, tenants, "--upstream", f"{upstream.url}/v1", env=environment) as front:
        yield front


def metric(direct, name):
    return float(re.search(rf"(?m)^llamacpp:{name} (\S+)", direct.get("/metrics").text)[1])


def without_what_varies(value):
    """Drops the ids, the times and the counts of cache hits, which differ between two requests."""
    if isinstance(value, list):
        return [without_what_varies(item) for item in value]
    if isinstance(value, dict):
        varies = re.compile(r"(^|_)id($|_)|created|completed_at|timings|cache|input_tokens")
        return {k: without_what_varies(v) for k, v in value.items() if not varies.search(k)}
    return value


def events_in(reply):
    assert reply.status_code == 200, reply.text
    if "event-stream" not in reply.headers["content-type"]:
        return reply.json()
    lines = [line.removeprefix("data: ") for line in reply.text.splitlines()]
    return [json.loads(line) if line.startswith("{") else line for line in lines]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, ASK | {"logprobs": True, "top_logprobs": 1}),
        (CHAT, ASK | {"grammar": 'root ::= "only llama-server reads this"'}),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 5}),
        ("/v1/messages", ASK),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 5}),
        ("/completion", {"prompt": "Hi", "n_predict": 5}),
    ],
)
def test_an_answer_is_the_one_that_the_upstream_gives_directly(front, direct, path, body, stream):
    # Without the prefix cache, both requests compute the same log-probabilities.
    body = {"model": "tiny", "temperature": 0, "stream": stream, "cache_prompt": False, **body}
    through = events_in(front.http("ann").post(path, json=body))
    assert without_what_varies(through) == without_what_varies(
        events_in(direct.post(path, json=body))
    )


def test_each_client_library_gets_an_answer_that_is_counted_by_its_usage(front, upstream):
    expected = openai_at(upstream.url, UPSTREAM_KEY).chat.completions.create(**ASK)
    text = expected.choices[0].message.content
    client = front.openai("counted")
    assert [model.id for model in client.models.list()] == ["tiny"]

    chunks = list(client.chat.completions.create(**ASK, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    fields = {"model": "tiny", "temperature": 0}
    assert client.responses.create(input="Hi.", max_output_tokens=12, **fields).output_text == text
    claude = anthropic.Anthropic(
        base_url=front.url,
        api_key=front.keys["counted"],
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )
    with claude.messages.stream(model="tiny", messages=user("Hi."), max_tokens=12) as stream:
        assert len(stream.get_final_text()) == len(text)
    counted = claude.messages.count_tokens(model="tiny", messages=user("Hi."))
    assert counted.input_tokens == expected.usage.prompt_tokens

    def usage():
        rows = front.http("counted").get("/v1/requests").json()["data"]
        return [(row["prompt_tokens"], row["output_tokens"]) for row in rows]

    until(lambda: len(usage()) == 3)
    assert usage() == [(expected.usage.prompt_tokens, 12)] * 3
    explained = front.http("counted").get(f"/v1/requests/{chunks[0].id}")
    assert explained.json()["outcome"] == "completed"


def test_the_upstreams_refusal_reaches_the_client_unchanged(front, direct):
    too_long = ASK | {"messages": user("x" * CONTEXT_TOKENS), "stream": True}
    through = front.http("ann").post(CHAT, json=too_long)
    expected = direct.post(CHAT, json=too_long)
    assert (through.status_code, through.json()) == (400, expected.json())
    lacking = front.http("ann").post("/api/chat", json=ASK)
    assert lacking.status_code in (404, 501) and "/v1/chat/completions" in lacking.text


def test_a_client_that_declines_usage_and_renames_the_limit_is_charged_in_full(front):
    body = ASK | {"max_tokens": 1, "n_predict": 100, "stream": True}
    reply = front.http("capped").post(
        CHAT, json=body | {"stream_options": {"include_usage": False}}
    )
    assert reply.text.count('"content":"') == 100 and '"usage"' not in reply.text
    prompt_tokens = front.openai("ann").chat.completions.create(**ASK).usage.prompt_tokens
    until(lambda: front.tokens_used("capped") == prompt_tokens + 100)
    assert front.http("capped").post(CHAT, json=ASK).status_code == 429


def test_requests_wait_here_and_a_client_that_leaves_frees_its_slot(front, direct):
    steps_before = metric(direct, "n_decode_total")
    with ThreadPoolExecutor() as pool:
        with front.openai("ann").chat.completions.create(**ENDLESS) as first:
            next(first)
            with front.openai("bob").chat.completions.create(**ENDLESS) as second:
                next(second)
                third = pool.submit(front.http("ann").post, CHAT, json=ASK)
                until(lambda: third.done() or front.queue("ann")["waiting"] == 1)
                assert metric(direct, "requests_deferred") == 0 and not third.done()
        assert third.result().status_code == 200
    until(lambda: metric(direct, "requests_processing") == 0)
    assert metric(direct, "n_decode_total") - steps_before < ENDLESS["max_tokens"]


def test_a_killed_upstream_fails_what_had_started_and_the_rest_waits_for_it(
    front, upstream, direct
):
    with front.openai("ann").chat.completions.create(**ENDLESS) as started:
        next(started)
        upstream.stop()
        with pytest.raises(openai.APIError, match="upstream"):
            list(started)
    until(lambda: health_at(front.port).status_code == 503)
    assert "refused" in health_at(front.port).text
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(front.http("ann").post, CHAT, json=ASK)
        until(lambda: front.queue("ann")["waiting"] == 1)
        upstream.start()
        assert waiting.result().json()["usage"]["completion_tokens"] == 12
    assert metric(direct, "tokens_predicted_total") == 12  # Nothing was sent a second time.
    until(lambda: health_at(front.port).is_success)


def test_the_upstreams_key_is_shown_nowhere_and_llama_cpp_is_not_loaded(front):
    client = front.http("ann")
    replies = [client.post(CHAT, json=ASK), client.post(CHAT, json=ASK | {"messages": 1})]
    replies += [client.get(path) for path in ("/health", "/props", "/v1/models", "/slots")]
    status = cli("status", "--state-dir", front.state_dir, "--json").out
    assert json.loads(status)["models"] == {"tiny": "loaded"}
    shown = "".join(f"{reply.headers} {reply.text}" for reply in replies)
    assert UPSTREAM_KEY not in shown + status + front.everything_written()
    assert not re.search("libllama|libtorch", Path(f"/proc/{front.pid}/maps").read_text())
