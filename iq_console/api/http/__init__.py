"""HTTP mechanics that are the same for every dialect.

On the way in, `connection_limit.py` bounds the open connections, `body_limits_and_gzip.py` bounds
and decompresses a body, and `json_decoding.py` validates it. On the way out,
`event_loop_mailbox.py` brings tokens to the event loop, `json_encoding.py` writes responses and
server-sent events, and `chunked_json.py` sends a large response in chunks.
"""
