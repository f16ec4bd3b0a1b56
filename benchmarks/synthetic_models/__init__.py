"""Writes small GGUF models that run on real llama.cpp, so that nothing has to be downloaded.

`gguf_writer` writes the file format. `architectures` and `vision_models` fill it with random
weights, and `scripted_model` with weights that make the model say a chosen text.
"""
