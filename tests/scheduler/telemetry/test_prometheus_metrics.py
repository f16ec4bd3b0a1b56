"""The gauges of /metrics are totals over all the models."""

import pytest
from helpers import CHAT, FORMATS, SHORT, http, until
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.synthetic_models import architectures
from scheduler.core import events as ev
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.prometheus_metrics import PrometheusMetrics
from scheduler.telemetry.recordings.sequential_reader import read_recording


def parse_metrics(text):
    """Parses Prometheus's text format into values, keyed by a short name and the label values."""
    families = text_string_to_metric_families(text)
    return {
        (sample.name.removeprefix("inferqueue_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.model
def test_the_kv_caches_and_the_host_memory_of_two_models_add_up(servers, tmp_path):
    path = architectures.write_random_model(tmp_path / "tiny.gguf", architectures.full_attention())
    sizes = {"kv_tokens": 1024, "host_memory_bytes": 1 << 26, "threads": 1}
    server = servers(model=None, models=(f"a={path}", f"b={path}"), **sizes)
    for model in "ab":
        assert http(server, "POST", CHAT, json=SHORT | {"model": model}).is_success

    def scrape():
        return parse_metrics(http(server, "GET", "/metrics").text)

    until(lambda: scrape()["kv_capacity_tokens", "pool"] == 2048)
    found = scrape()
    assert found["model_loaded", "a"] == found["model_loaded", "b"] == 1
    assert found["host_cache_limit_bytes",] == 1 << 26
    assert not {"tokens_total", "kv_tokens"} & {name for name, *_ in found}


def test_host_memory_is_the_replicas_total_and_not_the_sampled_models():
    bus = EventBus(next(read_recording(FORMATS / "recording-1.jsonl", print)))
    metrics = PrometheusMetrics(bus)
    model_cache = ev.CacheUsage((), 0, 0, 0, host=7)
    bus.publish([ev.Sample(t=1, model="b", cache=model_cache, host_tokens=30, host_bytes=900)])
    found = parse_metrics(metrics.render().decode())
    assert (found["kv_used_tokens", "idle", "host"], found["host_cache_bytes",]) == (30, 900)
