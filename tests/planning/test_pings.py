"""How many pings a pause is worth."""

from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from langcache.planning.lifetime.allowance import Allowance
from langcache.planning.lifetime.lapse import Lapse
from langcache.planning.lifetime.life_table import LifeTable, assumed, return_chance
from langcache.planning.lifetime.pings import (
    ENDED,
    begin_pause,
    end_pause,
    ping_interval,
    plan_ping,
)
from langcache.planning.pauses import ConversationTiming
from langcache.planning.records import CONVERSATIONS, Entry, PlacedEntry
from langcache.planning.rules import DAY
from langcache.replay import claude_rates
from langcache.state.store import Store
from langcache.testing import VirtualClock

RATES, TOKENS = claude_rates(0.05), 10_000


class Worker:
    def __init__(self):
        self.store, self.now = Store(VirtualClock()), 0.0

    def begin(self, reply="", site=b"site"):
        entry = PlacedEntry(b"entry", Entry(self.now, TOKENS, 0, self.now + 300, 300), (0, 0))
        conversation = SimpleNamespace(
            site=site,
            route=b"route",
            entries={b"route": entry},
            input_tokens=TOKENS,
            timing=ConversationTiming(self.now, reply=reply),
            keys=[b"conversation"],
        )
        self.store.commit([CONVERSATIONS.put(b"conversation", conversation)])
        return begin_pause(conversation, entry, RATES)

    def pings(self, gap=DAY, reply="", *, site=b"site", kept=TOKENS, cost=None):
        """How many are sent in a pause of `gap` seconds."""
        pause, sent, action = self.begin(reply, site), 0, "ping"
        pause = pause if cost is None else replace(pause, ping_cost=cost)
        while action == "ping" and pause.due < self.now + gap:
            action, pause, _, updates = plan_ping(pause, self.store, pause.due)
            self.store.commit(updates)
            if action == "ping":
                pause, sent = pause.pinged(pause.due, pause.ping_cost), sent + 1
        self.store.commit(end_pause(pause.conversation, gap, kept))
        self.now += gap
        return sent


def test_with_no_evidence_a_tool_call_is_kept_warm_longer_than_a_finished_turn():
    assert 0 < Worker().pings() < Worker().pings(reply="build")


def test_pings_follow_the_tool():
    worker = Worker()
    for _ in range(40):
        worker.pings(1500, "ask_manager")
        worker.pings(DAY, "final_answer")
    assert (worker.pings(DAY, "ask_manager"), worker.pings(DAY, "final_answer")) == (5, 0)


def test_a_new_site_starts_from_its_neighbours_and_then_learns_for_itself():
    worker = Worker()
    for _ in range(40):
        worker.pings(2500)
    assert worker.pings(site=b"new") == 8
    assert [worker.pings(site=b"new") for _ in range(60)][-1] == 0


def test_a_prefix_that_never_survives_is_not_pinged():
    worker = Worker()
    assert [worker.pings(420, "wait", kept=0) for _ in range(30)][-1] == 0


def test_pauses_that_are_not_pinged_still_show_when_pings_would_pay_again():
    worker = Worker()
    assert [worker.pings() for _ in range(2000)][-1] == 0
    assert [worker.pings(420) for _ in range(30)][-1] == 1


@pytest.mark.parametrize("cost", [0, 1, 500, 4000, 11_999, 12_000, 50_000])
def test_pings_never_cost_more_than_the_miss(cost):
    worker = Worker()
    for _ in range(30):
        worker.pings(2500, "build")
    sent = worker.pings(DAY, "build", cost=cost)
    assert sent * cost <= RATES.miss_cost(TOKENS, 300)
    assert (sent >= 8) == (cost <= 500)


def test_a_ping_is_due_shortly_before_expiry():
    assert [ping_interval(ttl) for ttl in (10, 300, 3600)] == [5, 285, 3585]


def test_a_pause_is_not_pinged_early_or_late_or_after_its_thread_has_ended():
    worker = Worker()
    pause = replace(worker.begin(), thread=b"thread")
    actions = [plan_ping(pause, worker.store, now).action for now in (100, 285, 300)]
    worker.store.commit([ENDED.put(b"thread", 100.0)])
    assert [*actions, plan_ping(pause, worker.store, 285).action] == [
        "wait",
        "ping",
        "lapse",
        "lapse",
    ]


@pytest.mark.parametrize(("gap", "action"), [(5000, "compact"), (DAY, "lapse")])
def test_a_summary_is_written_in_a_pause_only_if_a_return_is_likely(gap, action):
    worker = Worker()
    for _ in range(40):
        worker.pings(gap)
    pause = worker.begin()
    assert plan_ping(pause, worker.store, pause.due, Lapse(2000, 9000, 1000)).action == action


def test_a_burst_of_open_pauses_says_nothing_of_spans_that_they_have_not_reached():
    table, prior = LifeTable(), assumed(0.5, 50)
    for _ in range(1000):
        table = table.open(0, 50)
    assert table.chances(prior, 1) == prior
    later = table.chances(prior, 4)
    assert return_chance(later[:3]) < 0.01 and later[3:] == prior[3:]


def test_a_life_table_stays_small():
    table = LifeTable()
    for n in range(5000):
        table = table.open(n // 10, 50)
        table = table.close(n // 10, n % 50, 1.0) if n % 3 else table
    assert len(msgspec.msgpack.encode(table)) < 1500


def test_old_gains_buy_no_new_losses():
    allowance = Allowance().add(0, avoided=100).add(3600, spent=2).add(7200, spent=1)
    assert (allowance.loss(7200), allowance.loss(2 * DAY)) == (3, 0)
