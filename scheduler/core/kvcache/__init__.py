"""The KV cache of one model on one replica, with its prefix cache and offload to host memory.

A cell is the KV state of one token. Nothing here holds real state: these modules keep the books,
and emit the operations of `step_plan` for the engine to carry out.

The scheduler uses `manager`, which does the `prefix_lookup` of waiting requests and the
`prefix_pinning` of running ones. Cached tokens form a `prefix_tree`, whose cells `tiered_store`
moves between the KV cache and `host_memory`. Eviction takes first from tenants that are over their
`tenant_quotas`, and then follows `eviction_policy`, which rests on `reuse_prediction`.
`quota_protection` counts what the quotas put out of a request's reach. `migration` moves a
request's cells to another replica, and `usage_by_conversation` counts cells for the console.
"""
