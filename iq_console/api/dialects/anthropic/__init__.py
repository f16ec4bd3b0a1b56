"""Anthropic's Messages API, which Claude Code uses.

The endpoints in `routes.py` parse a request with `messages_request.py`, and format its response
with `messages_response.py`. `errors.py` formats errors.
"""
