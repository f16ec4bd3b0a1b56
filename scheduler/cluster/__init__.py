"""Replicas as Ray actors. Only the relay's process and the actors' import Ray."""
