"""Tooling. Run each as `python -m scripts.NAME`."""
