"""The KV cache of one model on one replica, with its prefix cache and offload to host memory.

A cell is the KV state of one token. Nothing here holds real state: these modules keep the books,
and emit the operations of `step_plan` for the engine to carry out.

The scheduler uses `manager`, which keeps the `prefix_claims` of waiting requests and pins the
`running_paths`. Cached tokens form a `prefix_tree`, whose cells `tiered_store` moves between the KV
cache and `host_memory`. Eviction takes first from tenants that are over their `tenant_quotas`, and
then follows `eviction_policy`, which rests on `reuse_prediction`. `protected_cells` counts what the
quotas put out of a request's reach. `migration` moves a request's cells to another replica, and
`usage_report` counts cells by conversation.
"""
