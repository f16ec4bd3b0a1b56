"""Shortest remaining processing time. The simulator gives it the true lengths as predictions."""

from scheduler.policies.sejf import ShortestExpectedFirst


class OracleSrpt(ShortestExpectedFirst):
    name = "oracle-srpt"
    promise = "The least mean that one slot allows; it needs true lengths, which no server has."
    pauses = True
