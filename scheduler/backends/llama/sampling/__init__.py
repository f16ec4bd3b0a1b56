"""Samples each request's next token from a step's logits.

`sampler` holds a request's sampling state, and applies its logit bias, grammar and
`reasoning_budget` to the logits. `sampler_chain` builds the chain of llama.cpp samplers that then
picks the token. `topk` speeds that up, by running the chain in C on the few tokens that it could
pick.
"""
