"""Traffic in, evidence out."""
