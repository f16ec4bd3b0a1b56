"""Predicts a distribution of each answer's length from its prompt.

`prompt_features` summarizes a request. `distilbert_embeddings` embeds the summary's text, and
`regression_head` turns the embedding into a log length and a spread (the expected size of the
error). `head_training` fits such a head offline, and `online/` corrects the head from the answers
that the server sees. `error_distribution` gives every prediction its shape.

All of that runs in `subprocess_main`, which the server reaches through `subprocess_client` with
`subprocess_messages`. `repetition_detection` runs in the server, on answers that are being
generated.
"""
