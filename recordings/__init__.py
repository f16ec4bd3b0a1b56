"""Recordings of real runs, bundled as demos for `iq-console replay`.

`scripts/record_demos.py` makes them.
"""

from pathlib import Path

_DESCRIPTIONS = {
    "blocked-fifo": "A long request blocks FIFO, and a policy switch clears the queue",
    "starved-sejf": "Shortest-first starves a long request, and boost starts it in time",
    "full-pool": "Three tenants share a full KV cache, and no request fails",
    "agents": "Six agents outgrow the KV cache, and keep their cached prefixes",
}


def bundled() -> dict[Path, str]:
    """Return the path of each bundled recording, with a line that describes it."""
    folder = Path(__file__).parent
    return {folder / f"{name}.jsonl": description for name, description in _DESCRIPTIONS.items()}


def find(path: Path) -> Path:
    """Resolve a name such as `blocked-fifo` to its bundled recording, unless such a file exists."""
    if path.exists():
        return path
    return next((recording for recording in bundled() if recording.stem == str(path)), path)
