"""Speaks to upstreams: the other servers, such as vLLM or Ollama, that InferQueue schedules for.

`address.py` says where an upstream is. `probe.py` asks which server it is and which models it has,
and returns the types of `server_info.py`. `probe_load.py` asks how busy it is. Both call it through
`probe_session.py`, and no other file here does I/O.

`routes.py` lists all that a client may have called. `request_facts.py` reads a request for the
queue, and `request_body.py` edits the few fields that are ours. `answer_reader.py` passes the
answer on, while it decodes `answer_parts.py` and counts with `token_counts.py`.

`scheduler/core/upstream` decides when a request starts, and `scheduler/serving/upstream` sends it.
"""
