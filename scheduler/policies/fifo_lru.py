"""The cache's baseline: service by arrival, and eviction of the least recently used."""

from scheduler.policies.fifo import Fifo


class FifoLru(Fifo):
    name = "fifo-lru"
    promise = "Arrival order, with the same pool, host tier and sharing; the oldest prefix goes."
    evicts_by_age = True
