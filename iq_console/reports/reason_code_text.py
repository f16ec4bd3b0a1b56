"""Turns the scheduler's reason codes into English: why a request waits, was preempted, or ended."""

from __future__ import annotations

from collections.abc import Sequence

from scheduler.core.events import ReplicaChanged

# Each wait reason has a label of at most 16 characters for a table's column, and a sentence.
WAIT_REASONS = {
    "in turn": ("in turn", "it waits for a slot, in the policy's order"),
    "overtakes": ("ahead of longer", "it goes before earlier requests with longer predictions"),
    "overtaken": ("behind shorter", "later requests with shorter predictions go before it"),
    "prompt": ("long prompt", "its work is mostly prefill, and smaller requests go before it"),
    "aged": ("waited long", "it has waited so long that no new request of its tenant can pass it"),
    "due": ("TTFT at risk", "its first token would be late, so it was moved up"),
    "paused": ("paused", "it was preempted, and will resume where it stopped"),
    "memory": ("needs memory", "a slot is free, but the KV cache has too little space for it"),
    "disk": ("disk read", "its prefix is being read from the disk cache"),
    "prefix": ("same prompt", "another request is prefilling the prefix that they share"),
    "share": ("over share", "its tenant has had more than its fair share, so others go first"),
    "model": ("for its model", "its model is not loaded, or is being swapped out"),
    # The console shows one of the next four in place of "model".
    "unloaded": ("model not loaded", "its model is not in memory, and waits to be swapped in"),
    "loading": ("model loading", "its model is being loaded"),
    "failed": ("model failed", "its model could not be loaded"),
    "swapping": ("model swapping", "its model is being swapped out for another"),
    "changing": ("model changing", "its model was changed, and the old version is finishing"),
    "upstream": ("for its upstream", "its upstream is down, is full, or is running another model"),
    "down": ("upstream down", "no upstream of its model is serving"),  # Only the console says this.
    "reserved": ("slot kept free", "the last slot is kept for a short request or another tenant's"),
    "cache": ("spares the cache", "its prompt would evict conversations that are about to go on"),
    "front": ("put first", "the operator moved it to the front"),
    "held": ("held", "the operator is holding it"),
}
# Recordings made by earlier releases have two more names. Only `explain` and the API say "restart".
_RECORDED_WAIT_REASONS = WAIT_REASONS | {
    "short": WAIT_REASONS["overtakes"],
    "long": WAIT_REASONS["overtaken"],
    "restart": ("restart", "a restart of the server hands it to the next run"),
}
# These complete the phrase "batch limited by ...", under `--slots auto`.
BATCH_LIMITS = {"compute": "compute", "memory": "memory", "cap": "the cap"}
# Each source of an upstream's limit has a short label, and completes "It has 4 slots, ...".
LIMIT_SOURCES = {
    "told": ("its own", "which is the number that it reports"),
    "probing": ("probing", "and more are tried until it makes a request wait"),
    "measured": ("measured", "which is how many it was seen to run at once"),
    "memory": ("KV cache", "which is how many its KV cache holds"),
    "shared": ("shared", "which is what its other clients leave free"),
    "--slots": ("--slots", "as --slots or the config says"),
}
# These complete the sentence "The request ended since ...".
END_REASONS = {
    "stop": "the model ended its answer",
    "length": "it reached its limit of output tokens",
    "rate_limit": "its API key was over a rate limit or concurrency limit",
    "budget": "a budget of tokens had too little left",
    "queue_full": "the queue was full",
    "work_limit": "the queue held more than --max-queued-work",
    "held": "its tenant was held, and had too many requests waiting",
    "context": "its prompt was longer than the context",
    "queue_timeout": "it did not start within --queue-timeout",
    "client": "its client disconnected, or cancelled it",
    "operator": "the operator cancelled it",
    "server": "its API key had too much output that its clients had not read",
    "draining": "the server was stopping",
    "shutdown": "the server stopped",
    "model": "its model could not be loaded",
    "changed": "its model was changed before it started, so it was queued again",
    "unlisted": "its model is no longer listed",
    "worker": "the worker died",
    "crash": "the engine kept crashing on it, even when it ran alone",
    "upstream_error": "its upstream answered with an error, which the response gave",
    "upstream_lost": "its upstream stopped before the answer was complete",
    "upstream_refused": "its upstream refused the server's API key or URL",
    "error": "the server met an error, which the response gave",
}
_PREEMPTION_LABELS = {
    "memory": "paused for memory",
    "batch": "paused for compute",
    "lost": "paused by a fault",
    "swap": "paused for a swap",
    "restart": "paused for a restart",
    "replica": "paused by its replica's loss",
}
# A request that migrated very often is shown with only its last replicas.
MAX_REPLICAS_NAMED = 8


def wait_label(reason: str) -> str:
    """Returns a label for why a request waits, such as "needs memory", or the code if unknown."""
    label, _ = _RECORDED_WAIT_REASONS.get(reason, (reason, reason))
    return label


def wait_explanation(reason: str) -> str:
    """Returns a sentence that explains why a request waits, or the code if that is unknown."""
    _, explanation = _RECORDED_WAIT_REASONS.get(reason, (reason, reason))
    return explanation


def preemption_label(cause: str, is_tenant: bool) -> str:
    """Returns a label for why a request was preempted, such as "paused for memory".

    If `is_tenant` is True, `cause` names the tenant whose request displaced this one. Otherwise
    `cause` is a reason code.
    """
    if is_tenant:
        return f"paused for {cause}"
    return _PREEMPTION_LABELS.get(cause, "paused")


def replica_state(replica: ReplicaChanged) -> str:
    """Returns the word for a replica's state. An upstream is "down" or "removed", and not lost."""
    words = {"lost": "down", "drained": "removed"} if replica.upstream else {}
    return words.get(replica.state, replica.state)


def server_name(replica: ReplicaChanged, with_version: bool = False) -> str:
    """Names an upstream's kind of server, such as "vLLM", or says "upstream" if it is unknown."""
    server = replica.upstream
    if server is None or server.kind in ("", "other"):
        return "upstream"
    return f"{server.kind} {server.version}".strip() if with_version else server.kind


def replicas_sentence(replicas: Sequence[str]) -> str:
    return f"It ran on replica {', and then on '.join(replicas[-MAX_REPLICAS_NAMED:])}."


def cache_miss_label(miss: str | None, changed_at: int | None) -> str:
    """Says why a prompt missed the prefix cache: "new", "evicted" or "changed at token N"."""
    if miss == "changed":
        return f"changed at token {changed_at or 0:,}"
    return miss or ""
