"""Learns from each finished answer, so that predictions fit the model and traffic being served.

`ensemble` runs three `kalman_learner`s and uses the most accurate. `recurring_prompt_lengths`
overrides them for prompts whose answers hardly vary. `saved_state` keeps what was learned on disk.
"""
