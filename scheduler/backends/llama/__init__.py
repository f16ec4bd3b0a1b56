"""The llama.cpp backend, built on its low-level C API. Importing any module here loads llama.cpp.

`engine` executes the scheduler's step plans. It fills a `token_batch`, changes the KV cache through
`kv_cache_ops`, picks tokens in `sampling`, prefills images in `multimodal`, and moves slow work off
the step with `background_jobs`. `draft_model` runs the small model of speculative decoding, and
`embedding_engine` takes the engine's place for models that embed or rerank.

`loading` fits a model to the `devices` and loads it, and `memory_estimates` tells in advance what
it will take. `tokenizer` and `metadata` need only a GGUF's header. `bindings` sets up the library.
"""
