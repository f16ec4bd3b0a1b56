"""Fits a model to the available memory, and loads it.

A *layout* is a KV cache size, with the layers and experts that go on each GPU.
`create_model_and_context` wraps llama.cpp's calls. `memory_profiler` uses them as a dry run, to
measure a layout without allocating it. `device_layout` chooses a layout from those measurements,
and `model_loader` does the real load.
"""
