"""The self-check of a GPU machine, which is run as `python -m benchmarks.gpu`.

`harness` loads the model once and starts servers on it. `offload_checks` covers offloading and
preemption, `backend_checks` the ways in which GPU back ends differ from the CPU's, and
`serving_checks` throughput, speculation and the batch size. Each check is a generator of verdicts,
and the report shows it under its function's name.
"""
