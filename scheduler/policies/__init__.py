"""The scheduling policies, each of which is a subclass of `core.queueing.policy.Policy`.

Each policy that can serve has a file of its own. `boost` is the default, and `deadline` extends it.
`simulation_baselines` has the policies that exist only to be compared with.
"""

from scheduler.core.queueing.policy import Policy
from scheduler.errors import InferQueueError
from scheduler.policies.boost_short_requests import Boost
from scheduler.policies.fifo import Fifo
from scheduler.policies.memory_constrained_shortest_first import MemoryConstrained
from scheduler.policies.shortest_expected_first import ShortestExpectedFirst
from scheduler.policies.shortest_first_with_aging import ShortestFirstWithAging
from scheduler.policies.simulation_baselines import (
    FifoLru,
    FifoWithMemoryReserve,
    OracleSrpt,
    StaticBatch,
)
from scheduler.policies.ttft_deadline import Deadline


def _by_name(*policies: Policy) -> dict[str, Policy]:
    return {policy.name: policy for policy in policies}


# A server can run these. The console's number keys select them in this order.
LIVE = _by_name(
    Fifo(),
    ShortestExpectedFirst(),
    ShortestFirstWithAging(),
    MemoryConstrained(),
    Boost(),
    Deadline(),
)
BASELINES = _by_name(OracleSrpt(), FifoWithMemoryReserve(), StaticBatch(), FifoLru())


def find_policy(name: str, simulated: bool = False) -> Policy:
    """Returns the scheduling policy of this name, or raises an error that lists the choices.

    Baseline policies, which exist only for comparison, are allowed only if `simulated` is true.
    """
    choices = LIVE | BASELINES if simulated else LIVE
    if name in choices:
        return choices[name]
    problem = "runs only in simulations" if name in BASELINES else "does not exist"
    raise InferQueueError(f"Policy {name!r} {problem}. Choose from: {', '.join(choices)}.")
