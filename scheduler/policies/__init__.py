"""The policies, one to a file."""

from scheduler.core.queueing.policy import Policy
from scheduler.errors import InferQueueError
from scheduler.policies.adaptive_aging import Adaptive
from scheduler.policies.baselines import Protect
from scheduler.policies.boost import Boost
from scheduler.policies.deadline import Deadline
from scheduler.policies.fifo import Fifo
from scheduler.policies.fifo_lru import FifoLru
from scheduler.policies.memory_constrained import MemoryConstrained
from scheduler.policies.oracle_srpt import OracleSrpt
from scheduler.policies.shortest_expected_first import ShortestExpectedFirst
from scheduler.policies.static_batch import StaticBatch

# In the order of their keys, 1 to 6.
LIVE: dict[str, Policy] = {
    policy.name: policy
    for policy in (
        Fifo(),
        ShortestExpectedFirst(),
        Adaptive(),
        MemoryConstrained(),
        Boost(),
        Deadline(),
    )
}
BASELINES: dict[str, Policy] = {
    policy.name: policy for policy in (OracleSrpt(), Protect(), StaticBatch(), FifoLru())
}


def find_policy(name: str, simulated: bool = False) -> Policy:
    choices = LIVE | BASELINES if simulated else LIVE
    if name in choices:
        return choices[name]
    problem = "runs only in simulations" if name in BASELINES else "does not exist"
    raise InferQueueError(f"Policy {name!r} {problem}. Choose from: {', '.join(choices)}.")
