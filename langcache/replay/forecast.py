"""Forecasts what keep-alive and compaction would do to the bill, by replaying the records."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from math import sqrt
from typing import NamedTuple

from langcache.ledger.records import Call
from langcache.providers.prices import Prices
from langcache.replay.cuts import BAND
from langcache.replay.logs import LoggedTraffic
from langcache.replay.pricing import at_list_prices
from langcache.replay.worker import SETTINGS, Simulation

SHORTEST_TTL = 300
SAMPLE = 2_500
"""Requests. Each is planned up to four times, which comes to about two seconds in all."""
SMALL_SAMPLE = 250
"""Where nothing can be saved, so that only the pings after a last turn are left to count."""
TOLERANCE = 0.25
"""By how much a simulation of the records as they are may exceed their own cost."""


class _Sampled(NamedTuple):
    """One conversation's records, and how many conversations they stand for."""

    records: list[Call]
    weight: float

    @property
    def cost(self) -> float:
        return self.weight * _cost(self.records)


def forecast(calls: Sequence[Call], prices: Prices) -> Mapping[str, float | None]:
    """Estimate the factor by which each setting would change the calls' cost in mode optimize.

    Compaction is `Compaction(early="auto")`, with its summaries' output and what the agent reads
    again. A factor is 1 for a setting that was on, and `None` where the records cannot tell.
    """
    groups: defaultdict[frozenset[str], list[_Sampled]] = defaultdict(list)
    for each in _sample(calls):
        groups[_features(each.records)].append(each)
    changes = [_changes(group, on, prices) for on, group in groups.items()]
    total = sum(each.cost for group in groups.values() for each in group)
    return {
        name: 1 + sum(each[name] for each in changes) / total
        if total and all(name in each for each in changes)
        else None
        for name in SETTINGS
    }


def _sample(calls: Sequence[Call]) -> Iterator[_Sampled]:
    """Choose whole conversations, evenly from the cheapest to the dearest.

    A few long ones often hold most of the bill, so a dearer one has a greater chance.
    """
    by_name: defaultdict[object, list[Call]] = defaultdict(list)
    for call in calls:
        if call.optimize_input_cost_usd:
            by_name[call.conversation or len(by_name)].append(call)
    room = SAMPLE if any(map(_may_save, by_name.values())) else SMALL_SAMPLE
    conversations = sorted((records[:room] for records in by_name.values()), key=_cost)
    if sum(map(len, conversations)) <= room:
        yield from (_Sampled(records, 1.0) for records in conversations)
        return
    # Neyman's allocation: a chance in proportion to the cost over the root of the work.
    scale, due = room / sum(_cost(each) * sqrt(len(each)) for each in conversations), 0.5
    for records in conversations:
        due += (chance := min(1.0, scale * _cost(records) / sqrt(len(records))))
        if due >= 1:
            due -= 1
            yield _Sampled(records, 1 / chance)


def _may_save(records: Sequence[Call]) -> bool:
    """Whether a conversation has a prompt to compact, or a pause to ping through."""
    is_large = any((call.input_tokens or 0) >= BAND.early for call in records)
    return is_large or any(new.at - old.at > SHORTEST_TTL for old, new in pairwise(records))


def _features(records: Sequence[Call]) -> frozenset[str]:
    """Those that were on. None acts in mode observe, and older logs show only their pings."""
    named = (name for call in records if call.mode == "optimize" for name in call.features)
    return frozenset([*named, *("keep_alive" for call in records if call.kind == "ping")])


def _cost(records: Sequence[Call]) -> float:
    return sum(call.optimize_input_cost_usd or 0.0 for call in records)


def _changes(group: Sequence[_Sampled], on: frozenset[str], prices: Prices) -> dict[str, float]:
    """Estimate the dollars that each setting adds to conversations that had the features `on`.

    A setting is left out if its simulation cannot be trusted.
    """
    traffic = LoggedTraffic()
    for records, weight in group:
        for call in records:
            traffic.add(call, weight)
    priced = at_list_prices(traffic.conversations(), prices, group[0].records[0].at).conversations
    simulation, cost = Simulation(priced), sum(each.cost for each in group)
    was_pinged = "keep_alive" in on

    def simulated(keep_alive: bool, compaction: bool) -> float:
        bills = simulation.bills(keep_alive, compaction)
        return sum(each.weight * bill.total for each, bill in zip(priced, bills, strict=True))

    changes = {}
    for name, (keep_alive, compaction) in SETTINGS.items():
        # Where compaction was on, the records hold prompts that it has already cut.
        setting = keep_alive or was_pinged, compaction and "compaction" not in on
        if setting == (was_pinged, False):
            changes[name] = 0.0
        elif priced:
            before = simulated(was_pinged, False)
            if (change := simulated(*setting) - before) >= 0:
                changes[name] = change
            elif before <= cost * (1 + TOLERANCE):  # or else it saves on misses that never were
                changes[name] = change * min(1.0, cost / before)
    return changes
