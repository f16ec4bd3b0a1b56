"""Decides when a workload's requests are sent, makes up prompts, and sends them to a server.

`send_schedule` gives each row a time, using `arrival_processes`. `built_in_prompts` and
`synthetic_agents` supply text when there is no file. `load_generator` submits requests to a server
in this process, and `http_benchmark` sends them to any server over HTTP.
"""
