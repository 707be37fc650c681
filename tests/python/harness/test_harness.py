"""The harness notices a wrong answer, and its ratios mean what they say."""

import numpy as np
import pytest
from harness import names, race, ratios, workloads


@pytest.mark.parametrize("count", [3, 40_000])
def test_one_wrong_or_missing_byte_stops_the_run(count):
    table = np.empty((100, 1000), np.int8)
    workloads.fill(table)
    ids = np.arange(count) % 100
    rows = table[ids]
    race.check("peer", rows, table, ids)
    with pytest.raises(SystemExit, match="peer gave wrong rows"):
        race.check("peer", rows.ravel()[:-1], table, ids)
    rows[-1, -1] ^= 1
    with pytest.raises(SystemExit, match="peer gave wrong rows"):
        race.check("peer", rows, table, ids)


def test_a_peer_is_compared_with_the_call_in_its_own_framework():
    seconds = {names.OURS_NUMPY: 1, names.OURS_TORCH: 2, names.NP_TAKE: 3, names.INDEX_SELECT: 5}
    assert ratios.over({"seconds": seconds}) == 2.5
    assert ratios.over({"seconds": seconds}, [names.NP_TAKE]) == 3
