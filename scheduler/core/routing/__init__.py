"""Which replica holds which request, and when it may start there."""
