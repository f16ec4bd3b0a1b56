"""API keys: who gets in, as which tenant, and what is kept private between tenants."""

import openai
import pytest
from helpers import (
    CHAT,
    LONG,
    SHORT,
    client_of,
    http,
    live,
    raw_request,
    stop_server,
    totals,
    until,
    user,
)

from scheduler.errors import InferQueueError

pytestmark = pytest.mark.usefixtures("no_predictor")


def test_keys_are_needed_and_never_stored_nor_is_a_clients_text(keyed, tmp_path):
    server, key = keyed([("ann", "--class", "interactive", "--weight", 2)])
    with pytest.raises(openai.AuthenticationError) as caught:
        client_of(server, "iq-wrong").models.list()
    assert "iq-wrong" not in str(caught.value)
    statuses = [http(server, "GET", path).status_code for path in ("/metrics", "/v1/queue")]
    assert statuses == [401, 401]
    with raw_request(server, LONG | {"messages": user("a secret plan")}, key):
        (record,) = until(lambda: [r for r in live(server) if r.answer])
        server.service.bus.publish_snapshot()
    arrival = record.arrival
    assert (arrival.service_class, arrival.weight) == ("interactive", 2)
    assert arrival.text == "a secret plan"
    stop_server(server)
    stored = server.recorder.path.read_text() + (tmp_path / "config.toml").read_text()
    assert '"ann"' in stored and not any(text in stored for text in (key, "secret plan", "filler"))


def test_a_clients_text_is_stored_with_record_text(servers):
    server = servers(record_text=True)
    http(server, "POST", CHAT, json=SHORT | {"messages": user("a public plan")})
    stop_server(server)
    assert all(text in server.recorder.path.read_text() for text in ("a public plan", "this is"))


@pytest.mark.parametrize("shared", [False, True])
def test_tenants_share_a_cache_only_when_configured(keyed, shared):
    server, ann, bob = keyed([("ann",), ("bob",)], f"share_cache = {str(shared).lower()}\n")
    body = SHORT | {"messages": user("the same long prompt " * 20)}
    usages = [http(server, "POST", CHAT, key, json=body).json()["usage"] for key in (ann, ann, bob)]
    hits = [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages]
    assert hits == [False, True, shared]


def test_user_headers_tell_people_apart_only_on_a_trusted_key(keyed):
    server, trusted, plain = keyed([("webui", "--trust-user-headers"), ("script",)])
    feed = server.service.bus.subscribe()
    for key in (trusted, plain):
        http(server, "POST", CHAT, key, {"X-OpenWebUI-User-Name": "Zo%C3%AB"}, json=SHORT)
    assert [event.tenant for event in feed.take() if hasattr(event, "tenant")] == [
        "webui/Zoë",
        "script",
    ]


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"host": "rebound.example"},
        {"sec-fetch-site": "cross-site"},
    ],
)
def test_a_web_page_cannot_use_a_keyless_server(mock_server, headers):
    assert http(mock_server, "POST", CHAT, headers=headers, json=SHORT).status_code == 403
    assert not totals(mock_server)["offered"]


def test_listening_beyond_loopback_without_keys_is_refused(servers):
    with pytest.raises(InferQueueError, match="--allow-keyless"):
        servers(host="0.0.0.0")


def test_only_a_metrics_key_reads_metrics(keyed):
    server, ann = keyed([("ann",)])
    refusal = http(server, "GET", "/metrics", ann)
    assert refusal.status_code == 403 and "key NAME --metrics" in refusal.text
    server, ann, scraper = keyed([("ann",), ("prometheus", "--metrics")])
    replies = [http(server, "GET", "/metrics", key) for key in (None, ann, scraper)]
    assert [reply.status_code for reply in replies] == [401, 403, 200]
