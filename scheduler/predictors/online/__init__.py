"""Learns from each finished answer, so that predictions fit the model and traffic being served.

`ensemble` holds three `kalman_expert`s and picks the most accurate. `recurring_prompts` overrides
the experts for prompts whose answers hardly vary. `saved_state` keeps what was learned on disk.
"""
