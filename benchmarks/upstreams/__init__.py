"""Compares InferQueue in front of an upstream with the same upstream called directly.

`__main__` runs the targets: `first_token`, `long_requests` (throughput, and a newcomer's wait),
`burst` and `many_streams`. `comparison` starts the servers and saves each round, and
`free_upstream` is a stand-in that computes nothing.
"""
