"""A short call runs few of our functions. Unlike a time, that count is the same on any machine."""

import pytest

from benchmarks.calls import measure

MOST_CALLS = 450


@pytest.mark.parametrize("way", ["handler", "middleware"])
def test_a_short_call_runs_few_of_our_functions(way):
    assert measure(way).total() <= MOST_CALLS
