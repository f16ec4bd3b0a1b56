"""Reads a workload from any supported file: JSON, CSV, plain prompts, a trace or a recording.

`detect_format` recognises a file by its content. `json_records` or `csv_records` splits it into
records (JSON objects or CSV rows), and `json_csv_to_rows` turns each into requests, as
`WorkloadRow`s, with `prefix_cache_traces` and `aiperf_inputs` for those layouts.
`recording_to_rows` reads InferQueue's own event logs. `csv_footers` and `numbers_and_dates` cope
with what spreadsheets add.
"""

from workloads.readers.detect_format import read_rows, read_workload

__all__ = ["read_rows", "read_workload"]
