"""Fixtures for the tests of the console."""

import pytest

from iq_console.screen.state import policy_what_if_runner
from workloads.simulate.policy_what_if import recent_records


@pytest.fixture
def small_what_if(monkeypatch):
    """Simulate only six requests, in tests that need a what-if but do not check its figures."""

    def first_records(records, now):
        return recent_records(records, now)[:6]

    monkeypatch.setattr(policy_what_if_runner, "recent_records", first_records)
