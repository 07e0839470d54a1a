"""Shadow bills and the choice of a write policy, from numbers alone."""

import random

import pytest

from langcache.planning.shadow import (
    BURST,
    Bills,
    Phase,
    ShadowWrite,
    WritePolicy,
    choose_policy,
    due_at,
    pooled,
)
from langcache.replay import claude_rates

RATES, TTL, SIZE = claude_rates(0.05), 300, 4000
DOCUMENT = (*[0] * WritePolicy.ALL, SIZE)  # only the last policy writes anything


class Site:
    def __init__(self):
        self.bills, self.now = Bills(), 0.0

    def send(self, *, after=60.0, read=False, ends=DOCUMENT, weight=1.0):
        """Whether the request was written. With `read`, another one reads it at once."""
        self.now += after
        self.bills = self.bills.at(self.now)
        policy = choose_policy(lambda: [self.bills], ends, RATES, TTL)
        self.write = ShadowWrite((), (Phase.FIRST, TTL), due_at(self.now, TTL), ends, weight)
        self.bills = self.bills.opened(self.write)
        if read:
            self.bills = self.bills.credited(self.write, ends[-1], final=False)
        return policy == WritePolicy.ALL


def test_no_write_counts_as_unread_within_its_lifetime():
    site = Site()
    assert all(site.send(after=1) for _ in range(TTL))


def test_three_lapsed_writes_start_a_bet():
    site = Site()
    assert [site.send(after=400) for _ in range(5)] == [True] * 3 + [False] * 2


def test_a_conversation_that_goes_on_without_a_write_settles_it_at_once():
    site, written = Site(), []
    for _ in range(5):
        written.append(site.send(after=1))
        site.bills = site.bills.credited(site.write, 0, final=True)
    assert written == [True] * 3 + [False] * 2


def test_one_lost_bet_sends_the_site_back_to_stock():
    site = Site()
    for _ in range(100):
        site.send()
    assert not site.send(read=True)
    assert site.send(after=1)


def test_a_burst_after_a_quiet_spell_is_written():
    site = Site()
    for _ in range(20):
        site.send(after=400)
    assert sum(not site.send(after=0) for _ in range(50)) < BURST


def test_a_steady_flood_of_one_offs_is_no_burst():
    site = Site()
    written = [site.send(after=0.25) for _ in range(3 * 4 * TTL)]
    assert not any(written[2 * 4 * TTL :])


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0, 0.05), (0.2, 0.9, 1), (0.5, 0.99, 1)])
def test_only_a_read_rate_well_under_the_break_even_stops_writes(share, least, most):
    site, rng = Site(), random.Random(1)
    written = [site.send(read=rng.random() < share) for _ in range(1000)]
    assert least <= sum(written) / len(written) <= most


def test_old_reads_are_forgotten():
    site = Site()
    for _ in range(500):
        site.send(read=True)
    assert not [site.send() for _ in range(300)][-1]


def test_doubtful_evidence_takes_longer():
    sure, unsure = Site(), Site()
    counts = [
        sum(site.send(after=400, weight=weight) for _ in range(30))
        for site, weight in ((sure, 1), (unsure, 0.25))
    ]
    assert counts[1] >= 3 * counts[0]


def test_a_head_that_is_read_is_still_written_when_the_history_is_not():
    bills = Bills()
    ends = tuple(
        (3000 + 1000 * (p - WritePolicy.HEAD)) * (p >= WritePolicy.HEAD) for p in WritePolicy
    )
    for step in range(10):
        write = ShadowWrite((), (Phase.FIRST, TTL), due_at(step * 400, TTL), ends, 1)
        bills = bills.at(step * 400).opened(write).credited(write, 3000, final=False)
    assert choose_policy(lambda: [bills.at(1e6)], ends, RATES, TTL) == WritePolicy.HEAD


def test_the_nearest_evidence_wins_and_neighbours_fill_in_for_none():
    unread, read = Site(), Site()
    for _ in range(10):
        unread.send(after=400), read.send(after=400, read=True)

    def policy(*evidence):
        return choose_policy(lambda: evidence, DOCUMENT, RATES, TTL)

    assert policy(Bills(), unread.bills) < WritePolicy.ALL
    assert policy(read.bills, unread.bills) == WritePolicy.ALL
    assert policy(pooled([read.bills, unread.bills])) == WritePolicy.ALL
