"""The chance that a prefix is sent again: by its own conversation, or by another.

Both estimates start where stock caching stands, at "everything comes back", and follow recent
requests closely, so that they recover within a few calls when the traffic changes.
"""

from msgspec import Struct

from langcache.planning.costs import Rates

INTACT, HISTORY_LOST, HEAD_LOST = 0, -1, -2
"""What became of a prompt in the next request. A positive number is how many blocks it lost."""

Outcomes = dict[int, float]
"""The weight of each outcome. They sum to 1 at most."""

ASSUMED: Outcomes = {INTACT: 1.0}
CONVERSATION_RATE, SITE_RATE = 0.4, 0.2
"""The weight of the latest outcome."""
NEGLIGIBLE = 0.03

REPEAT_RATE = 0.3
DOUBT = 0.25
"""How much a prefix that was never seen counts against its kind: its repeats may yet come."""
REPEATED = 0.5
"""The least chance for a prefix that has just come back once."""


def learn(outcomes: Outcomes, outcome: int, rate: float) -> Outcomes:
    faded = {key: weight * (1 - rate) for key, weight in outcomes.items() if weight > NEGLIGIBLE}
    faded[outcome] = faded.get(outcome, 0.0) + rate
    return faded


def kept(outcomes: Outcomes, blocks_after: int, in_head: bool) -> float:
    """The chance that the next request keeps a prefix that is followed by so many blocks."""
    chance = 0.0
    for outcome, weight in outcomes.items():
        if (outcome != HEAD_LOST) if in_head else (0 <= outcome <= blocks_after):
            chance += weight
    return chance


class Repeats(Struct, array_like=True):
    """How often one kind of prefix, such as "the tools", had been sent before.

    Every repeat has one predecessor, so this is also how often such a prefix is sent again.
    """

    soon: float
    """Within the short TTL."""
    late: float = 0.0
    """Within the long TTL, of those that were not within the short."""

    def observe(self, gap: float | None, ttls: tuple[int, ...], *, replaced: bool) -> None:
        """`gap` is the time since the prefix was last sent; `replaced` that it ousted another."""
        rate = REPEAT_RATE * (1 if replaced or gap is not None else DOUBT)
        soon = gap is not None and gap <= ttls[0]
        self.soon += rate * (soon - self.soon)
        if not soon and len(ttls) > 1:
            self.late += rate * ((gap is not None and gap <= ttls[-1]) - self.late)

    def outlook(self, rates: Rates, ttls: tuple[int, ...]) -> tuple[float, int]:
        """The chance of a read, and the TTL that it takes."""
        short, long = ttls[0], ttls[-1]
        if long > short and self.late * rates.miss_cost(1, short) > rates.write(long) - rates.write(
            short
        ):
            return self.soon + (1 - self.soon) * self.late, long
        return self.soon, short
