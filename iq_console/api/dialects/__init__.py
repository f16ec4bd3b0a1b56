"""One folder for each protocol: its routes, its requests and its wording."""
