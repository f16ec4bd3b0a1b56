"""OpenAI's API, with the extensions of vLLM and llama-server, and the rerank routes of others.

`routes.py` lists the routes. `chat_completions.py` handles a chat completion, whose body
`chat_request.py` parses. `text_completions.py`, `embeddings.py`, `rerank.py` and `responses/` each
handle one more endpoint, and `errors.py` formats errors for all of them.
"""
