"""`iq-console restart`, while an upstream is answering."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import CHAT, cli, until, user
from server_processes import is_running
from upstreams.front import Front


@pytest.mark.slow
def test_a_restart_waits_for_no_answer_and_sends_and_counts_each_request_once(stand_ins, tmp_path):
    up = stand_ins("SGLang", slots=3)
    front = Front(tmp_path, {"ann": ()}, "--upstream", up.url, "--slots", 3)
    with front, ThreadPoolExecutor(5) as pool:

        def ask(tokens, stream):
            body = {"messages": user(f"say {tokens}"), "stream": stream}
            return pool.submit(front.http("ann").post, CHAT, json=body)

        def queue():
            return front.queue("ann")["data"]

        up.pause(after_steps=20)
        cancelled = ask(1000, stream=True)
        (row,) = until(queue)
        answers = {100: ask(100, stream=True), 101: ask(101, stream=False)}
        until(lambda: len(up.engine.running) == 3)
        answers[102] = ask(102, stream=True)
        until(lambda: len(queue()) == 4)
        old_pid = front.pid
        restarted = cli("restart", "--state-dir", front.state_dir, "--drain", 3600)
        assert restarted.status == 0 and front.pid != old_pid, restarted.err

        answers[103] = ask(103, stream=False)
        until(lambda: len(queue()) == 5)
        assert len(up.posts) == 3  # The old process's calls still hold their slots.
        assert cli("cancel", row["id"], "--state-dir", front.state_dir).status == 0
        assert "cancelled by the operator" in cancelled.result().text
        until(lambda: up.posts[0].outcome == "cancelled")
        up.resume()
        for tokens, answer in answers.items():
            text = answer.result().raise_for_status().text
            assert re.findall(r" w(\d+)", text) == [str(n) for n in range(tokens)]
            assert '"error"' not in text
        assert len(up.posts) == 5
        until(lambda: not is_running(str(old_pid)))
        used = cli("usage", "--state-dir", front.state_dir, "--json").json["total"]
    assert 0 < used["output_tokens"] - sum(answers) <= 20
