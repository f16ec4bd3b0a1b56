"""Fits a model to the available memory, and loads it.

`open_gguf` wraps the llama.cpp calls that create a model and a context. `memory_profiler` uses them
as a dry run, to measure a layout without allocating it. `device_layout` chooses the KV cache's size
and the layers on each GPU from those measurements, and `model_loader` does the real load.
"""
