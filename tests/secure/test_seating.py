import numpy as np
import pytest
from scipy.stats import binom, chisquare

from fedassay.secure.randomness import stream
from fedassay.secure.seating import EMPTY, seat, seats_for_sample


@pytest.mark.parametrize("records", [[7, 8], [3, 7, 8]])
def test_two_records_sit_anywhere_with_or_without_a_third(records):
    draws = stream(0, "seats")
    seatings = [seat(np.array(records), 4, draws).tolist() for _ in range(3000)]
    assert all(sorted(each) == [EMPTY] * (4 - len(records)) + records for each in seatings)
    pairs = np.unique([4 * each.index(7) + each.index(8) for each in seatings], return_counts=True)
    assert len(pairs[1]) == 12
    assert chisquare(pairs[1]).pvalue > 1e-3


@pytest.mark.parametrize("declared", [1, 300, 12_500, 10**7])
@pytest.mark.parametrize("rate", [1e-6, 0.01, 0.2, 0.99, 1])
def test_a_sample_fits_its_seats(declared, rate):
    seats = seats_for_sample(declared, rate)
    assert seats <= declared
    assert binom.sf(seats, declared, rate) < 2.0**-160
