"""Inference backends, which execute the step plans that the scheduler makes.

`interface` defines two protocols: `Engine` runs a model, and `Codec` is its tokenizer and chat
template. `engine_factory` opens the implementation that `--model` names. `llama` runs real models
on llama.cpp, and `mock` only sleeps for as long as the cost model says. `compact_top_logprobs` is
outside `llama` so that a process can receive log-probabilities from a remote replica without
loading llama.cpp.
"""
