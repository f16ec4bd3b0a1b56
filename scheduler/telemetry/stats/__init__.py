"""Statistics over request records, for the reports, the simulator and the console.

`request_summary` gives latency, TTFT and throughput, using `percentiles` to keep its memory
bounded. `bottleneck_diagnosis` says what limited a run, and which setting to change.
"""
