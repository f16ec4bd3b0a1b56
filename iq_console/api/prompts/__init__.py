"""Turns a parsed request of any dialect into a `GenerationRequest`: tokens and sampling parameters.

There is one builder for each kind of prompt: `chat_prompt.py`, `raw_prompt.py` and
`embedding_inputs.py`. Prompts that are too long are cut by `chat_truncation.py` and
`embedding_truncation.py`. A chat also uses `attachments.py`, `images.py`, `json_schemas.py` and
`conversation_hints.py`. The request fields that all dialects share are in `sampling_params.py` and
`reasoning_params.py`, and those that are rejected are in `unsupported_params.py`.

This code runs on the tenants' threads, and not on the event loop.
"""
