"""Makes labels for the predictor, and scores it on them."""
