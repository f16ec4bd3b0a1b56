"""Speculative decoding: proposing an answer's next tokens, and choosing how many a step verifies.

`ngram_proposer` proposes tokens from text that it finds in an `ngram_index`, and learns how often
it is right in `acceptance_rates`. `draft_lengths` weighs those rates against the cost model.
`speedup_estimates` tracks the work that drafts save, so that the queue can expect it.
"""
