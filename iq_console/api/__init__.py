"""The HTTP server, which speaks the APIs of OpenAI, Anthropic, Ollama and llama-server.

The code calls each of these APIs a dialect. A chat completion passes through five files:

1. `app.py` authenticates the request, applies its rate limits, and calls its route's handler.
2. `dialects/openai/chat_completions.py` has that handler. It later formats the response's chunks.
3. `prompts/chat_prompt.py` renders and tokenizes the chat, and builds a `Task` for each answer.
4. `submit_and_receive.py` submits the tasks to the scheduler, and receives their tokens.
5. `send_response.py` sends the response, whole or as a stream.

On the way, the body becomes a `ChatRequest` (messages and tools), and then a `GenerationRequest`
(tokenized `Task`s). Once submitted, it is a `Generation`, which buffers the output.

`http_server.py` runs uvicorn under `app.py`. `dialect_interface.py` and `errors.py` hold the types
that the dialects share with it, and `status_routes.py` serves /health and /metrics.
`colleagues/` shows callers their own limits and requests, with the places in the queue that
`queue_positions.py` keeps.
`forwarding/` takes the place of steps 2 and 3 for a model that an upstream runs.
`access/` has API keys and rate limits, `http/` has bodies and connections, and `output/` parses
answers. `stored_responses/` keeps the responses that a client may continue, and
`adopted_requests.py` accounts for the requests that a restart hands to this process.
"""
