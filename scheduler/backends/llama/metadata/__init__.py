"""Reads what a GGUF says about its model, without loading the weights.

`gguf_model_info` reads the facts that clients see, `sampling_defaults` the sampling parameters that
the model's makers recommend, and `model_kind` whether the model generates, embeds or reranks.
"""
