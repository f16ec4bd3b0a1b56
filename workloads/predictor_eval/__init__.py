"""Makes training labels for the predictor of answer lengths, and measures how accurate it is.

`label_generation` runs a real model to measure lengths, and `training_examples` reads such labels.
`evaluator` fits and scores a predictor on them, by the measures in `accuracy_metrics`.
"""
