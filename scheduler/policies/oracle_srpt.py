"""Shortest remaining processing time. The simulator gives it the true lengths as predictions."""

from scheduler.policies.shortest_expected_first import ShortestExpectedFirst


class OracleSrpt(ShortestExpectedFirst):
    name = "oracle-srpt"
    promise = "The least mean that one slot allows; it needs true lengths, which no server has."
    pauses = True
