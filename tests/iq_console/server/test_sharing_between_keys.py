"""What one key's traffic, and the operator's hold, mean for another key's requests."""

from contextlib import ExitStack

import pytest
from helpers import CHAT, LONG, SHORT, events_of, http, live, raw_request, until

from benchmarks.synthetic_models import architectures
from iq_console.server import operator_command_types as cmd
from scheduler.core import events as ev

pytestmark = pytest.mark.usefixtures("no_predictor")


@pytest.mark.model
def test_one_keys_long_answers_do_not_keep_another_keys_model_unloaded(keyed, tmp_path):
    path = architectures.write_random_model(tmp_path / "tiny.gguf", architectures.full_attention())
    # The high dial makes the long answers that wait older than boost's window at once.
    settings = {"max_loaded": 1, "dial": 100.0}
    options = {"models": (f"a={path}", f"b={path}"), "threads": 1, "kv_tokens": 32_768}
    server, ann, batch = keyed([("ann",), ("batch",)], slots=2, settings=settings, **options)
    body = SHORT | {"model": "a"}
    with ExitStack() as sockets:
        for _ in range(6):
            long = LONG | {"model": "b", "max_tokens": 30_000}
            sockets.enter_context(raw_request(server, long, batch))
        until(
            lambda: len(live(server)) == 6 and any(record.first_token_s for record in live(server))
        )
        before = len(events_of(server.service, ev.ModelStateChanged))
        for _ in range(2):
            assert http(server, "POST", CHAT, ann, json=body).is_success
        assert len(live(server)) == 6
    events = events_of(server.service, ev.ModelStateChanged)[before:]
    loads = [event for event in events if (event.model, event.state) == ("a", "loaded")]
    assert 1 <= len(loads) <= 2


def test_a_held_tenant_gets_no_eta_and_no_retry_after(keyed):
    server, ann = keyed([("ann",)], settings={"max_queue": 1})
    server.send(cmd.HoldTenant("ann", True))
    until(lambda: server.service.controls.held_tenants)
    with raw_request(server, SHORT, ann):
        rows = until(lambda: live(server) and http(server, "GET", "/v1/queue", ann).json()["data"])
        assert [(row["reason"], row["starts_in_s"]) for row in rows] == [("held", None)]
        rejection = http(server, "POST", CHAT, ann, json=SHORT)
    assert rejection.status_code == 429 and "retry-after" not in rejection.headers
    assert "Try again later" in rejection.text
