"""How long one kind of pause lasts: a life table whose open pauses count by their age."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct, field

EDGES = (240, 300, 600, 900, 1200, 1800, 2400, 3000, 3600, 5400, 7200, 14400)
"""Where each span of a pause ends, in seconds. A pause that outlasts them all is over for good."""
SPANS = len(EDGES)
STARTS = (0, *EDGES)
BRIEF = EDGES.index(300)
HOUR = EDGES.index(3600)
UNIT = 32
"""The weight of a pause whose prompt is of typical size. Counts are whole, to stay short."""
MEMORY = 400
"""How many pauses a span remembers before its counts are halved."""
TICK = 16
"""Pauses that open within this many seconds share a cohort."""
SCALE = 10_000
"""Chances are stored as whole parts of this, which keeps them short and hashable."""
RARE = SCALE // 200
"""Chances well below this are not told apart."""


def span_of(seconds: float) -> int:
    return bisect_left(EDGES, seconds)


def _zeros() -> list[int]:
    return [0] * SPANS


class LifeTable(Struct, array_like=True):
    """For each span: the pauses that outlasted it, ended in it, and ended with the prefix kept."""

    aged_at: float
    outlasted: list[int] = field(default_factory=_zeros)
    ended: list[int] = field(default_factory=_zeros)
    kept: list[int] = field(default_factory=_zeros)
    cohorts: dict[int, int] = {}
    """The weight of open pauses, by roughly when they started."""

    def open(self, started: float, weight: int) -> None:
        cohort = round(started / TICK) * TICK
        self.cohorts[cohort] = self.cohorts.get(cohort, 0) + weight
        self._move(0, span_of(self.aged_at - cohort), weight)

    def withdraw(self, started: float, weight: int) -> None:
        """Take an open pause out, along with the spans that it was seen to outlast.

        If its opening was lost, a neighbour goes instead. Lost endings leave as many pauses open
        for ever as lost openings take out, so the two cancel.
        """
        cohorts, cohort = self.cohorts, round(started / TICK) * TICK
        while weight and cohorts:
            if cohort not in cohorts:
                cohort = min(cohorts, key=lambda time: abs(time - started))
            taken = min(weight, cohorts[cohort])
            weight -= taken
            cohorts[cohort] -= taken
            if not cohorts[cohort]:
                del cohorts[cohort]
            self._move(span_of(self.aged_at - cohort), 0, taken)

    def record(self, span: int, kept: bool, weight: int) -> None:
        self._move(0, span, weight)
        self.ended[span] += weight
        self.kept[span] += kept * weight

    def age(self, now: float) -> None:
        """Count the spans that open pauses have outlasted by now, and merge old cohorts."""
        now = max(now, self.aged_at)
        cohorts: dict[int, int] = {}
        waiting = _zeros()
        for group in self._neighbours(now):
            weight = sum(self.cohorts[time] for time in group)
            merged = sum(time * self.cohorts[time] for time in group) // weight
            span = span_of(now - merged)
            for time in group:
                self._move(span_of(self.aged_at - time), span, self.cohorts[time])
            if span < SPANS:
                cohorts[merged] = weight
                waiting[span] += weight
        self.cohorts, self.aged_at = cohorts, now
        self._fade(waiting)

    def _neighbours(self, now: float) -> list[list[int]]:
        """Cohorts, in groups of nearly the same age."""
        groups: list[list[int]] = []
        for time in sorted(self.cohorts):
            if groups and time - groups[-1][0] < (now - time) / 6:
                groups[-1].append(time)
            else:
                groups.append([time])
        return groups

    def _fade(self, waiting: list[int]) -> None:
        # A burst's returns are counted before its absentees, so both must fit in memory.
        memory = MEMORY * UNIT
        for span in range(SPANS):
            memory += 4 * waiting[span]
            if self.outlasted[span] + self.ended[span] > memory:
                for counts in (self.outlasted, self.ended, self.kept):
                    counts[span] = round(counts[span] / 2)

    def _move(self, source: int, target: int, count: int) -> None:
        if source == target:
            return
        outlasted = self.outlasted
        for span in range(source, target):
            outlasted[span] += count
        for span in range(target, source):
            outlasted[span] = max(0, outlasted[span] - count)

    def at_risk(self) -> list[float]:
        """How many pauses could have ended in each span. One that is partway counts in part."""
        counts: list[float] = [a + b for a, b in zip(self.outlasted, self.ended, strict=True)]
        for time, count in self.cohorts.items():
            age = self.aged_at - time
            if age > 0 and (span := span_of(age)) < SPANS:
                counts[span] += count * (age - STARTS[span]) / (EDGES[span] - STARTS[span])
        return counts

    def settled(self) -> int:
        """The pauses that ended within an hour or outlasted it."""
        return sum(self.ended[: HOUR + 1]) + self.outlasted[HOUR]

    def waiting(self) -> int:
        """The open pauses that are under an hour old."""
        since = self.aged_at - EDGES[HOUR]
        return sum(count for time, count in self.cohorts.items() if time >= since)


class Outlook(Struct, frozen=True, array_like=True):
    """For a pause that reaches each span: its chance to end there, and to do so prefix kept."""

    ends: tuple[int, ...]
    keeps: tuple[int, ...]

    def given(self, tables: Sequence[LifeTable], weight: float) -> "Outlook":
        """The outlook from `tables`, with this one counting as `weight` pauses in each span."""
        if not tables:
            return self
        at_risk = map(sum, zip(*(table.at_risk() for table in tables), strict=True))
        ended = map(sum, zip(*(table.ended for table in tables), strict=True))
        kept = map(sum, zip(*(table.kept for table in tables), strict=True))
        ends, keeps = [], []
        trust, before = 1.0, 0.0
        spans = zip(self.ends, self.keeps, at_risk, ended, kept, strict=True)
        for span, (old_ends, old_keeps, risk, new_ends, new_keeps) in enumerate(spans):
            # The first few pauses to reach a span say little beside the many that are on their way.
            prior = max(weight * UNIT, (before - risk) / 8)
            ends.append(int((old_ends * trust * prior + new_ends * SCALE) / (risk + prior)))
            keeps.append(int((old_keeps * trust * prior + new_keeps * SCALE) / (risk + prior)))
            if span > BRIEF:
                before = max(before, risk) - new_ends
                # A prior that was too hopeful for this span is taken to be so for the next.
                trust = min(1.0, (ends[-1] + RARE) / (old_ends + RARE))
        return Outlook(tuple(ends), tuple(keeps))

    def ended_by(self, seconds: float) -> float:
        """The chance that the next request starts within `seconds` of the last one's start."""
        return _interpolate(_cumulative(self)[0], seconds)

    def kept_by(self, seconds: float) -> float:
        """The chance that it does, and still begins with the same prefix."""
        return _interpolate(_cumulative(self)[1], seconds)


