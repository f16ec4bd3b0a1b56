"""Stand-ins for vLLM 0.36 and SGLang 1.0, whose routes and replies follow those servers' source.

`PYTHONPATH=tests/support python -m upstreams.stand_in_kinds vLLM PORT slots=8` runs one by hand.
"""

import json
import sys
import threading
import time

from upstreams.stand_in import Refusal, StandIn, prompts_of
from upstreams.stand_in_answers import FORMATS
from upstreams.stand_in_engine import BLOCK_TOKENS


def _prometheus(prefix, labels, values):
    label_text = ",".join(f'{name}="{value}"' for name, value in sorted(labels.items()))
    lines = []
    for name, value in values.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# TYPE {prefix}:{name} {kind}", f"{prefix}:{name}{{{label_text}}} {value:.6f}"]
    return "\n".join(lines) + "\n"


class _GpuServer(StandIn):
    """What vLLM and SGLang have in common."""

    generating_routes = tuple(FORMATS)

    def routes(self):
        routes = super().routes() | {
            ("GET", "/health"): lambda _: "",
            ("POST", "/tokenize"): self.tokenize,
            ("POST", "/v1/messages/count_tokens"): self.count_tokens,
        }
        return routes | ({("GET", "/metrics"): self.metrics} if self.has_metrics else {})

    def unauthorized(self, offered_key):
        return {"error": "Unauthorized"}

    def model_card(self, name):
        more = {"owned_by": self.kind.lower(), "root": name, "parent": None}
        return super().model_card(name) | more | {"max_model_len": self.context_tokens}

    def tokenize(self, body):
        self.check(body)
        tokens = [len(word) for word in prompts_of(body)[0]]
        return {"count": len(tokens), "max_model_len": self.context_tokens, "tokens": tokens}

    def count_tokens(self, body):
        return {"input_tokens": self.tokenize(body)["count"]}

    def error_fields(self, status, message):
        kind = {400: "BadRequestError", 404: "NotFoundError"}.get(status, "InternalServerError")
        return {"message": message, "type": kind, "param": None, "code": status}


class Vllm(_GpuServer):
    """vLLM tells the size of its KV cache and its load in /metrics, and never its slots."""

    kind = "vLLM"
    finishes_in_own_chunk = False
    choice_fields = {"token_ids": None}

    def routes(self):
        return super().routes() | {("GET", "/version"): lambda _: {"version": "0.36.0"}}

    def needs_key(self, path):
        return path.startswith(("/v1", "/v2", "/inference", "/cohere"))

    def error_body(self, status, message):
        return {"error": self.error_fields(status, message)}

    def answer_id(self, prefix, body, random_id):
        return prefix + (body.get("request_id") or random_id)

    def salt(self, body):
        return body.get("cache_salt") or ""

    def check(self, body):
        super().check(body)
        if body.get("stream_options") and not body.get("stream"):
            raise Refusal(400, "Stream options can only be defined when `stream=True`.")
        salt = body.get("cache_salt")
        if salt is not None and not (isinstance(salt, str) and salt):
            raise Refusal(400, "Parameter 'cache_salt' must be a non-empty string if provided.")

    def metrics(self, _):
        engine = self.engine
        load = {
            "num_requests_running": len(engine.running),
            "num_requests_waiting": len(engine.waiting),
            "kv_cache_usage_perc": engine.used_tokens / engine.kv_tokens,
            "num_preemptions_total": engine.preemptions,
            "prefix_cache_queries_total": engine.prompt_tokens,
            "prefix_cache_hits_total": engine.cached_tokens,
            "prompt_tokens_total": engine.prompt_tokens,
            "generation_tokens_total": engine.generated_tokens,
        }
        labels = {"engine": 0, "model_name": self.models[0]}
        by_reason = {"num_requests_waiting_by_reason": len(engine.waiting)}
        cache = {
            "engine": 0,
            "block_size": BLOCK_TOKENS,
            "enable_prefix_caching": True,
            "kv_cache_size_tokens": engine.kv_tokens,
            "kv_cache_max_concurrency": engine.kv_tokens / self.context_tokens,
            "num_cpu_blocks": None,
            "num_gpu_blocks": engine.kv_tokens // BLOCK_TOKENS,
        }
        return (
            _prometheus("vllm", labels, load)
            + _prometheus("vllm", labels | {"reason": "capacity"}, by_reason)
            + _prometheus("vllm", cache, {"cache_config_info": 1})
        )


