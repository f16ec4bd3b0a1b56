"""The cache: it owns the cells, as a tree of prefixes, and requests hold handles on them."""
