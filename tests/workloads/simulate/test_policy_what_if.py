"""The lengths that the what-if gives to answers that have not ended yet."""

from scheduler.core import events as ev
from scheduler.core.length_distribution import LengthDistribution
from workloads.simulate import policy_what_if


def test_an_unfinished_answers_length_is_drawn_from_its_prediction_and_stays_the_same():
    lengths = LengthDistribution.with_median(200)
    first_draws = []
    for id in range(200):
        arrival = ev.Arrived(t=0.0, id=id, prompt_tokens=9, max_tokens=9999)
        record = ev.RequestRecord(arrival, [(0.0, "decode")], "fifo", generated=50)
        draws = policy_what_if._draw_lengths(record, lengths, 4)
        assert draws == policy_what_if._draw_lengths(record, lengths, 4) and min(draws) > 50
        first_draws.append(draws[0])
    low, _, high = lengths.interval(50)
    in_range = [tokens for tokens in first_draws if low <= tokens <= high]
    assert 0.7 < len(in_range) / len(first_draws) < 0.9
