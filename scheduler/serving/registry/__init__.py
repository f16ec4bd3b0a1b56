"""Which models the server offers, and how that follows the config and the models' files.

To *open* a model is to fetch it, read its vocabulary and size it, without loading its weights.
`model_opener.py` opens one model, and `catalog_builder.py` opens a whole list into the immutable
`catalog.py`, where requests look their model up. `model_registry.py` holds the current catalog and
builds new ones in the background. `model_manager.py` applies each to the dispatcher, and reports
problems through `model_warnings.py`. `client_unloads.py` handles clients' requests to unload.
"""
