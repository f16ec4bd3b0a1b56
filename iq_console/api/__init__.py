"""The HTTP server, which speaks the APIs of OpenAI, Anthropic, Ollama and llama-server.

A chat completion passes through five files, in this order:

1. `app.py` authenticates the request, applies its rate limits, and calls its endpoint.
2. `dialects/openai/chat_completions.py` is the endpoint. It later formats the response's chunks.
3. `prompts/chat_prompt.py` renders and tokenizes the chat, and builds a `Task` for each answer.
4. `generation.py` submits the tasks to the scheduler's service, and receives their tokens.
5. `reply.py` sends the response, whole or as a stream.

`http_server.py` runs uvicorn under `app.py`. `endpoint.py` and `errors.py` hold the types that the
dialects share with it, and `status_routes.py` serves /health, /metrics and /v1/queue. `access/`
has API keys and rate limits, `http/` has bodies and connections, and `output/` parses answers.
"""
