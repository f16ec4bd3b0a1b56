"""Writes small workload files and recordings for the tests of the readers and the simulations."""

import json
import random

from helpers import write_rows

from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.settings import Settings
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.recordings.recorder import Recorder, Retention


def write_predicted_workload(path):
    """Write 300 requests in bursts of ten, with noisy predictions of their long-tailed lengths."""
    generator = random.Random(0)
    rows = []
    for i in range(300):
        typical = generator.lognormvariate(4.5, 0.9)
        row = {
            "arrival_s": i // 10 * 8,
            "prompt_tokens": 50,
            "output_tokens": 1 + int(typical * generator.lognormvariate(0, 0.4)),
            "predicted_tokens": round(typical),
        }
        rows.append(row)
    return write_rows(path, rows)


def agent_turn(blocks, think_s=2.0, **fields):
    """Return a request of a Claude Code trace whose prompt is the first blocks of 64 tokens."""
    usual = {"in": 64 * blocks, "out": 20, "hash_ids": list(range(blocks)), "stop": "tool_use"}
    return usual | {"think_time": think_s} | fields


def write_agent_trace(path, *turns):
    path.write_text(json.dumps({"id": "t", "block_size": 64, "requests": turns}))
    return path


def write_agent_traces(folder, turns=10):
    """Write eight conversations, whose prompts begin with 20 blocks and grow by one each turn."""
    folder.mkdir()
    for number in range(8):
        write_agent_trace(folder / f"{number}.json", *(agent_turn(20 + n) for n in range(turns)))
    return folder


def record_burst(path, outcome=None, reason=None, max_tokens=4000):
    """Record thirty requests that come at once, of which ten complete.

    The others end with `outcome` and `reason`, or never if there is no outcome.
    """
    about = {"source": "mock", "model": ev.ModelInfo("mock"), "settings": Settings()}
    bus = EventBus(ev.RunStarted(t=0, run="r", format=1, started_at=1e9, cost=GPU_PRIOR, **about))
    recorder = Recorder(bus, path, path.parent, False, Retention())
    generator = random.Random(0)
    sizes = {"prompt_tokens": 20, "max_tokens": max_tokens}
    bus.publish(ev.Arrived(t=id / 1000, id=id, conversation=id, **sizes) for id in range(30))
    for id in range(10):
        done = {"outcome": "completed", "reason": "stop", "output_tokens": generator.randint(2, 40)}
        bus.publish([ev.Started(t=20 * id + 1, id=id), ev.Ended(t=20 * id + 20, id=id, **done)])
    bus.publish([ev.Started(t=200, id=10), ev.Progress(t=400, rows=(ev.ProgressRow(10, 20, 30),))])
    if outcome:
        for id in range(10, 30):
            tokens = 30 if id == 10 else 0
            end = ev.Ended(t=400, id=id, output_tokens=tokens, outcome=outcome, reason=reason)
            bus.publish([end])
    recorder.close()
    return path
