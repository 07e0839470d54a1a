"""Shadow bills: what a call site would have paid under each write policy, and which to follow.

The policies write ever less of a prompt. Two neighbours differ by one segment of it, so their bills
differ by that segment's write premium, less what reading it later saves. A site keeps that
difference for each segment, on hashes alone, whichever policy its requests were really sent under.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum, StrEnum
from itertools import pairwise
from math import sqrt
from operator import add
from typing import NamedTuple

from msgspec import Struct

from langcache.planning.costs import Rates

MEMORY = 64
"""How many writes the bills remember. With fewer, chance starts bets near the break-even point."""
PRIOR_READS = 0.5
"""Jeffreys's prior for a rate. With it, three unread writes out of three start a bet."""
CLUSTERING = 4
"""Reads come in runs, as one task's pages do, so their count varies more than by chance alone."""
BURST = 3
"""A cohort of so many times a site's largest is other traffic than its evidence came from."""
COHORTS = 8
"""Writes whose lifetimes end within such a fraction of one are judged together."""


class WritePolicy(IntEnum):
    """How far into a prompt to write, from the least to the most.

    The values index the bills, so they have no gaps. Each has a row in `policy.write_ends` and in
    `policy.REASONS`.
    """

    NOTHING = 0
    REPEATED = 1
    """Up to the longest prefix that was sent lately."""
    HEAD = 2
    BEFORE_TAIL = 3
    """Before the last part, which may be a question or a note that will not come again."""
    ALL = 4
    """As much as stock caching does."""


class Phase(StrEnum):
    """Where a request stands in its conversation. Each phase has bills of its own, so that
    conversations which keep losing their past say nothing about those which do not."""

    FIRST = "first"
    SECOND = "second"
    LATER = "later"
    JOINED = "joined"
    """Its earlier turns were not seen here, or say nothing of the next."""
    TAIL_LOST = "tail lost"
    LOST = "lost"
    LOST_AGAIN = "lost again"


BillsKey = tuple[Phase, int]
"""The phase and the TTL of the requests that one set of bills covers."""


class ShadowWrite(Struct, frozen=True, array_like=True):
    """What one request would have written, for a later one to credit."""

    sites: tuple[bytes, ...]
    bills_key: BillsKey
    due: int
    """When its lifetime has passed, so that it is known to be unread."""
    ends: tuple[int, ...]
    """How many tokens each policy would have cached."""
    weight: float
    """How sure it is to be unread if this process sees no read."""


class Segment(NamedTuple):
    """Sums over the writes that one policy makes, and the one before it does not."""

    writes: float = 0.0
    tokens: float = 0.0
    read: float = 0.0


Segments = tuple[Segment, ...]
NO_SEGMENTS: Segments = (Segment(),) * WritePolicy.ALL


