"""Serves tasks live: the service that feeds the dispatcher, and the replicas that it feeds."""
