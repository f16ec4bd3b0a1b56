"""Decides how models fit into memory: the size of each KV cache, and which layers go on a GPU.

`fit_to_memory` places one model, and `split_kv_budget` shares memory among several. Neither calls
llama.cpp: the backend measures the sizes and passes them in. `describe_memory_use` prints the
result.
"""
