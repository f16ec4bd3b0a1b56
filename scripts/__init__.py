"""Tools for installing and developing InferQueue. Run each as `python -m scripts.NAME`.

`install` is `make install`. `try_clients` runs real clients, set up by `client_setups`, against a
server. The others record the bundled demos and draw the README's pictures.
"""
