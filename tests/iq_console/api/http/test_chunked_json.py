"""Encoding a large response in pieces gives the same JSON as encoding it at once."""

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from iq_console.api.http import chunked_json


@given(
    st.recursive(
        st.none() | st.integers(-9, 9) | st.text(max_size=3),
        lambda inner: (
            st.builds(list.__mul__, st.lists(inner, max_size=2), st.sampled_from([1, 32, 33]))
            | st.dictionaries(st.text(max_size=2), inner, max_size=3)
        ),
        max_leaves=3,
    )
)
@settings(derandomize=True, max_examples=30, deadline=None)
def test_json_in_pieces_is_the_same_json(value):
    assert b"".join(chunked_json.json_pieces(value)) == msgspec.json.encode(value)
