"""Image input, through llama.cpp's multimodal library, mtmd.

`projector` counts an image's tokens, and encodes the image into embeddings for the language model.
`image_prefill` feeds those embeddings into the KV cache a piece at a time, between decode steps.
"""