@lru_cache(maxsize=1024)
def _cumulative(outlook: Outlook) -> tuple[list[float], list[float]]:
    ended, kept = [0.0], [0.0]
    for ends, keeps in zip(outlook.ends, outlook.keeps, strict=True):
        still_open = 1 - ended[-1]
        ended.append(ended[-1] + still_open * ends / SCALE)
        kept.append(kept[-1] + still_open * keeps / SCALE)
    return ended, kept


def _interpolate(totals: list[float], seconds: float) -> float:
    span = span_of(seconds)
    if span == SPANS:
        return totals[-1]
    part = (seconds - STARTS[span]) / (EDGES[span] - STARTS[span])
    return totals[span] + part * (totals[span + 1] - totals[span])


def assumed(prompt: float, late: float) -> Outlook:
    """An outlook for use before there is evidence.

    A share `prompt` returns within five minutes. Of the rest a share `late` returns at all, and
    half of those still out do so each time the pause doubles.
    """
    out = [1 - late + late * EDGES[BRIEF] / edge for edge in EDGES[BRIEF:]]
    later = [1 - out[index + 1] / out[index] for index in range(len(out) - 1)]
    ends = tuple(round(chance * SCALE) for chance in [prompt, *[0.0] * BRIEF, *later])
    return Outlook(ends, ends)
