"""How the pauses that outlast a TTL end, which is the bill of every fixed number of pings.

Time is counted in intervals between pings. A pause's span 0 is the time that its first ping buys.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

PRIOR_WEIGHT = 16
"""How many pauses a wider group's chances count for. Fewer let a few early returns buy pings."""
MEMORY = 256
"""How many ended pauses are remembered before the counts are halved, to follow new traffic."""

Chances = list[tuple[float, float]]
"""For a pause that reaches each span: its chance to end there, and the share then read again."""


class LifeTable(Struct, frozen=True, array_like=True):
    """A life table of one kind of pause. One that is open counts only for as long as it lasted."""

    waiting: dict[int, int] = {}
    """Open pauses, by the interval in which they began."""
    ended: dict[int, tuple[float, float]] = {}
    """By span: how many ended in it, and the sum of the shares that could be read again."""
    gone: float = 0.0
    """How many outlasted the last span."""

    def open(self, began: int, spans: int) -> "LifeTable":
        """Count a pause that has outlasted its first span."""
        waiting = {at: count for at, count in self.waiting.items() if count and at > began - spans}
        gone = self.gone + sum(self.waiting.values()) - sum(waiting.values())
        waiting[began] = waiting.get(began, 0) + 1
        ended = self.ended
        # A burst's returns are counted before its absentees, so both must fit in memory.
        if gone + sum(count for count, _ in ended.values()) > MEMORY + 4 * sum(waiting.values()):
            ended = {span: (count / 2, kept / 2) for span, (count, kept) in ended.items()}
            gone /= 2
        return LifeTable(waiting, ended, gone)

    def close(self, began: int, span: int, kept: float) -> "LifeTable":
        """Count the end of an open pause."""
        if not self.waiting.get(began):
            return self
        count, total = self.ended.get(span, (0.0, 0.0))
        waiting = self.waiting | {began: self.waiting[began] - 1}
        return LifeTable(waiting, self.ended | {span: (count + 1, total + kept)}, self.gone)

    def chances(self, prior: Chances, now: int) -> Chances:
        """Estimate each span's chances, with `prior` to fill in where little has been seen."""
        last_seen = Counter[int]()
        for began, waiting in self.waiting.items():
            last_seen[min(now - began - 2, len(prior) - 1)] += waiting
        at_risk, chances = self.gone + PRIOR_WEIGHT, []
        for span in reversed(range(len(prior))):
            (count, kept), (ends, keeps) = self.ended.get(span, (0.0, 0.0)), prior[span]
            at_risk += count + last_seen[span]
            chances.append(
                ((count + PRIOR_WEIGHT * ends) / at_risk, (kept + PRIOR_WEIGHT * keeps) / at_risk)
            )
        return chances[::-1]


def assumed(returning: float, spans: int) -> Chances:
    """Before any evidence: of those that return, half do so each time that the pause doubles."""
    out = [1 - returning + returning / (span + 1) for span in range(spans + 1)]
    return [(1 - out[span + 1] / out[span],) * 2 for span in range(spans)]


def worth_a_ping(chances: Sequence[tuple[float, float]], cost: float) -> bool:
    """Whether some number of pings through these spans gains, at a `cost` each in misses."""
    gain = 0.0
    for ends, keeps in reversed(chances):
        gain = max(0.0, keeps - cost + (1 - ends) * gain)
    return gain > 0


def return_chance(chances: Sequence[tuple[float, float]]) -> float:
    """Work out the chance that a pause which reaches the first of these spans ends in one."""
    out = 1.0
    for ends, _ in chances:
        out *= 1 - ends
    return 1 - out
