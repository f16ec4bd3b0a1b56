"""Where a burst's time goes: with every slot busy, and in the tail, where some stand empty.

Each recording is then simulated under FIFO and boost, so that only the order differs.
"""

from __future__ import annotations

import json
import random
import subprocess
from collections import defaultdict

from benchmarks.common import COMMAND, serving
from benchmarks.peer import BURST_SEEDS, MAX_TOKENS, REQUESTS
from workloads.traffic import prompts
from workloads.traffic.bench import Target
from workloads.traffic.schedule import Traffic

_SLOTS = 4


def main() -> None:
    sums: dict[str, float] = defaultdict(float)
    for seed in BURST_SEEDS:
        rows = prompts.draw(REQUESTS, "mixed", random.Random(seed))
        with serving("--slots", _SLOTS) as served:
            burst = Target(served.url, max_tokens=MAX_TOKENS).run(rows, Traffic(), seed)
            run = served.run()
            recording = str(served.recording)
            flags = ["--cost", recording, "--predictor", "column", "--policies", "fifo,boost"]
            printed = subprocess.check_output([*COMMAND, "compare", recording, *flags, "--json"])
            simulated = json.loads(printed)["policies"]
        ends = sorted(record.end.t for record in run.records if record.end)
        tail_s = ends[-1] - ends[-_SLOTS]
        in_tail = sum(sample.generated for sample in run.samples if sample.t > ends[-_SLOTS])
        figures = {
            "full_s": burst.last_answer_s - tail_s,
            "full_tokens": burst.tokens - in_tail,
            "tail_s": tail_s,
            "tail_tokens": in_tail,
            "copy_s": sum(sample.copy_s for sample in run.samples),
            **{f"simulated_{name}_s": one["latency"]["max"] for name, one in simulated.items()},
        }
        print(seed, {name: round(value, 1) for name, value in figures.items()}, flush=True)
        for name, value in figures.items():
            sums[name] += value
    print("means", {name: round(total / len(BURST_SEEDS), 1) for name, total in sums.items()})


if __name__ == "__main__":
    main()
