"""Shortest remaining processing time. The simulator gives it the true lengths as predictions."""

from scheduler.policies.sejf import Sejf


class OracleSrpt(Sejf):
    name = "oracle-srpt"
    promise = "The least mean that one slot allows; it needs true lengths, which no server has."
    pauses = True
