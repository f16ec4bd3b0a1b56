"""What InferQueue does to the queue and the prefix cache of the stand-ins for vLLM and SGLang."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import CHAT, client_of, http, live, until, user

pytestmark = pytest.mark.usefixtures("no_predictor")

DOCUMENT = "word " * 400


def entry(*upstreams):
    return f"[models.tiny]\nupstream = {[upstream.url for upstream in upstreams]}\n"


@pytest.mark.parametrize("kind", ["vLLM", "SGLang"])
def test_a_tenant_finds_its_own_prefixes_and_no_salt_reaches_anothers(stand_ins, keyed, kind):
    upstream = stand_ins(kind, tells_cached_tokens=True)
    server, ann, bob = keyed([("ann",), ("bob",)], entry(upstream), model=None)

    def cached_tokens(key, **fields):
        answer = client_of(server, key).chat.completions.create(
            model="tiny", messages=user(DOCUMENT), max_tokens=1, extra_body=fields
        )
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached_tokens(ann), cached_tokens(ann)] == [0, 400]
    anns_salt = upstream.posts[-1].body["cache_salt"]
    assert [cached_tokens(bob, cache_salt=anns_salt), cached_tokens(bob)] == [0, 0]
    assert not any(key in str(upstream.received) for key in (ann, bob))


def test_a_backlog_waits_here_and_a_newcomer_goes_before_it(stand_ins, keyed):
    upstream = stand_ins("SGLang", slots=2)
    server, ann, bob = keyed([("ann",), ("bob",)], entry(upstream), model=None, slots=2)
    upstream.pause()

    def ask(key, text):
        return http(server, "POST", CHAT, key, json={"model": "tiny", "messages": user(text)})

    with ThreadPoolExecutor(9) as pool:
        replies = [pool.submit(ask, ann, f"Request {number}.") for number in range(8)]
        until(lambda: len(live(server)) == 8 and upstream.posts)
        replies.append(pool.submit(ask, bob, "The newcomer."))
        until(lambda: len(live(server)) == 9)
        upstream.resume()
    assert [reply.result().status_code for reply in replies] == [200] * 9
    assert any(b"newcomer" in request.raw for request in upstream.posts[:4])
    assert upstream.engine.peak_waiting == 0


def test_each_turn_goes_to_the_upstream_that_has_its_conversation(stand_ins, keyed):
    upstreams = [stand_ins("SGLang", prefill_s_per_token=0.0001) for _ in range(2)]
    server, key = keyed([("ann",)], entry(*upstreams), model=None)
    client = client_of(server, key)

    def converse(number):
        messages = user(f"{number} {DOCUMENT}")
        for _ in range(3):
            answer = client.chat.completions.create(model="tiny", messages=messages)
            messages += [{"role": "assistant", "content": answer.choices[0].message.content}]
            messages += user("Go on.")

    for upstream in upstreams:
        upstream.pause()
    with ThreadPoolExecutor() as pool:
        conversations = pool.map(converse, range(4))
        until(lambda: sum(len(upstream.posts) for upstream in upstreams) == 4)
        for upstream in upstreams:
            upstream.resume()
        list(conversations)
    first, second = (
        {request.body["messages"][0]["content"][0] for request in upstream.posts}
        for upstream in upstreams
    )
    assert first and second and not first & second
