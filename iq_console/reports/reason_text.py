"""The scheduler's reasons, in an operator's words."""

from __future__ import annotations

from collections.abc import Sequence

# Why a request waits: in a column, and in full.
WAIT_REASONS = {
    "in turn": ("in turn", "it waits for a slot, in the policy's order"),
    "overtakes": ("ahead of longer", "it goes before some that came earlier and look longer"),
    "overtaken": ("behind shorter", "some that came later look shorter, and go before it"),
    "prompt": ("long prompt", "most of its work is its prompt, and some with less go before it"),
    "aged": ("waited long", "it has waited so long that no newcomer of its tenant can pass it"),
    "due": ("due", "its first token would be late, so it was moved up"),
    "paused": ("paused", "it gave up its slot or its cells, and goes on where it stopped"),
    "memory": ("needs memory", "a slot is free, but the KV pool has too little room for it"),
    "prefix": ("same prompt", "another request is reading the prompt that they share"),
    "share": ("over share", "its tenant has had more than its share, and yields to the others"),
    "model": ("for its model", "its model is not loaded, or is making way for another"),
    # The console tells these four apart, in the place of "model".
    "unloaded": ("model not loaded", "its model is not in memory, and waits for its turn"),
    "loading": ("model loading", "its model is being loaded"),
    "failed": ("model failed", "its model could not be loaded"),
    "swapping": ("model swapping", "its model is making way for another"),
    "front": ("put first", "the operator moved it to the front"),
    "held": ("held", "the operator is holding it"),
}
# Recordings made by earlier releases have these names.
_STORED_REASONS = WAIT_REASONS | {
    "short": WAIT_REASONS["overtakes"],
    "long": WAIT_REASONS["overtaken"],
}
BATCH_LIMITS = {"compute": "compute", "memory": "memory", "cap": "the cap"}
END_REASONS = {
    "stop": "the model ended its answer",
    "length": "it reached its cap",
    "rate_limit": "its key was over a limit",
    "queue_full": "the queue was full",
    "work_limit": "the queue held too much work",
    "held": "its tenant was held, and had too many waiting",
    "context": "its prompt was over the context",
    "queue_timeout": "it did not start within --queue-timeout",
    "client": "its client left, or cancelled it",
    "operator": "the operator cancelled it",
    "server": "its key held too much that had not been sent",
    "draining": "the server was stopping",
    "shutdown": "the server stopped",
    "model": "its model could not be loaded",
    "unlisted": "its model is no longer listed",
    "worker": "the worker died",
}
_PAUSES = {
    "batch": "paused for compute",
    "lost": "paused by a fault",
    "swap": "paused for a swap",
    "replica": "paused by its replica's loss",
}


def wait_label(reason: str) -> str:
    return _STORED_REASONS[reason][0] if reason in _STORED_REASONS else reason


def wait_explanation(reason: str) -> str:
    return _STORED_REASONS[reason][1] if reason in _STORED_REASONS else reason


def pause_label(whom: str, is_tenant: bool) -> str:
    """From a tenant, or else from the pause's own reason."""
    if is_tenant or whom == "memory":
        return f"paused for {whom}"
    return _PAUSES.get(whom, "paused")


def replicas_sentence(replicas: Sequence[str]) -> str:
    return f"It ran on replica {', and then on '.join(replicas[-8:])}."


def cache_miss_label(miss: str | None, changed_at: int | None) -> str:
    return f"changed at token {changed_at or 0:,}" if miss == "changed" else miss or ""
