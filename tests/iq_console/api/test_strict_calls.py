"""A call that the model chose freely is checked against its strict schema."""

import json

import pytest

from iq_console.api.schemas import violation


@pytest.mark.parametrize(
    ("pattern", "value", "fits"),
    [
        ("^[0-9]{5}$", "90210", True),
        ("^[0-9]{5}$", "9021", False),
        ("^[0-9]{5}$", 9, True),
        ("b", 'x\n"\\é\x1f\x7f/😀b.', True),
        ("^(a+)+$", "a" * 80 + "b", False),  # Python's own matcher would never finish.
        ("^(?!-)", "a", True),
    ],
)
def test_patterns_are_checked(pattern, value, fits):
    schema = {"properties": {"a": {"pattern": pattern}}}
    assert (violation(json.dumps({"a": value}), schema) is None) == fits
