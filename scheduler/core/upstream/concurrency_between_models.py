"""Gives turns to an upstream's models that do not fit in its memory together.

Ollama and llama-server's router unload one model to load another, so requests that alternate
between two such models would each wait for a load. They do not tell which models fit together.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from scheduler.core.upstream.concurrency_limit import ConcurrencyLimit

# A model that others wait for keeps its turn for this many times the loads that a swap costs,
_TURN_LOADS = 2.5
# within these bounds.
_SHORTEST_TURN_S = 5.0
_LONGEST_TURN_S = 60.0
# A client often sends its next request at once, so a model keeps its turn through a short pause.
_PAUSE_S = 0.5


class ModelTurns:
    """Learns which of one upstream's models evict each other, and keeps their requests apart."""

    def __init__(self) -> None:
        self._rivals: set[frozenset[str]] = set()
        self._loaded: set[str] = set()
        self._active_at: dict[str, float] = {}  # When each model last had a request.
        # Each model that has requests but cannot run them yet, and since when. The oldest is first.
        self._wanted_since: dict[str, float] = {}

    def held(
        self, models: Mapping[str, ConcurrencyLimit], waiting: Collection[str], now: float
    ) -> set[str]:
        """Returns the models that must start no request now. `waiting` have requests to start."""
        running = {name for name, model in models.items() if model.in_flight}
        loaded = {name for name, model in models.items() if model.is_loaded}
        for evicted in self._loaded - loaded:
            self._rivals |= {frozenset((evicted, name)) for name in running - self._loaded}
        self._rivals = {pair for pair in self._rivals if not pair <= loaded}
        self._loaded = loaded

        self._active_at |= dict.fromkeys((*running, *waiting), now)
        self._active_at = {n: at for n, at in self._active_at.items() if now < at + _PAUSE_S}
        wanted = (set(waiting) - running) | (running - loaded)
        self._wanted_since = {n: at for n, at in self._wanted_since.items() if n in wanted}
        for name in sorted(wanted):
            self._wanted_since.setdefault(name, now)
        held: set[str] = set()
        for name, since in self._wanted_since.items():
            rivals = {other for pair in self._rivals if name in pair for other in pair} - {name}
            rivals &= models.keys()
            if name in running:
                # Its request waits at the upstream, perhaps for a busy model to become idle.
                rivals |= running & loaded
            elif name in held:
                continue
            swap_s = models[name].times.load_s + max(
                (models[r].times.load_s for r in rivals), default=0.0
            )
            turn_s = min(max(_TURN_LOADS * swap_s, _SHORTEST_TURN_S), _LONGEST_TURN_S)
            is_due = now - since >= turn_s
            has_turn = rivals & running or (not is_due and rivals & loaded & self._active_at.keys())
            if has_turn and name not in running:
                held.add(name)
            if is_due or not has_turn:
                held |= rivals
        return held
