"""Tokenizes text for a GGUF model, and compiles grammars for its vocabulary.

`codec` implements the `Codec` protocol. It tokenizes with llama.cpp, or with `wordpiece` for BERT
models, and keeps long passages in a `tokenization_cache`. `embedding_special_tokens` finds the
tokens around an embedding input, and `grammar_compiler` builds llguidance's matchers. Native code
that recurses on a client's input goes through `run_on_large_stack`.
"""
