"""Embedding and reranking, against `transformers` on the same weights."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import pytest
from helpers import CHAT, SHORT, cli, client_of, http, live, start_server, stop_server, until
from tiny_models.encoders import EMBED_ROUTES, RERANK_ROUTES
from tiny_models.scripted_qwen import ollama_of

from benchmarks.harness.reference_embeddings import reference_embeddings, reference_scores
from benchmarks.synthetic_models import architectures
from scheduler.models.sources.pull import EMBEDDER, RERANKER

pytestmark = pytest.mark.model
TEXTS = [
    "The cat sat on the mat.",
    "def add(a, b):\n\treturn a + b",
    "Où est la bibliothèque? 図書館はどこですか",
    "Paris is the capital of France. " * 40,
    "France is in Europe, and Lyon is one of its cities.",
    "x",
    "사과 시계 दिल दाल, [SEP] and [unused1]",
]
APPLE = [1461, 30006, 29991, 30012]  # These are the tokens of 사과 in `transformers`.
TOO_LONG = "word " * 600


@pytest.fixture(scope="module")
def multi_model(tmp_path_factory):
    """A server with a real embedding model, a real reranker, and a tiny chat model."""
    folder = tmp_path_factory.mktemp("embeddings")
    chat = architectures.write_random_model(folder / "chat.gguf", architectures.full_attention())
    models = (f"chat={chat}", f"embed={EMBEDDER}", f"rank={RERANKER}")
    server = start_server(models=models, kv_tokens=1024, state_dir=folder / "state")
    yield server
    stop_server(server)


def embed(server, given, model="", **more):
    """Embed through the `openai` package, whose strict validation fails on its default, base64."""
    client = client_of(server)
    client._strict_response_validation = "encoding_format" in more
    reply = client.embeddings.create(model=model, input=given, **more)
    assert [one.index for one in reply.data] == list(range(len(reply.data)))
    return np.array([one.embedding for one in reply.data])


@pytest.mark.slow
def test_vectors_are_the_references_in_every_dialect_and_form(multi_model):
    vectors = embed(multi_model, TEXTS)
    assert (vectors * reference_embeddings(TEXTS)).sum(axis=1).min() > 0.999
    same = pytest.approx(vectors, abs=2e-3)
    assert np.vstack([embed(multi_model, text, encoding_format="float") for text in TEXTS]) == same
    assert np.array(ollama_of(multi_model).embed("embed:latest", TEXTS).embeddings) == same
    native = http(multi_model, "POST", "/embedding", json={"content": TEXTS}).json()
    assert np.array([one["embedding"][0] for one in native]) == same
    old = np.array(ollama_of(multi_model).embeddings("embed", TEXTS[0]).embedding)
    assert np.linalg.norm(old) > 2
    assert old / np.linalg.norm(old) == pytest.approx(vectors[0], abs=2e-3)
    ids = http(
        multi_model, "POST", "/tokenize", json={"model": "embed", "content": TEXTS[0]}
    ).json()
    for tokens in (ids["tokens"], [[101, *ids["tokens"], 102]]):
        [row] = http(
            multi_model, "POST", "/embedding", json={"model": "embed", "content": tokens}
        ).json()
        assert row["embedding"][0] == pytest.approx(vectors[0], abs=2e-3)
    body = {"model": "embed", "content": "사과", "add_special": True}
    assert http(multi_model, "POST", "/tokenize", json=body).json()["tokens"] == [101, *APPLE, 102]
    short = vectors[:, :64] / np.linalg.norm(vectors[:, :64], axis=1, keepdims=True)
    assert embed(multi_model, TEXTS, dimensions=64) == pytest.approx(short, abs=2e-3)


@pytest.mark.slow
def test_a_reranker_scores_as_its_reference(multi_model):
    query = "What is the capital [SEP] of France?"
    body = {"query": query, "documents": TEXTS}
    results = http(multi_model, "POST", "/v1/rerank", json=body).json()["results"]
    logits = reference_scores(query, TEXTS)
    assert [one["index"] for one in results] == np.argsort(-logits).tolist()
    chances = np.array([one["relevance_score"] for one in results])
    assert np.log(chances / (1 - chances)) == pytest.approx(-np.sort(-logits), abs=0.05)
    few = body | {"top_n": 1, "return_documents": True, "documents": [{"text": t} for t in TEXTS]}
    [best] = http(multi_model, "POST", "/rerank", json=few).json()["results"]
    assert best["document"]["text"] == TEXTS[results[0]["index"]]
    texts = http(multi_model, "POST", "/rerank", json={"query": query, "texts": TEXTS}).json()
    assert [one["index"] for one in texts] == [one["index"] for one in results]
    raw = http(
        multi_model, "POST", "/rerank", json={"query": query, "texts": TEXTS, "raw_scores": True}
    )
    assert [one["score"] for one in raw.json()] == pytest.approx(-np.sort(-logits), abs=0.05)
    cohere = http(
        multi_model, "POST", "/v2/rerank", json=body | {"model": "rank", "top_n": 2}
    ).json()
    assert [one["index"] for one in cohere["results"]] == [one["index"] for one in results[:2]]
    assert cohere["meta"]["tokens"]["input_tokens"] == cohere["usage"]["total_tokens"]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/embeddings"])
@pytest.mark.parametrize("given", [[[15339, 1917]], [15339, 1917], ["a", [15339]], [[99_999]]])
def test_token_ids_are_refused_where_they_may_be_openais(multi_model, path, given):
    reply = http(multi_model, "POST", path, json={"model": "embed", "input": given})
    assert reply.status_code == 400 and "check_embedding_ctx_length=False" in reply.text


@pytest.mark.parametrize(("path", "body"), [*EMBED_ROUTES.items(), *RERANK_ROUTES.items()])
def test_no_model_embeds_or_reranks_for_a_name_that_is_not_served(multi_model, path, body):
    reply = http(multi_model, "POST", path, json=body("a") | {"model": "nomic-embed-text"})
    assert reply.status_code == 404 and "`aliases`" in reply.text
    name, source = ("embed", EMBEDDER) if path in EMBED_ROUTES else ("rank", RERANKER)
    for own in ("", f"{name}:latest", source, source.partition("/")[2]):
        assert http(multi_model, "POST", path, json=body("a") | {"model": own}).is_success


def test_beside_an_embedder_no_model_tokenizes_for_another(multi_model):
    def post(path, model):
        return http(
            multi_model, "POST", path, json={"model": model, "content": "사과", "tokens": APPLE}
        )

    for path in ("/tokenize", "/detokenize"):
        reply = post(path, "nomic-embed-text")
        assert reply.status_code == 404 and "chat, embed, rank" in reply.text
    for name in ("embed", EMBEDDER, EMBEDDER.partition("/")[2]):
        assert post("/tokenize", name).json()["tokens"] == APPLE
    assert post("/tokenize", "").json() == post("/tokenize", "chat").json() != {"tokens": APPLE}


@pytest.mark.parametrize("path", EMBED_ROUTES)
def test_each_route_embeds_an_empty_text_and_cuts_a_long_one_if_asked(multi_model, path):
    def vector(text, **fields):
        reply = http(multi_model, "POST", path, json=EMBED_ROUTES[path](text) | fields)
        assert reply.is_success, reply.text
        numbers = np.array(json.loads(re.search(r"\[[-\d][^]]+]", reply.text)[0]))
        return numbers / np.linalg.norm(numbers)

    def embedding_of(text):
        return pytest.approx(embed(multi_model, ["a", text])[1], abs=2e-3)

    assert vector("") == embedding_of(" ")
    refused = http(
        multi_model, "POST", path, json=EMBED_ROUTES[path](TOO_LONG) | {"truncate": False}
    )
    assert refused.status_code == 400
    assert "`truncate: true`" in refused.text and "`truncate_prompt_tokens" in refused.text
    text = " " * 40_000 + "one two three four"
    assert vector(text, truncate=True) == embedding_of("one two three four")
    assert vector(text, truncate_prompt_tokens=4) == embedding_of("one two")
    assert vector(text, truncate_prompt_tokens=4, truncation_side="left") == embedding_of(
        "three four"
    )


@pytest.mark.slow
def test_what_is_too_long_is_treated_as_each_protocol_says(multi_model):
    with pytest.raises(openai.BadRequestError, match=r"Item 1 .* length is 512"):
        embed(multi_model, ["fine", TOO_LONG])
    cut = ollama_of(multi_model).embed("embed", TOO_LONG)
    assert cut.prompt_eval_count == 512
    assert cut.embeddings[0] == pytest.approx(embed(multi_model, "word " * 510)[0], abs=2e-3)
    for fields in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert embed(multi_model, TOO_LONG, extra_body=fields) == pytest.approx(
            np.array(cut.embeddings), abs=2e-3
        )
    with pytest.raises(ollama.ResponseError, match="exceeds the context length"):
        ollama_of(multi_model).embed("embed", TOO_LONG, truncate=False)
    body = {"query": TOO_LONG, "documents": [TOO_LONG]}
    assert http(multi_model, "POST", "/v1/rerank", json=body).json()["usage"]["total_tokens"] == 512
    assert (
        http(multi_model, "POST", "/v1/rerank", json=body | {"truncate": False}).status_code == 400
    )


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {"input": []}, "has 0 items"),
        ("/v1/embeddings", {"input": ["a"] * 16_385}, "1 to 16,384"),
        ("/embedding", {"content": [10**6], "model": "embed"}, "token outside"),
        ("/embedding", {"content": [7592]}, "name the model (embed)"),
        ("/v1/embeddings", {"input": [1, "a"]}, "mixes tokens"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "1 to 384"),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, "chat generates, and cannot"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room for text"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/v2/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "rank_fields"),
        ("/v1/rerank", {"query": "a"}, "has 0 items"),
        (CHAT, SHORT | {"model": "embed"}, "Choose among: chat"),
    ],
)
def test_a_bad_request_names_its_cause(multi_model, path, body, cause):
    reply = http(multi_model, "POST", path, json=body)
    assert reply.status_code == 400 and cause in reply.text


@pytest.mark.slow
def test_a_chat_and_a_query_overtake_the_indexing_of_a_repository(multi_model):
    passages = [f"Passage {n}: {TEXTS[0]}" for n in range(600)]
    with ThreadPoolExecutor(1) as pool:
        indexing = pool.submit(embed, multi_model, passages)
        until(lambda: any(record.computed for record in live(multi_model)))
        assert http(multi_model, "POST", CHAT, json=SHORT).is_success
        query = embed(multi_model, passages[377])
        assert [record.arrival.inputs for record in live(multi_model)] == [600]
        assert (indexing.result() @ query[0]).argmax() == 377


def test_inputs_are_charged_to_their_key(keyed, no_predictor):
    server, key = keyed([("ann", "--tokens-per-minute", 1000)], model=EMBEDDER)
    replies = [http(server, "POST", "/v1/embeddings", key, json={"input": TEXTS}) for _ in range(5)]
    assert [reply.status_code for reply in replies][::4] == [200, 429]


@pytest.mark.slow
def test_an_embedder_can_be_the_only_model(servers):
    server = servers(model=EMBEDDER)
    assert embed(server, TEXTS).shape == (len(TEXTS), 384)
    assert "No model here can generate" in http(server, "POST", CHAT, json=SHORT).text
    assert ollama_of(server).show("any").capabilities == ["embedding"]
    assert all(http(server, "GET", path).is_success for path in ("/props", "/slots", "/metrics"))
    assert cli("status", "--state-dir", server.options.state_dir).status == 0
    stop_server(server)
    assert cli("report", server.recorder.path, "--json").json["total"]["completed"] == 1
    checks = cli("doctor", "--model", EMBEDDER, "--port", 0, "--json").json["checks"]
    assert "inputs of 512" in checks["memory"]["text"]


def test_a_causal_embedder_reads_a_long_input_in_chunks(servers, no_predictor, tmp_path):
    path = architectures.write_random_model(
        tmp_path / "e.gguf",
        architectures.full_attention(),
        {".pooling_type": 3, "tokenizer.ggml.add_bos_token": False},
    )
    server = servers(model=str(path), threads=1)
    long = "abcdefg " * 200
    together = embed(server, ["one", long, "two", f"z{long[1:]}"])
    assert np.vstack([embed(server, one) for one in ("one", long, "two")]) == pytest.approx(
        together[:3], abs=2e-3
    )
    assert embed(server, ["one", ""]).shape == (2, architectures.WIDTH)
    assert np.abs(together[1] - together[3]).max() > 1e-5  # The first chunk affects the vector.
