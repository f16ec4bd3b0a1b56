"""Reads a workload from any supported file: JSON, CSV, plain prompts, a trace or a recording.

`detect_format` recognises a file by its content. `json_records` or `csv_records` splits it into
records, and `record_to_row` turns each record into rows, with `agent_traces` and `aiperf_inputs`
for those tools' layouts. `recording_to_rows` reads InferQueue's own recordings. `csv_footers` and
`numbers_and_dates` cope with what spreadsheets add.
"""

from workloads.readers.detect_format import read_rows, read_workload

__all__ = ["read_rows", "read_workload"]
