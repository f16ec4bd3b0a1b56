"""Kills a busy server with SIGKILL at random moments, and starts it again on the same state."""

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

import httpx

from benchmarks.harness.servers import IQ_CONSOLE, SMALL_MODEL, free_port, wait_for_health
from workloads.analysis.recorded_run import RecordedRun
from workloads.workload_row import user_turn

_CLIENTS = 6
_TROUBLE = ("Traceback", "Error", "Learning anew", "cannot")


def _ask_until_refused(url: str, client: int, answered_at: dict[str, float]) -> None:
    with suppress(httpx.HTTPError), httpx.Client(trust_env=False, timeout=60) as http:
        for number in itertools.count():
            text = f"What is {client} times {number}?"
            body = {"messages": user_turn(text), "max_tokens": 4 + 3 * client}
            http.post(f"{url}/v1/chat/completions", json=body).raise_for_status()
            answered_at[text] = time.monotonic()


def kill_once(folder: Path, draw: random.Random) -> tuple[int, list[float], str]:
    """How many had finished, how long before the kill each lost one had, and any complaint."""
    port = free_port()
    before = set(folder.glob("recordings/*"))
    flags = (
        "--model",
        SMALL_MODEL,
        "--port",
        str(port),
        "--state-dir",
        str(folder),
        "--record-text",
    )
    command = [*IQ_CONSOLE, "serve", "--threads", "1", *flags]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    answered_at: dict[str, float] = {}
    clients = []
    try:
        if draw.random() < 0.25:
            time.sleep(draw.uniform(0, 5))  # while it starts
        else:
            wait_for_health(url := f"http://127.0.0.1:{port}")
            for client in range(_CLIENTS):
                arguments = (url, client, answered_at)
                clients.append(threading.Thread(target=_ask_until_refused, args=arguments))
                clients[-1].start()
            time.sleep(draw.uniform(0, 14))  # past the predictor's first save
    finally:
        killed_at = time.monotonic()
        process.kill()
    said = process.communicate()[1]
    for thread in clients:
        thread.join()
    recorded = {
        record.arrival.text
        for path in set(folder.glob("recordings/*")) - before
        if path.stat().st_size
        for record in RecordedRun.read(path).records
        if record.end and record.end.outcome == "completed"
    }
    lost_s = [killed_at - at for text, at in answered_at.items() if text not in recorded]
    return len(answered_at), lost_s, said if any(word in said for word in _TROUBLE) else ""


def main(kills: int, folder: Path) -> None:
    draw = random.Random(0)
    finished, lost, complaints = zip(*(kill_once(folder, draw) for _ in range(kills)), strict=True)
    lost_s = list(itertools.chain(*lost))
    print(
        f"{kills} kills, {sum(finished)} finished, {len(lost_s)} not recorded, the oldest "
        f"{max(lost_s, default=0):.2f} s before its kill; "
        f"{sum(map(bool, complaints))} starts complained",
        *filter(None, complaints),
    )
    sys.exit(max(lost_s, default=0) > 1 or any(complaints))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]), Path(scratch))
