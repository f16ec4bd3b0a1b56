"""How the screen's rows are divided among the panes."""

from hypothesis import given, settings
from hypothesis import strategies as st

from iq_console.screen.layout import BORDER_SIZE, share_rows
from iq_console.screen.widgets.pane_interface import RowDemand

three_heights = st.lists(st.integers(1, 30), min_size=3, max_size=3)
demands = three_heights.map(lambda heights: RowDemand(*sorted(heights)))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(demands, min_size=1), st.integers(0, 60))
def test_every_row_is_given_out_and_no_pane_has_too_many_while_another_lacks_some(demands, height):
    heights = share_rows(demands, height)
    assert sum(heights) == height
    pairs = zip(demands, heights, strict=False)
    lacking = [demand.maximum + BORDER_SIZE - given for demand, given in pairs]
    assert min(lacking) >= 0 or max(lacking) <= 0
