"""Pooling, truncation of pairs and non-finite outputs, on tiny models of random weights."""

import string
from array import array
from functools import cache

import numpy as np
import pytest
from helpers import http, start_server, stop_server
from tiny_models.encoders import EMBED_ROUTES, RERANK_ROUTES, random_bert, word_pieces, write_bert

from benchmarks.synthetic_models import architectures
from benchmarks.synthetic_models.gguf_writer import LlamaShape, write_gguf
from iq_console.config.config_file import load_config
from scheduler.backends.engine_factory import EngineOptions, open_engine
from scheduler.core.cost_model import StepWork
from scheduler.core.step_plan import BatchItem, StepPlan
from scheduler.task import Task

pytestmark = pytest.mark.model
WORDS = word_pieces(string.ascii_lowercase)


@cache
def reference_tokenizer():
    # Every worker collects this file, and only one runs it, so the slow imports are put off.
    import transformers

    return transformers.BertTokenizer({word: id for id, word in enumerate(WORDS)})


QWEN_LOGIT = 20.0  # The sigmoid of this is exactly 1 in single precision.


def with_nan_for_z(model):
    model.base_model.embeddings.word_embeddings.weight[WORDS.index("z")] = np.nan
    return model


def write_qwen_reranker(path):
    """Write a reranker whose layer adds nothing, so that its classifier sees a vector of ones."""
    shape = LlamaShape(1, 64, 2, 2, 64, len(architectures.VOCABULARY), 256)
    tensors = {name: np.zeros(size, np.float32) for name, size in shape.tensors.items()}
    tensors |= {f"blk.0.attn_{n}_norm.weight": np.ones(32, np.float32) for n in "qk"}
    tensors["token_embd.weight"][:] = tensors["output_norm.weight"][:] = 1
    tensors["cls.output.weight"] = np.float32([[QWEN_LOGIT / 64] * 64, [0] * 64])
    keys = {".pooling_type": 4, ".classifier.output_labels": ["yes", "no"]}
    keys |= {"tokenizer.chat_template.rerank": "{query}: {document}"}
    return write_gguf(path, "qwen3", shape.keys | keys, tensors, architectures.VOCABULARY)


def write_chat_model_with_nan_for_z(path):
    shape = LlamaShape(1, 64, 2, 2, 64, len(architectures.VOCABULARY), 256)
    tensors = {name: np.ones(size, np.float32) for name, size in shape.tensors.items()}
    tensors["token_embd.weight"][3 + ord("z")] = np.nan
    return write_gguf(path, "llama", shape.keys, tensors, architectures.VOCABULARY)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    write_bert(with_nan_for_z(random_bert()), folder / "embed.gguf")
    write_bert(with_nan_for_z(random_bert(reranks=True)), folder / "rank.gguf")
    overflowing = random_bert(reranks=True)
    overflowing.classifier.bias[:] = np.inf
    write_bert(overflowing, folder / "infinite.gguf")
    write_qwen_reranker(folder / "qwen.gguf")
    write_chat_model_with_nan_for_z(folder / "chat.gguf")
    architectures.write_random_model(folder / "causal.gguf", architectures.full_attention(layers=1))
    return folder


@pytest.fixture(scope="module")
def multi_model(folder):
    names = ("embed", "rank", "infinite", "qwen", "chat")
    entries = [f'[models.{name}]\nsource = "{name}.gguf"' for name in names]
    entries += [
        f'[models.{file}-{pooling}]\nsource = "{file}.gguf"\npooling = "{pooling}"'
        for file, pooling in (("embed", "cls"), ("embed", "last"), ("causal", "mean"))
    ]
    path = folder / "config.toml"
    path.write_text("\n".join(entries))
    config = {"config": load_config(path), "config_file": path}
    server = start_server(None, kv_tokens=256, threads=1, state_dir=folder / "state", **config)
    yield server
    stop_server(server)


