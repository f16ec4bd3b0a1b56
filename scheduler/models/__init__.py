"""Finds, fetches and sizes models, and the GPU that they run on."""
