"""Real runs for demos. `scripts/record_demos.py` makes them."""

from pathlib import Path

_STORIES = {
    "blocked-fifo": "A long job blocks FIFO, and a switch clears the queue",
    "starved-sejf": "Shortest-first holds a long job back; boost starts it within its window",
    "full-pool": "Three tenants share a full KV pool, and nobody fails",
    "agents": "Six agents outgrow the pool, and keep their cache",
}


def bundled() -> dict[Path, str]:
    """Each recording's path, and its story."""
    return {Path(__file__).parent / f"{name}.jsonl": story for name, story in _STORIES.items()}


def find(path: Path) -> Path:
    """The bundled recording of that name, unless there is such a file."""
    named = (own for own in bundled() if own.stem == str(path))
    return path if path.exists() else next(named, path)
