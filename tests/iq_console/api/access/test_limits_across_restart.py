"""A restart carries each key's use over, and an adopted request counts against its key."""

import time

import msgspec
import pytest
from helpers import task, until
from msgspec.structs import replace

from iq_console.api.access.authentication import Authenticator
from iq_console.api.access.rate_limits import KeyUsage
from iq_console.api.adopted_requests import AdoptedRequests
from iq_console.api.errors import ApiError
from iq_console.api.submit_and_receive import find_own_generation
from iq_console.config.config_file import ApiKey, Config
from scheduler.serving.requests.request_state import RequestResult, RequestUpdate

FIRST = ApiKey("ann", "1" * 64, requests_per_minute=10, tokens_per_minute=1000, concurrency=1)
SECOND = replace(FIRST, sha256="2" * 64)


@pytest.fixture
def frozen_buckets(monkeypatch):
    now = time.monotonic()
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: now)})
    monkeypatch.setattr("iq_console.api.access.rate_limits.time", clock)


def authenticator_of(*keys):
    return Authenticator(Config(keys=keys), listens_on_loopback=True)


def tokens_left(authenticator, key=FIRST):
    return authenticator.export_usage()[key.sha256].buckets["tokens"][1]


@pytest.mark.parametrize("used", [400, 1500])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([FIRST], [FIRST]),
        ([FIRST], [replace(FIRST, tokens_per_minute=300, requests_per_minute=None)]),
        ([replace(FIRST, requests_per_minute=None)], [replace(FIRST, tokens_per_minute=5000)]),
        ([FIRST], [SECOND, FIRST]),
        ([FIRST, SECOND], [FIRST, replace(SECOND, weight=2)]),
        ([FIRST, replace(SECOND, weight=2)], [replace(FIRST, shares_limits=True), SECOND]),
    ],
)
def test_a_restart_leaves_the_limits_as_a_reload_would(frozen_buckets, before, after, used):
    old = authenticator_of(*before)
    limiter = old.rate_limiter_for(FIRST.sha256)
    limiter.admit("ann").abandon()
    limiter.charge("tokens", used)
    limiter.record_answer_length(4000)
    new = authenticator_of(*after)
    encoded = msgspec.msgpack.encode(old.export_usage())
    new.import_usage(msgspec.msgpack.decode(encoded, type=dict[str, KeyUsage]))
    old.update_config(Config(keys=tuple(after)))
    for authenticator in (old, new):
        authenticator.rate_limiter_for(FIRST.sha256).charge("tokens", 7)
    assert new.export_usage() == old.export_usage()
    assert tokens_left(new) < after[0].tokens_per_minute - 300
    assert new.rate_limiter_for(FIRST.sha256).typical_answer_tokens == 1000


def test_an_adopted_request_is_never_refused_and_pays_only_for_the_rest(frozen_buckets, services):
    service = services("mock")
    old, new = authenticator_of(FIRST), authenticator_of(FIRST)
    old.rate_limiter_for(FIRST.sha256).charge("tokens", 2000)
    limiter = new.rate_limiter_for(FIRST.sha256)
    active = {}
    adopted = AdoptedRequests(service, new, active)
    caller = {"tenant": "ann", "origin": "api", "key_id": FIRST.sha256}
    answer = replace(task(service, "Hi", 100, **caller), request_id="id", resumed_tokens=[1] * 60)
    adopted.add(answer, 11, index=0)
    adopted.add(answer, 12, index=2)
    adopted.update(11, RequestUpdate(tokens=[1] * 10))
    new.import_usage(old.export_usage())
    assert (tokens_left(new), limiter.reserved_tokens) == (-1010, 30 + 40)
    assert find_own_generation(active, "id", "ann").scheduler_ids == {0: 11, 2: 12}
    with pytest.raises(ApiError, match="1 answers at once"):
        limiter.check_concurrency(0)

    for id in (11, 12):
        result = RequestResult("completed", "stop", len(answer.tokens), 75)
        adopted.update(id, RequestUpdate(result=result))
    assert (tokens_left(new), limiter.reserved_tokens) == (-1030, 0)
    assert not (active or limiter.in_flight or limiter.unqueued)


def test_an_adopted_request_is_cancelled_by_its_tenant_or_by_its_revoked_key(services):
    service = services("mock")
    service.set_controls(held=True)
    active = {}
    adopted = AdoptedRequests(service, authenticator_of(FIRST), active)
    results = []
    for key in (SECOND, FIRST):
        answer = task(service, "Hi", 9, tenant="ann", origin="api", key_id=key.sha256)
        (id,) = service.submit([answer], lambda _, update: results.append(update.result))
        adopted.add(replace(answer, request_id=key.sha256), id)
    with pytest.raises(ApiError):
        find_own_generation(active, FIRST.sha256, "bob")
    find_own_generation(active, FIRST.sha256, "ann").cancel("client")
    until(lambda: len(list(filter(None, results))) == 2)
    assert [result.reason for result in filter(None, results)] == ["operator", "client"]
