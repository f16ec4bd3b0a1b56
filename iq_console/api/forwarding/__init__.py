"""Passes the requests for an upstream's models through the queue, without parsing their answers.

`prepare_request.py` takes the place of a route's handler, and `forward_response.py` that of its
formatter. In between, `scheduler/serving/upstream` calls the upstream. `own_chunks.py` has the
wait notices and errors that we add to a stream. `descriptions.py` adds what an upstream says of its
models to our own descriptions of them.
"""
