"""Shadow bills: what a call site would have paid under each write policy, and which to follow.

The policies write ever less of a prompt. Two neighbours differ by one segment of it, so their bills
differ by that segment's write premium, less what reading it later saves. A site keeps that
difference for each segment, on hashes alone, whichever policy its requests were really sent under.

To add a policy, put it in `POLICIES`, in order of how much it writes.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from math import sqrt
from operator import add
from typing import NamedTuple

from msgspec import Struct

from langcache.planning.costs import Rates
from langcache.planning.prompt import Place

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


class Boundaries(NamedTuple):
    """The places in one prompt up to which a policy may write."""

    warm: Place | None
    repeated: Place | None
    """The longest prefix that was sent lately."""
    head: Place | None
    before_tail: Place | None
    """Before the last part, which may be a question or a note that will not come again."""
    end: Place | None


class Policy(NamedTuple):
    """How much of a prompt to write."""

    reason: str
    writes_to: Callable[[Boundaries], Place | None]


POLICIES = (
    Policy("nothing here is sent again often enough", lambda places: places.warm),
    Policy("new text here is seldom sent again", lambda places: places.repeated),
    Policy("the history here is seldom sent again", lambda places: places.head),
    Policy("the last part here is seldom sent again", lambda places: places.before_tail),
    Policy("nothing speaks against writing it all", lambda places: places.end),
)
"""The last writes as much as stock caching does."""
BEFORE_TAIL, ALL = len(POLICIES) - 2, len(POLICIES) - 1


class Write(Struct, frozen=True, array_like=True):
    """What one request would have written, for a later one to credit."""

    sites: tuple[bytes, ...]
    stage: str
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

    def lead(self, rates: Rates, ttl: int) -> float:
        """How much less the policy that leaves them out would have paid."""
        return self.tokens * (rates.write(ttl) - rates.input) - rates.miss_cost(1, ttl) * self.read


Segments = tuple[Segment, ...]
NOTHING: Segments = (Segment(),) * ALL


class Bills(Struct, frozen=True, array_like=True):
    """The evidence of one call site, for requests at one stage of their conversations."""

    settled: Segments = NOTHING
    """Of writes that can no longer be read."""
    cohorts: dict[int, Segments] = {}
    """Of those that still can, by when that ends."""
    peak: float = 0.0
    """The most writes that have lately settled together."""

    def at(self, now: float) -> "Bills":
        """With the cohorts settled whose time has passed."""
        if not self.cohorts or min(self.cohorts) >= now:
            return self
        settled, peak = self.settled, self.peak
        for due in sorted(self.cohorts):
            if due < now:
                settled = _settle(settled, self.cohorts[due])
                peak = max(peak * (1 - 1 / MEMORY), *(each.writes for each in self.cohorts[due]))
        cohorts = {due: each for due, each in self.cohorts.items() if due >= now}
        return Bills(settled, cohorts, peak)

    def opened(self, write: Write) -> "Bills":
        weight, cohort = write.weight, self.cohorts.get(write.due, NOTHING)
        added = [
            Segment(old.writes + weight, old.tokens + weight * (end - start), old.read)
            if end > start
            else old
            for old, (start, end) in zip(cohort, pairwise(write.ends), strict=True)
        ]
        return Bills(self.settled, self.cohorts | {write.due: tuple(added)}, self.peak)

    def credited(self, write: Write, read: int, *, final: bool) -> "Bills":
        """A request has read `read` tokens of it. If `final`, the rest is known to be unread."""
        cohort, unread = list(self.cohorts.get(write.due, NOTHING)), list(NOTHING)
        for index, (start, end) in enumerate(pairwise(write.ends)):
            writes, tokens, before = cohort[index]
            if read > start < end:
                cohort[index] = Segment(writes, tokens, before + min(read, end) - start)
            elif final and end > start and writes >= write.weight:
                left = max(0.0, tokens - write.weight * (end - start))
                cohort[index] = Segment(writes - write.weight, left, before)
                unread[index] = Segment(1, end - start)
        settles = any(map(any, unread))
        settled = _settle(self.settled, unread) if settles else self.settled
        return Bills(settled, self.cohorts | {write.due: tuple(cohort)}, self.peak + settles)

    def skips(self, index: int, rates: Rates, ttl: int) -> bool | None:
        """Whether to leave a segment unwritten. `None` if little is known, and no write was read.

        No open cohort may have lost yet, and the saving on settled writes must exceed what chance
        could have made of it.
        """
        cohorts, settled = [each[index] for each in self.cohorts.values()], self.settled[index]
        if any(each.lead(rates, ttl) < 0 for each in (settled, *cohorts)):
            return False
        if settled.writes and all(each.writes < BURST * self.peak for each in cohorts):
            size = settled.tokens / settled.writes
            variance = size * (CLUSTERING * settled.read + PRIOR_READS * size)
            chance = rates.write_gain(1, ttl) * sqrt(variance)
            if settled.lead(rates, ttl) > chance:
                return True
        writes, tokens, read = map(sum, zip(settled, *cohorts, strict=True))
        return False if read * writes > PRIOR_READS * tokens else None


NO_BILLS = Bills()


def with_write(stages: dict[str, Bills], write: Write, now: float) -> dict[str, Bills]:
    return stages | {write.stage: stages.get(write.stage, NO_BILLS).at(now).opened(write)}


def pooled(stages: Iterable[Bills]) -> Bills:
    """The evidence of several stages together."""
    settled, cohorts, peak = NOTHING, dict[int, Segments](), 0.0
    for bills in stages:
        settled, peak = _sum(settled, bills.settled), max(peak, bills.peak)
        for due, cohort in bills.cohorts.items():
            cohorts[due] = _sum(cohorts.get(due, NOTHING), cohort)
    return Bills(settled, cohorts, peak)


def due_at(now: float, window: float) -> int:
    tick = max(1, round(window / COHORTS))
    return int((now + window) // tick + 1) * tick


def choose_policy(
    evidence: Callable[[], Iterable[Bills]],
    ends: Sequence[int],
    rates: Rates,
    ttl: int,
    *,
    assumed: int = ALL,
) -> int:
    """The policy with the lowest bill, as far as that is clear, and otherwise `assumed`.

    `evidence` gives the nearest first. `ends` are as in `Write`.
    """
    policy = ALL
    for index in range(ALL - 1, -1, -1):
        if ends[index] < ends[index + 1]:
            verdicts = (bills.skips(index, rates, ttl) for bills in evidence())
            if not next((each for each in verdicts if each is not None), index >= assumed):
                break
            policy = index
    return policy


def _sum(one: Segments, other: Segments) -> Segments:
    return tuple(Segment(*map(add, *pair)) for pair in zip(one, other, strict=True))


def _settle(settled: Segments, cohort: Sequence[Segment]) -> Segments:
    faded = []
    for old, new in zip(settled, cohort, strict=True):
        kept = (1 - 1 / MEMORY) ** new.writes
        faded.append(Segment(*[was * kept + more for was, more in zip(old, new, strict=True)]))
    return tuple(faded)
