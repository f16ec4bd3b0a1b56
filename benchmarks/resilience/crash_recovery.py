"""Kills a busy server with SIGKILL at random moments, and restarts it on the same state directory.

The argument is the number of kills. The run fails if a start reports trouble, or if a request that
finished over a second before a kill is missing from the recording.
"""

from __future__ import annotations

import itertools
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.harness.servers import IQ_CONSOLE, SMALL_MODEL, free_port, wait_for_health
from workloads.analysis.load_recorded_run import RecordedRun
from workloads.workload_row import user_turn

_CLIENTS = 6
_SHARE_KILLED_WHILE_STARTING = 0.25
_MAX_LOST_AGE_S = 1.0
# Any of these in a server's log means that its start was not clean.
_TROUBLE_WORDS = ("Traceback", "Error", "Learning anew", "cannot")


class Crash(NamedTuple):
    """What one kill cost."""

    finished: int  # The requests that clients saw finish.
    lost_ages_s: list[float]  # How long before the kill each unrecorded request had finished.
    troubled_log: str  # The server's log, if it reports trouble.


def _ask_until_killed(url: str, client: int, finished_at: dict[str, float]) -> None:
    with suppress(httpx.HTTPError), httpx.Client(trust_env=False, timeout=60) as http:
        for number in itertools.count():
            text = f"What is {client} times {number}?"
            body = {"messages": user_turn(text), "max_tokens": 4 + 3 * client}
            http.post(f"{url}/v1/chat/completions", json=body).raise_for_status()
            finished_at[text] = time.monotonic()


def start_and_kill(state_dir: Path, rng: random.Random) -> Crash:
    port = free_port()
    earlier_recordings = set(state_dir.glob("recordings/*"))
    command = [*IQ_CONSOLE, "serve", "--threads", "1", "--model", SMALL_MODEL, "--record-text"]
    command += ["--port", str(port), "--state-dir", str(state_dir)]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    finished_at: dict[str, float] = {}
    clients = []
    try:
        if rng.random() < _SHARE_KILLED_WHILE_STARTING:
            time.sleep(rng.uniform(0, 5))
        else:
            url = f"http://127.0.0.1:{port}"
            wait_for_health(url)
            for client in range(_CLIENTS):
                thread = threading.Thread(target=_ask_until_killed, args=(url, client, finished_at))
                thread.start()
                clients.append(thread)
            time.sleep(rng.uniform(0, 14))  # This range includes the predictor's first save.
    finally:
        killed_at = time.monotonic()
        process.kill()
    _, log = process.communicate()
    for thread in clients:
        thread.join()

    recorded_texts = {
        record.arrival.text
        for path in set(state_dir.glob("recordings/*")) - earlier_recordings
        if path.stat().st_size
        for record in RecordedRun.read(path).records
        if record.end and record.end.outcome == "completed"
    }
    lost_ages_s = [killed_at - at for text, at in finished_at.items() if text not in recorded_texts]
    has_trouble = any(word in log for word in _TROUBLE_WORDS)
    return Crash(len(finished_at), lost_ages_s, log if has_trouble else "")


def main(kills: int) -> None:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as state_dir:
        crashes = [start_and_kill(Path(state_dir), rng) for _ in range(kills)]
    lost_ages_s = [age_s for crash in crashes for age_s in crash.lost_ages_s]
    oldest_s = max(lost_ages_s, default=0)
    troubled_logs = [crash.troubled_log for crash in crashes if crash.troubled_log]
    print(
        f"{kills} kills, {sum(crash.finished for crash in crashes)} finished, "
        f"{len(lost_ages_s)} not recorded, the oldest {oldest_s:.2f} s before its kill; "
        f"{len(troubled_logs)} starts complained",
        *troubled_logs,
    )
    if oldest_s > _MAX_LOST_AGE_S or troubled_logs:
        sys.exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
