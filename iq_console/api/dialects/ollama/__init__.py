"""Ollama's API, under /api.

`routes.py` lists the routes, and handles those that describe models. `chat_and_generate.py` parses
the requests that generate text, and `ndjson_response.py` formats their responses. `embedding.py`
has the two embedding routes. `keep_alive.py` wraps all four, to load and unload models on request.
"""
