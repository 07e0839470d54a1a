"""The choice of TTL, from numbers alone."""

import msgspec
import pytest
from msgspec.structs import replace

from langcache.planning.lifetime.ttl import PATIENCE, Reuse, TtlBills, bill_ttls, choose_ttl
from langcache.planning.pauses import ConversationTiming, resume
from langcache.replay import claude_rates

RATES, TTLS, TOKENS = claude_rates(0.05), (300, 3600), 10_000


class Site:
    """Conversations, one after another, whose prompts stay the same size."""

    def __init__(self, keep_alive=False):
        self.bills, self.keep_alive = TtlBills(), keep_alive
        self.paid = self.stock = 0.0

    def converse(self, gaps, *, turns=1, shared=TOKENS, hour_holds=True):
        """The TTL of each request."""
        now, timing, chosen, ttl = 0, None, [], 0
        for gap in (1e9, *gaps):
            now += gap
            if timing:
                timing = resume(timing, now, TTLS, turns=turns, kept=shared > 0)
            else:
                timing = ConversationTiming(now, first=True)
            warm = ttl if gap <= ttl and shared else None
            read = shared if warm and (hour_holds or gap <= 300) else 0
            stock_read = shared if gap <= 300 else 0
            reuse = Reuse(TOKENS, shared * bool(chosen), read, TOKENS - read, stock_read, ttl > 300)
            ttl = choose_ttl(
                self.bills, timing, RATES, TTLS, new_tokens=TOKENS - read, warm_ttl=warm
            )
            self.bills = self.bills.charged((TOKENS - read) * (RATES.write(ttl) - RATES.write()))
            self.bills = bill_ttls(
                self.bills, timing, reuse, RATES, TTLS, keep_alive=self.keep_alive
            )
            self.paid += RATES.prompt_cost(TOKENS, read, TOKENS - read, ttl)
            self.stock += TOKENS * (RATES.read if gap <= 300 and shared else RATES.write())
            timing = replace(timing, reply="")
            chosen.append(ttl)
        return chosen

    def first_ttls(self, count, gaps, **options):
        return [self.converse(gaps, **options)[0] for _ in range(count)]


def test_two_long_pauses_are_no_reason_to_risk_the_hour():
    assert set(Site().converse([420, 420, *[20] * 10])) == {300}


def test_steady_long_pauses_get_the_hour_from_the_first_turn():
    site = Site()
    assert site.first_ttls(20, [420] * 12)[8:] == [3600] * 12
    assert site.paid < site.stock / 2


@pytest.mark.parametrize("slow", range(0, 200, 7))
def test_the_hour_never_loses_more_than_promised_whenever_the_long_pauses_stop(slow):
    site = Site()
    site.converse([420] * slow)
    for _ in range(30):
        site.converse([20])
        assert site.paid <= 1.02 * site.stock


def test_the_site_goes_back_to_stock_soon_however_much_the_hour_had_saved():
    site = Site()
    site.first_ttls(300, [420] * 12)
    assert site.first_ttls(40, [20] * 3).index(300) <= PATIENCE + 1


def test_the_hour_waits_for_a_lapse_where_few_conversations_are_slow():
    site = Site()
    for _ in range(20):
        site.first_ttls(20, [20] * 5)
        slow = site.converse([600] * 8)
    assert slow == [300, *[3600] * 8]


@pytest.mark.parametrize("why", [{"shared": 0}, {"turns": 3}])
def test_the_hour_is_not_bought_for_a_lost_prefix_or_a_gap_that_holds_others_turns(why):
    assert set(Site().first_ttls(100, [420] * 12, **why)) == {300}


def test_the_providers_count_outranks_the_belief_that_the_hour_holds():
    site = Site()
    site.first_ttls(100, [420] * 12, hour_holds=False)
    assert site.paid <= 1.02 * site.stock


def test_the_hour_is_not_bought_where_writing_nothing_is_cheaper():
    site = Site()
    for _ in range(100):
        assert site.first_ttls(1, []) + site.first_ttls(2, [420]) == [300] * 3


def test_with_keep_alive_the_hour_is_bought_only_where_pings_cost_more():
    assert Site(keep_alive=True).first_ttls(100, [420] * 4)[-1] == 300
    assert Site(keep_alive=True).first_ttls(100, [3000] * 4)[-1] == 3600


def test_a_write_gets_no_longer_ttl_than_the_entry_that_it_builds_on():
    site = Site()
    site.first_ttls(20, [420] * 12)
    timing = ConversationTiming(0)
    chosen = [choose_ttl(site.bills, timing, RATES, TTLS, new_tokens=9, warm_ttl=t) for t in TTLS]
    assert chosen == [300, 3600]


def test_the_record_is_small_and_survives_a_store():
    site = Site()
    site.first_ttls(20, [420] * 12)
    stored = msgspec.msgpack.encode(site.bills)
    assert msgspec.msgpack.decode(stored, type=TtlBills) == site.bills
    assert len(stored) < 80


def test_a_retry_does_not_end_the_pause_twice():
    failed = resume(ConversationTiming(0, reply=""), 400, TTLS, turns=1, kept=True)
    assert resume(failed, 405, TTLS, turns=1, kept=True) == replace(failed, started=405)
    assert failed.lapses == 1
