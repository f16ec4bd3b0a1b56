"""Ollama's own clients use InferQueue in front of the real Ollama, which has two slots."""

from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest
from helpers import health_at, until, user
from ollama_stores import ollama_environment, run_ollama
from upstreams.front import Front
from upstreams.real_servers import CONTEXT_TOKENS

pytestmark = pytest.mark.model

ASK = {"model": "tiny", "messages": user("Hi."), "options": {"num_predict": 12}}
ENDLESS = ASK | {"options": {"num_predict": CONTEXT_TOKENS - 100}, "stream": True}


@pytest.fixture(scope="module")
def front(ollama_server, tmp_path_factory):
    if ollama_server is None:  # Fixtures also run outside the namespace.
        yield None
        return
    tenants = {"ann": (), "counted": (), "limited": ("--models", "tiny:latest")}
    with Front(tmp_path_factory.mktemp("front"), tenants, "--upstream", ollama_server.url) as front:
        yield front


def client_of(front, tenant):
    headers = {"authorization": f"Bearer {front.keys[tenant]}"}
    return ollama.Client(front.url, headers=headers, trust_env=False)


def names_at(client):
    return sorted(model.model for model in client.list().models)


def test_answers_are_ollamas_own_and_are_counted_by_its_counts(front, ollama_server):
    direct = ollama.Client(ollama_server.url, trust_env=False)
    through = client_of(front, "counted")
    expected = direct.chat(**ASK)
    assert len(expected.message.content) == 12
    assert through.chat(**ASK).message == expected.message
    chunks = list(through.chat(**ASK, stream=True))
    assert "".join(chunk.message.content for chunk in chunks) == expected.message.content
    assert (chunks[-1].model, chunks[-1].done_reason) == ("tiny:latest", "length")
    generated = through.generate("tiny", "Hi.", options=ASK["options"])
    assert generated.response == expected.message.content
    fields = {"model": "tiny", "messages": user("Hi."), "max_tokens": 12, "temperature": 0}
    deltas = front.openai("counted").chat.completions.create(**fields, stream=True)
    assert "".join(one.choices[0].delta.content for one in deltas) == expected.message.content

    def usage():
        rows = front.http("counted").get("/v1/requests").json()["data"]
        return [(row["prompt_tokens"], row["output_tokens"]) for row in rows]

    until(lambda: len(usage()) == 4)
    assert usage() == [(expected.prompt_eval_count, 12)] * 4


def test_the_ollama_command_works_and_cannot_change_the_store(front, ollama_server, tmp_path):
    direct = ollama.Client(ollama_server.url, trust_env=False)
    direct.create("brief", from_="tiny", system="Be brief.", parameters={"num_predict": 3})
    environment = ollama_environment(tmp_path, f"{front.url}/key/{front.keys['ann']}")
    until(lambda: "brief:latest" in names_at(client_of(front, "ann")))

    assert "brief:latest" in run_ollama(environment, "list").out
    assert "Be brief." in run_ollama(environment, "show", "brief", "--system").out
    ran = run_ollama(environment, "run", "brief", "--verbose", text="Hi")
    assert "eval count:           3 token" in ran.err
    assert ":latest" in run_ollama(environment, "ps").out
    for words in (("rm", "brief"), ("cp", "brief", "copy"), ("pull", "other"), ("push", "brief")):
        assert run_ollama(environment, *words).status == 1
    assert names_at(direct) == ["brief:latest", "tiny:latest"]
    assert not any(f'"/api/{verb}"' in ollama_server.log.read_text() for verb in ("pull", "push"))

    limited = front.http("limited")
    assert limited.post("/api/chat", json=ASK | {"model": "brief"}).status_code in (403, 404)
    # Ollama reads a field's name in any case. The system prompt would show that "brief" answered.
    reply = limited.post("/api/chat", json=ASK | {"Model": "brief", "stream": False})
    assert reply.json()["prompt_eval_count"] == direct.chat(**ASK).prompt_eval_count

    direct.delete("brief")
    until(lambda: names_at(client_of(front, "ann")) == ["tiny:latest"])


def test_a_killed_ollama_fails_what_had_started_and_the_rest_waits_for_it(front, ollama_server):
    started = client_of(front, "ann").chat(**ENDLESS)
    next(started)
    ollama_server.stop()
    with pytest.raises(ollama.ResponseError, match="upstream"):
        list(started)
    until(lambda: health_at(front.port).status_code == 503)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client_of(front, "ann").chat, **ASK)
        until(lambda: front.queue("ann")["waiting"] == 1)
        ollama_server.start()
        assert waiting.result().eval_count == 12
