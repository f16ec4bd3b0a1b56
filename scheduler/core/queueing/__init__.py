"""Decides the order in which waiting requests are served.

`policy.py` defines how a policy ranks a request, and `fair_shares.py` counts the work that each
tenant has had. `waiting_queue.py` combines the two: by rank, as far as the fair shares allow. The
dispatcher uses these for the whole queue, and each replica for the few requests that it holds.
"""
