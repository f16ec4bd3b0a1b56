"""Servers that InferQueue can schedule for, as the tests start them.

vLLM and SGLang need a GPU, so `stand_in_kinds` imitates them and a plain OpenAI-compatible server.
The three share `stand_in` (HTTP, faults and the record of requests), `stand_in_engine` (the queue,
the KV cache and the prefix cache) and `stand_in_answers` (each route's reply). `real_servers`
starts the real llama-server and the real Ollama on tiny models, and `front` runs `iq-console
serve` in front of any of them.
"""
