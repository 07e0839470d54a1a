"""When a stored prefix, which is paid for by the hour, beats a cache that is free and lossy."""

from collections.abc import Sequence
from typing import NamedTuple

from langcache.planning.costs import Rates
from langcache.planning.prompt import CHARS_PER_TOKEN
from langcache.planning.rules import HOUR, IMPLICIT_S
from langcache.planning.tables import Snapshot, Table, Update
from langcache.planning.usage import Usage

MEMORY = 4
"""Gaps and growth follow about this many of the latest requests."""
ASSUMED_HITS = 2
"""A quick repeat is taken to have hit this often, so that one lost hit proves nothing."""
GAPS_HELD, SHORTEST_HOLD_S = 3, 120
"""An object outlasts a call that comes late, and in a quick loop one slow tool."""


class Repeats(NamedTuple):
    """How often a prefix has come back, and how well the free cache has served it."""

    seen: int = 0
    observed: int = 0
    """Those that show how the free cache does: an object turns it off."""
    missed: float = 0.0
    """The sum of the shares that it failed to read."""


class Demand(NamedTuple):
    """How a prefix, and the shorter ones that it grew from, has been sent again."""

    tokens: int
    last: float
    quick: Repeats = Repeats(observed=ASSUMED_HITS)
    late: Repeats = Repeats()
    gap: float = 0.0
    growth: float = 0.0
    """How much longer the repeated prefix gets with each request."""
    repeated_tokens: int = 0
    from_object: bool = False
    """The latest request used one, and so left nothing in the free cache."""

    def is_quick(self, now: float) -> bool:
        """Whether the free cache could still hold the prefix."""
        return now - self.last < IMPLICIT_S

    def repeats(self, now: float) -> Repeats:
        """Choose the counts that a request at this time belongs to."""
        return self.quick if self.is_quick(now) else self.late

    def repeated(self, now: float, read: int, from_object: bool) -> "Demand":
        """Take in one more request, which read `read` tokens."""
        quick = self.is_quick(now)
        seen, observed, missed = self.repeats(now)
        if self.tokens and not from_object and not (quick and self.from_object):
            observed, missed = observed + 1, missed + max(0.0, 1 - read / self.tokens)
        repeats = Repeats(seen + 1, observed, missed)
        weight = 1 / min(self.quick.seen + self.late.seen + 1, MEMORY)
        grown = max(0, self.tokens - self.repeated_tokens) if self.repeated_tokens else 0
        return Demand(
            self.tokens,
            now,
            repeats if quick else self.quick,
            self.late if quick else repeats,
            self.gap + weight * (now - self.last - self.gap),
            self.growth + weight * (grown - self.growth),
            self.tokens,
            from_object,
        )


DEMANDS = Table("demand", Demand, capacity=50_000, lifetime=2 * HOUR)


class Prefixes(NamedTuple):
    """The prefixes of one request, by how many of its messages each holds."""

    keys: Sequence[bytes]
    sizes: Sequence[int]
    """In characters."""
    storable: Sequence[int]
    """Those that an object may hold, longest first."""

    def longest_seen(self, snapshot: Snapshot) -> tuple[int, Demand] | None:
        """Find the longest storable prefix that was sent before: its length, and its demand."""
        found = ((count, snapshot.get(DEMANDS, self.keys[count])) for count in self.storable)
        return next(((count, demand) for count, demand in found if demand), None)


def learn(
    prefixes: Prefixes, seen: int | None, snapshot: Snapshot, usage: Usage, now: float, stored: bool
) -> list[Update]:
    """Record what an answer shows of the prefix that was `seen`, and of those that may be next."""
    keys, demand, updates = prefixes.keys, Demand(0, now), []
    if seen is not None and (before := snapshot.get(DEMANDS, keys[seen])):
        demand = before.repeated(max(now, before.last), usage.read or 0, stored)
        updates.append(DEMANDS.put(keys[seen], demand))
    for count in {*prefixes.storable[:1], *prefixes.storable[-2:], len(keys) - 1}:
        if snapshot.get(DEMANDS, keys[count]) is None:
            after = (prefixes.sizes[-1] - prefixes.sizes[count]) // CHARS_PER_TOKEN
            history = demand if count >= (seen or 0) else Demand(0, now)
            tokens = max(0, usage.input - after)
            updates.append(DEMANDS.put(keys[count], history._replace(tokens=tokens)))
    return updates


def hold_time(demand: Demand, now: float, rates: Rates, storage: float) -> float:
    """Choose how long to keep an unused object. Past `input / storage`, a new one costs less."""
    gap = max(demand.gap, now - demand.last)
    return min(max(GAPS_HELD * gap, SHORTEST_HOLD_S), rates.input / storage, HOUR)


def worth_storing(demand: Demand, now: float, stored: int, rates: Rates, storage: float) -> bool:
    """Whether a new object is expected to save more than it costs.

    `stored` tokens are in an object already, and `storage` is the price of a token a second.

    A prefix is expected to come as many times more as it has come so far, this time included.
    """
    repeats = demand.repeats(now)
    gap = max(demand.gap, now - demand.last)
    hold = hold_time(demand, now, rates, storage)
    if not repeats.missed or gap >= hold:
        return False
    requests = repeats.seen + 1.0
    if stored and demand.growth:  # the new object will be outgrown in its turn
        requests = min(requests, max(1, (demand.tokens - stored) / demand.growth / 2))
    hit_share = 1 - repeats.missed / repeats.observed
    read_anyway = max(stored, hit_share * (demand.tokens + demand.growth * requests / 2))
    saving = (demand.tokens - read_anyway) * (rates.input - rates.read)
    saving -= (demand.tokens - stored) * storage * gap
    return requests * saving > demand.tokens * (rates.input + storage * hold)


def forgone(so_far: float, stored: int, demand: Demand, now: float) -> float:
    """Add up the tokens lost because an object turns the free cache off for all that follows it.

    Going back costs one miss of the object's size, so it pays once this is larger than that.
    """
    repeats = demand.repeats(now)
    hit_share = 1 - repeats.missed / repeats.observed if repeats.observed else 0.0
    return max(0.0, so_far + hit_share * demand.tokens - stored)
