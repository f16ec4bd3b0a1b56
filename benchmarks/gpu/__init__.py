"""Checks a GPU box, with no network, and writes a report.

`harness` loads the model once and starts servers on it. `engine` checks offloading and pauses,
`backend` what differs on a GPU, and `serving` throughput, drafts and the chosen batch.
"""
