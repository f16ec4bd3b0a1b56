"""Helpers that benchmarks and tests share. Nothing here is a benchmark itself.

`servers` starts InferQueue, and `upstream_servers` starts llama-server or Ollama.
`measuring` builds requests and reads figures.
`network_namespaces` and `ray_nodes` build a Ray cluster with no route out. `misbehaving_client`
generates abusive traffic, `attention_shapes` looks inside llama.cpp's graphs, and
`reference_embeddings` computes the expected outputs with `transformers`. `dialect_clients` asks
questions in each API, `reference_answers` compares the answers with an undisturbed server's, and
`process_watcher` follows a server's processes. `simulated_recordings` writes a long history,
and `certificates` writes throwaway TLS certificates.
"""
