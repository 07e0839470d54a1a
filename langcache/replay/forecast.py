"""Forecasts what keep-alive and compaction would do to the bill, by replaying the records."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise

from xxhash import xxh3_64_intdigest

from langcache.ledger.records import Call
from langcache.providers.prices import Prices
from langcache.replay.cuts import BAND
from langcache.replay.logs import LoggedTraffic
from langcache.replay.pricing import at_list_prices
from langcache.replay.worker import SETTINGS, planned_cost

SHORTEST_TTL = 300
SAMPLE = 2_500
"""Requests. Each is planned up to four times, which comes to about two seconds in all."""
SMALL_SAMPLE = 250
"""Where nothing can be saved, so that only the pings after a last turn are left to count."""
TOLERANCE = 0.25
"""By how much a simulation of the records as they are may exceed their own cost."""


def forecast(calls: Sequence[Call], prices: Prices) -> Mapping[str, float | None]:
    """Estimate the factor by which each setting would change the calls' cost in mode optimize.

    Compaction is `Compaction(early="auto")`, with its summaries' output and what the agent reads
    again. A factor is 1 for a setting that was on, and `None` where the records cannot tell.
    """
    groups: defaultdict[frozenset[str], list[Call]] = defaultdict(list)
    for records in _sample(calls):
        groups[_features(records)] += records
    changes = [_changes(records, on, prices) for on, records in groups.items()]
    total = sum(map(_cost, groups.values()))
    return {
        name: 1 + sum(each[name] for each in changes) / total
        if total and all(name in each for each in changes)
        else None
        for name in SETTINGS
    }


def _sample(calls: Sequence[Call]) -> Iterator[list[Call]]:
    """Choose whole conversations by hash, so that the same records give the same forecast."""
    conversations: defaultdict[str, list[Call]] = defaultdict(list)
    for call in calls:
        if call.optimize_input_cost_usd:
            conversations[call.conversation or repr(call.at)].append(call)
    room = SAMPLE if any(map(_may_save, conversations.values())) else SMALL_SAMPLE
    for name in sorted(conversations, key=lambda name: xxh3_64_intdigest(name.encode())):
        yield conversations[name][:SAMPLE]
        if (room := room - len(conversations[name])) <= 0:
            return


def _may_save(records: Sequence[Call]) -> bool:
    pauses = (after.at - before.at for before, after in pairwise(records))
    return _is_large(records) or max(pauses, default=0) > SHORTEST_TTL


def _is_large(records: Sequence[Call]) -> bool:
    return any((call.input_tokens or 0) >= BAND.early for call in records)


def _features(records: Sequence[Call]) -> frozenset[str]:
    """Those that were on. Neither acts in mode observe."""
    return frozenset(name for call in records if call.mode == "optimize" for name in call.features)


def _cost(records: Sequence[Call]) -> float:
    return sum(call.optimize_input_cost_usd or 0.0 for call in records)


def _changes(records: Sequence[Call], on: frozenset[str], prices: Prices) -> dict[str, float]:
    """Estimate the dollars that each setting adds to records that had the features `on`.

    A setting is left out if its simulation cannot be trusted.
    """
    traffic = LoggedTraffic()
    for call in records:
        traffic.add(call)
    priced = at_list_prices(traffic.conversations(), prices, records[-1].at)
    # Where compaction was on, the records hold prompts that it has already cut.
    may_cut = "compaction" not in on and _is_large(records)
    was_pinged, cost = "keep_alive" in on, _cost(records)

    @cache
    def simulated(keep_alive: bool, compaction: bool) -> float:
        return planned_cost(
            priced.conversations, keep_alive=keep_alive, compaction=compaction
        ).total

    changes = {}
    for name, (keep_alive, compaction) in SETTINGS.items():
        setting = keep_alive or was_pinged, compaction and may_cut
        if setting == (was_pinged, False):
            changes[name] = 0.0
        elif priced.conversations:
            before = simulated(was_pinged, False)
            if (change := simulated(*setting) - before) >= 0:
                changes[name] = change
            elif before <= cost * (1 + TOLERANCE):  # or else it saves on misses that never were
                changes[name] = change * min(1.0, cost / before)
    return changes
