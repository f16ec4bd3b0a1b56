"""The usage record: totals by quarter hour, tenant, person and model, which are kept for ever.

`counts` folds events into totals, `store` keeps those in SQLite, and `writer` does both for a
running server.
"""
