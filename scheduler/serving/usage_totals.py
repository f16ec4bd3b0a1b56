"""Makes one replica's sample speak for the whole server, as its readers expect."""

from __future__ import annotations

from collections.abc import Collection

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.kvcache.usage_report import MAX_LISTED_CONVERSATIONS

_SUMMED = (
    *("running", "kv_running", "kv_idle", "kv_paused", "kv_tokens"),
    *("host_tokens", "host_limit_tokens", "host_bytes", "host_limit_bytes"),
)


class Totals:
    def __init__(self) -> None:
        self._latest: dict[str, ev.Sample] = {}
        self._caches: dict[str, dict[str, ev.CacheUsage]] = {}  # by model, and then replica

    def forget(self, replica: str) -> None:
        self._latest.pop(replica, None)
        for caches in self._caches.values():
            caches.pop(replica, None)

    def add(self, sample: ev.Sample, replicas: int) -> ev.Sample:
        """Its steps, tokens and costs stay its own."""
        self._latest[sample.replica] = sample
        if sample.cache is not None:
            self._caches.setdefault(sample.model, {})[sample.replica] = sample.cache
        every = self._latest.values()
        gpus = [one.gpu for one in every if one.gpu]
        used, total, busy = (sum(gpu[n] for gpu in gpus) for n in range(3))
        own = (sample.running, sample.kv_running, sample.kv_idle, sample.kv_tokens, sample.gpu)
        return replace(
            sample,
            **{name: sum(getattr(one, name) for one in every) for name in _SUMMED},
            oldest_reservation_s=max(one.oldest_reservation_s for one in every),
            gpu=(used, total, busy // len(gpus)) if gpus else None,
            cache=sample.cache and _together(self._caches[sample.model].values()),
            own=ev.ReplicaGauges(*own),
            replicas=replicas,
        )


def _together(caches: Collection[ev.CacheUsage]) -> ev.CacheUsage:
    holdings = sorted((h for one in caches for h in one.largest), key=lambda h: -h.pool - h.host)
    counts = ((one.conversations, one.shared_pool, one.shared_host, one.host) for one in caches)
    return ev.CacheUsage(
        tuple(holdings[:MAX_LISTED_CONVERSATIONS]), *map(sum, zip(*counts, strict=True))
    )
