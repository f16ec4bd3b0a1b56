"""Predicts how long an answer will be."""
