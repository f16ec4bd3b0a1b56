"""Measures replicas on Ray: their throughput, the cost of a fault, and the dispatcher's capacity.

It runs in a network namespace with no route out, so the 135M model must have been pulled before.
"""

from __future__ import annotations

import argparse

from benchmarks.cluster import dispatcher_capacity, replica_failures, replica_scaling
from benchmarks.harness.network_namespaces import rerun_isolated

_PARTS = {
    "scaling": replica_scaling.main,
    "faults": replica_failures.main,
    "dispatcher": dispatcher_capacity.main,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("part", choices=_PARTS)
    part = parser.parse_args().part
    rerun_isolated()
    _PARTS[part]()


if __name__ == "__main__":
    main()
