"""Predicts a distribution of each answer's length from its prompt.

`prompt_features` summarizes a request. `distilbert` embeds the summary's text, and
`regression_head` turns the embedding into a log length and a spread. `head_training` fits such a
head offline, and `online/` corrects the head from the answers that the server sees.
`error_distribution` gives every prediction its shape.

All of that runs in a child `process`, which the service reaches through `process_client` with
`messages`. `repetition_detection` runs in the service, on answers that are being generated.
"""