class Sglang(_GpuServer):
    """SGLang tells its sizes in /server_info and its load in /v1/loads. It takes any model's name.

    It has Ollama's /api/tags too, so that route does not prove that a server is Ollama.
    """

    kind = "SGLang"
    checks_model = False
    choice_fields = {"matched_stop": None}
    chunk_fields = {"usage": None}

    def routes(self):
        return super().routes() | {
            ("GET", "/server_info"): self.server_info,
            ("GET", "/get_server_info"): self.server_info,
            ("GET", "/model_info"): self.model_info,
            ("GET", "/get_model_info"): self.model_info,
            ("GET", "/v1/loads"): self.loads,
            ("GET", "/api/tags"): self.ollama_tags,
        }

    def needs_key(self, path):
        return not path.startswith(("/health", "/liveness", "/ready", "/metrics"))

    def error_body(self, status, message):
        return {"object": "error", **self.error_fields(status, message)}

    def answer_id(self, prefix, body, random_id):
        is_openai_completion = "cmpl" in prefix
        return (body.get("rid") or random_id) if is_openai_completion else prefix + random_id

    def salt(self, body):
        return f"{body.get('cache_salt') or ''}/{body.get('extra_key') or ''}"

    def model_info(self, _):
        names = dict.fromkeys(("model_path", "served_model_name"), self.models[0])
        return names | {"is_generation": not self.embeds}

    def server_info(self, _):
        state = {
            "effective_max_running_requests_per_dp": self.engine.slots,
            "memory_usage": {"token_capacity": self.engine.kv_tokens},
        }
        return {
            "model_path": self.models[0],
            "served_model_name": self.models[0],
            "is_embedding": self.embeds,
            "context_length": None,  # A flag that was not given is null.
            "max_running_requests": None,
            "dp_size": 1,
            "enable_metrics": self.has_metrics,
            "enable_cache_report": self.tells_cached_tokens,
            "enable_priority_scheduling": False,
            "status": "ready",
            "max_total_num_tokens": self.engine.kv_tokens,
            "max_req_input_len": self.context_tokens - 6,
            "internal_states": [state],
            "version": "1.0.1",
        }

    def loads(self, _):
        engine = self.engine
        waiting_tokens = sum(len(sequence.prompt) for sequence in engine.waiting)
        load = {
            "timestamp": time.time(),
            "dp_rank": 0,
            "num_running_reqs": len(engine.running),
            "num_waiting_reqs": len(engine.waiting),
            "num_used_tokens": engine.used_tokens,
            "num_total_tokens": engine.used_tokens + waiting_tokens,
            "max_total_num_tokens": engine.kv_tokens,
            "max_running_requests": engine.slots,
            "token_usage": engine.used_tokens / engine.kv_tokens,
        }
        return {"version": "1.0.1", "loads": [load]}

    def ollama_tags(self, _):
        return {"models": [{"name": self.models[0], "model": self.models[0], "size": 0}]}

    def metrics(self, _):
        engine = self.engine
        load = {
            "num_running_reqs": len(engine.running),
            "num_queue_reqs": len(engine.waiting),
            "num_used_tokens": engine.used_tokens,
            "token_usage": engine.used_tokens / engine.kv_tokens,
            "max_total_num_tokens": engine.kv_tokens,
            "num_retracted_requests_total": engine.preemptions,
        }
        labels = {"engine_type": "unified", "model_name": self.models[0], "tp_rank": 0}
        return _prometheus("sglang", labels, load)


STAND_INS = {server.kind: server for server in (Vllm, Sglang, StandIn)}

if __name__ == "__main__":
    kind, port, *settings = sys.argv[1:]
    options = {name: json.loads(value) for name, value in (one.split("=") for one in settings)}
    print(STAND_INS[kind](port=int(port), **options).start().url, flush=True)
    threading.Event().wait()