class Bills(Struct, frozen=True, array_like=True):
    """The evidence of one call site, for the requests of one phase and TTL."""

    settled: Segments = NO_SEGMENTS
    """Of writes that can no longer be read."""
    cohorts: dict[int, Segments] = {}
    """Of those that still can, by when that ends."""
    peak: float = 0.0
    """The most writes that have lately settled together."""

    def at(self, now: float) -> "Bills":
        """Settle the cohorts whose time has passed."""
        if not self.cohorts or min(self.cohorts) >= now:
            return self
        settled, peak = self.settled, self.peak
        for due in sorted(self.cohorts):
            if due < now:
                settled = _settle(settled, self.cohorts[due])
                peak = max(peak * (1 - 1 / MEMORY), *(each.writes for each in self.cohorts[due]))
        cohorts = {due: each for due, each in self.cohorts.items() if due >= now}
        return Bills(settled, cohorts, peak)

    def opened(self, write: ShadowWrite) -> "Bills":
        """Count a write as unread so far."""
        weight, cohort = write.weight, list(self.cohorts.get(write.due, NO_SEGMENTS))
        for index, (start, end) in enumerate(pairwise(write.ends)):
            if end > start:
                writes, tokens, read = cohort[index]
                cohort[index] = Segment(writes + weight, tokens + weight * (end - start), read)
        return Bills(self.settled, self.cohorts | {write.due: tuple(cohort)}, self.peak)

    def credited(self, write: ShadowWrite, read: int, *, final: bool) -> "Bills":
        """Count `read` tokens of a write as read. If `final`, the rest is known to be unread."""
        cohort, unread = list(self.cohorts.get(write.due, NO_SEGMENTS)), list(NO_SEGMENTS)
        for index, (start, end) in enumerate(pairwise(write.ends)):
            writes, tokens, before = cohort[index]
            if start < min(read, end):
                cohort[index] = Segment(writes, tokens, before + min(read, end) - start)
            elif final and end > start and writes >= write.weight:
                left = max(0.0, tokens - write.weight * (end - start))
                cohort[index] = Segment(writes - write.weight, left, before)
                unread[index] = Segment(1, end - start)
        cohorts = self.cohorts | {write.due: tuple(cohort)}
        if not any(map(any, unread)):
            return Bills(self.settled, cohorts, self.peak)
        # It settles before its cohort, whose size `at` will then count without it.
        return Bills(_settle(self.settled, unread), cohorts, self.peak + 1)

    def skips(self, index: int, premium: float, saving: float) -> bool | None:
        """Say whether to leave a segment unwritten. `None` if little is known, and none was read.

        A token's write costs `premium` more than plain input, and its read saves `saving`. Skipping
        may not have lost in any open cohort, and its lead on settled writes must exceed what chance
        could have made of it.
        """
        segments = [self.settled[index]]
        for cohort in self.cohorts.values():
            segments.append(cohort[index])
        for each in segments:
            if each.tokens * premium < each.read * saving:
                return False
        settled, *cohorts = segments
        if settled.writes and all(each.writes < BURST * self.peak for each in cohorts):
            size = settled.tokens / settled.writes
            variance = size * (CLUSTERING * settled.read + PRIOR_READS * size)
            lead = settled.tokens * premium - settled.read * saving
            if lead > (saving - premium) * sqrt(variance):
                return True
        writes, tokens, read = map(sum, zip(*segments, strict=True))
        return False if read * writes > PRIOR_READS * tokens else None


NO_BILLS = Bills()


def with_write(
    by_key: dict[BillsKey, Bills], write: ShadowWrite, now: float
) -> dict[BillsKey, Bills]:
    """Add a write to a site's bills."""
    return by_key | {write.bills_key: by_key.get(write.bills_key, NO_BILLS).at(now).opened(write)}


def pooled(several: Iterable[Bills]) -> Bills:
    """Add up the evidence of several phases."""
    settled, cohorts, peak = NO_SEGMENTS, dict[int, Segments](), 0.0
    for bills in several:
        settled, peak = _sum(settled, bills.settled), max(peak, bills.peak)
        for due, cohort in bills.cohorts.items():
            cohorts[due] = _sum(cohorts.get(due, NO_SEGMENTS), cohort)
    return Bills(settled, cohorts, peak)


def due_at(now: float, window: float) -> int:
    """Round up the end of a write's lifetime to that of its cohort."""
    tick = max(1, round(window / COHORTS))
    return int((now + window) // tick + 1) * tick


def choose_policy(
    evidence: Callable[[], Iterable[Bills]],
    ends: Sequence[int],
    rates: Rates,
    ttl: int,
    *,
    assumed: WritePolicy = WritePolicy.ALL,
) -> WritePolicy:
    """Choose the policy with the lowest bill, as far as that is clear, and otherwise `assumed`.

    `evidence` gives the nearest first. `ends` are as in `ShadowWrite`.
    """
    policy, write = WritePolicy.ALL, rates.write(ttl)
    premium, saving = write - rates.input, max(0.0, write - rates.read)
    for index in range(WritePolicy.ALL - 1, -1, -1):
        if ends[index] == ends[index + 1]:
            continue
        skips = None
        for bills in evidence():
            if (skips := bills.skips(index, premium, saving)) is not None:
                break
        if not (index >= assumed if skips is None else skips):
            break
        policy = WritePolicy(ends.index(ends[index]))  # of several that end alike, the least
    return policy


def _sum(one: Segments, other: Segments) -> Segments:
    return tuple(Segment(*map(add, *pair)) for pair in zip(one, other, strict=True))


def _settle(settled: Segments, cohort: Sequence[Segment]) -> Segments:
    faded = []
    for old, new in zip(settled, cohort, strict=True):
        kept = (1 - 1 / MEMORY) ** new.writes
        faded.append(Segment(*[was * kept + more for was, more in zip(old, new, strict=True)]))
    return tuple(faded)
