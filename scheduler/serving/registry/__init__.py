"""Which models the server offers, and how that follows the config and the models' files.

To *open* a model is to fetch it, read its vocabulary and size it, without loading its weights.
`fetch_and_size_model.py` opens one model. `catalog_builder.py` opens a whole list into a
`catalog.py`, the immutable set of served models in which requests look theirs up. The models of
Ollama's store wait in `opening_queue.py` for their turn to be opened. `upstream_models.py` adds
the models that upstreams run, which need no opening.
`model_registry.py` holds the current catalog and builds new ones in the background.
`apply_model_changes.py` applies each to the dispatcher, has `model_replacement.py` reload the
changed models, and reports problems through `model_warnings.py`. `client_unload_requests.py`
handles Ollama's `keep_alive: 0`. `check_before_restart.py` checks a list of models without
serving it.
"""
