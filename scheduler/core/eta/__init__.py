"""Tells each waiting request when it should start, and why it waits. Nothing here schedules.

`start_time.py` estimates the starts of one model's requests, and `wait_reasons.py` gives each a
reason in a word. `queue_positions.py` merges those of all the models into one queue.
"""