def test_a_models_pooling_in_the_config_is_obeyed(multi_model):
    def vector(model):
        body = {"model": model, "content": "a short text", "embd_normalize": -1}
        return http(multi_model, "POST", "/embedding", json=body).json()[0]["embedding"][0]

    rows = random_bert()(**reference_tokenizer()("a short text", return_tensors="pt"))[0][0].numpy()
    assert vector("embed") == pytest.approx(rows.mean(axis=0), abs=0.02)
    assert vector("embed-cls") == pytest.approx(rows[0], abs=0.02)
    assert vector("embed-last") == pytest.approx(rows[-1], abs=0.02)
    assert len(vector("causal-mean")) == architectures.WIDTH


@pytest.mark.parametrize("query_words", [5, 40, 100])
@pytest.mark.parametrize("limit", [64, 20])
def test_a_pair_is_cut_as_transformers_cuts_it(multi_model, query_words, limit):
    import torch

    query = " ".join(("abcdefg" * 15)[:query_words])
    documents = [" ".join(("hijkl" * 30)[:count]) for count in (0, 3, 30, 120)]
    body = {"model": "rank", "query": query, "documents": documents, "raw_scores": True}
    if limit != 64:  # That is the model's own context.
        body["truncate_prompt_tokens"] = limit
    results = http(multi_model, "POST", "/v2/rerank", json=body).json()["results"]
    scores = [one["relevance_score"] for one in sorted(results, key=lambda one: one["index"])]
    pairs = reference_tokenizer()(
        [query] * 4, documents, truncation=True, max_length=limit, padding=True
    )
    inputs = {name: torch.tensor(rows) for name, rows in pairs.items()}
    assert scores == pytest.approx(random_bert(reranks=True)(**inputs)[0][:, 0].tolist(), abs=0.02)


def test_a_reranker_with_two_labels_gives_the_logit_of_yes(multi_model):
    body = {"model": "qwen", "query": "a", "texts": ["b"], "raw_scores": True}
    [result] = http(multi_model, "POST", "/rerank", json=body).json()
    assert result["score"] == pytest.approx(QWEN_LOGIT, abs=0.01)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *((path, body("z")) for path, body in (EMBED_ROUTES | RERANK_ROUTES).items()),
        *((path, body("a") | {"model": "infinite"}) for path, body in RERANK_ROUTES.items()),
        ("/v1/embeddings", {"input": "z", "encoding_format": "base64", "dimensions": 2}),
    ],
)
def test_an_output_that_is_not_finite_is_an_error(multi_model, path, body):
    reply = http(multi_model, "POST", path, json=body)
    assert reply.status_code == 500 and "gave NaN or infinity for item 0" in reply.text


def test_an_answer_is_not_sampled_from_nan(multi_model):
    assert http(
        multi_model, "POST", "/completion", json={"prompt": "a", "max_tokens": 2}
    ).is_success
    for fields in ({"temperature": 0}, {"mirostat": 2}, {"n_probs": 2, "grammar": 'root ::= "a"'}):
        reply = http(multi_model, "POST", "/completion", json={"prompt": "z", **fields})
        assert reply.status_code == 500 and "gave NaN" in reply.text


def test_vllms_fields_for_raw_outputs_are_obeyed(multi_model):
    def post(path, **body):
        return http(multi_model, "POST", path, json=body).json()

    raw = post("/api/embeddings", prompt="a")["embedding"]
    for name in ("normalize", "use_activation"):
        assert post("/v1/embeddings", input="a", **{name: False})["data"][0]["embedding"] == raw
    [result] = post("/rerank", model="qwen", query="a", texts=["b"], use_activation=False)
    assert result["score"] == pytest.approx(QWEN_LOGIT, abs=0.01)


def test_one_requests_nan_does_not_reach_another_in_its_batch(folder):
    engine, _ = open_engine(EngineOptions(model=str(folder / "embed.gguf"), threads=1))
    for id, text in enumerate("az"):
        engine.add_request(
            id, Task(tokens=array("i", reference_tokenizer()(text).input_ids), input_ends=[3])
        )
    result = engine.execute(
        StepPlan([], [BatchItem(id, 0, 3, True) for id in range(2)], StepWork(prefill=6))
    )
    engine.close()
    vectors = [np.frombuffer(result.requests[id].embeddings[0], np.float32) for id in range(2)]
    assert np.isfinite(vectors).all(axis=1).tolist() == [True, False]
