"""What the service does for each request, apart from scheduling it.

`describe_for_dispatcher.py` sums up a new task for the dispatcher. `output_processor.py` then keeps
one `request_state.py` for each request, whose `detokenizer.py` turns tokens into text for the
client. `length_predictions.py` asks the predictor how long the answers will be, and
`queue_order_publisher.py` publishes the waiting requests' positions. In a restart,
`handed_over_requests.py` passes the unfinished requests to the next server.

A request for an upstream's model has a `forwarded_state.py`, with no tokens. Its `upstream_call.py`
sends it when a replica says so, and passes the answer straight to the client.
"""
