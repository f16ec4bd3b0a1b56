"""Turns a `--model` argument into a local GGUF file, from Hugging Face or from Ollama's store.

`pull` is the entry point. It fetches a GGUF with `resumable_download`, or converts one of the small
starter models for a first run with `smollm_to_gguf` or `bert_to_gguf`. `ollama_store` finds a model
that Ollama has pulled and reads its Modelfile, whose template `go_template_to_jinja` translates.
"""
