"""Chooses the TTL of a conversation's writes, by what each choice would have cost its call site."""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from msgspec import Struct

from langcache.planning.costs import Rates
from langcache.planning.lifetime.pings import LONGEST_PAUSE, ping_interval
from langcache.planning.pauses import ConversationTiming
from langcache.planning.rules import DAY
from langcache.planning.tables import Table

LAPSES = (0, 1, 2)
"""A shadow policy takes the long TTL after so many lapses: always, or where they look a habit."""
LAPSES_OF_BILL = (None, None, *LAPSES)
"""For each of `TtlBills.behind`. The first two never take the long TTL."""
RISK = 0.015
"""The share of stock's bill that the long TTL may lose. It leaves room within the promised 2%."""
RESERVE = 2
"""Premiums that the credit must cover at a cold write, as the history's growth needs them too."""
PATIENCE = 16
"""How many typical premiums a policy can fall behind, and so what a change of traffic can cost."""
SIZE_MEMORY = 256
"""Requests. It spans several long conversations, so that a new one's small start erases nothing."""


class TtlBills(Struct, frozen=True, array_like=True, gc=False):
    """What the choices of TTL would have cost one call site on one route."""

    behind: tuple[float, ...] = (0.0,) * len(LAPSES_OF_BILL)
    """How much more than the cheapest: the short TTL, no writes, and then each of `LAPSES`."""
    credit: float = 0.0
    """What may still be spent on premiums: the saving on stock so far, and `RISK`."""
    size: float = 0.0
    """The tokens of a typical prompt."""

    def charged(self, premium: float) -> "TtlBills":
        """Take a premium out of the credit."""
        return TtlBills(self.behind, self.credit - premium, self.size)


TTL_BILLS = Table("ttl", TtlBills, capacity=4_000, lifetime=45 * DAY)


class Reuse(NamedTuple):
    """How much of an answered request could have been read, and how much was."""

    tokens: int
    shared: int
    """What the conversation's previous request held too."""
    read: int
    written: int
    stock_read: int
    held: bool
    """The previous request left its history in the cache with the long TTL."""


def choose_ttl(
    bills: TtlBills,
    timing: ConversationTiming,
    rates: Rates,
    ttls: Sequence[int],
    *,
    new_tokens: int,
    warm_ttl: int | None,
) -> int:
    """Choose the TTL for the `new_tokens` beyond an entry of `warm_ttl`, if there is one."""
    short, long = ttls[0], ttls[-1]
    if warm_ttl and warm_ttl < long:  # a long write would forfeit the read of a short entry
        return short
    premium = new_tokens * rates.premium(long)
    if warm_ttl:
        return long if bills.credit >= premium else short
    lapses = LAPSES_OF_BILL[bills.behind.index(0.0)]
    wanted = lapses is not None and timing.lapses >= lapses
    return long if wanted and bills.credit >= RESERVE * premium else short


def bill_ttls(
    bills: TtlBills,
    timing: ConversationTiming,
    reuse: Reuse,
    rates: Rates,
    ttls: Sequence[int],
    *,
    keep_alive: bool,
) -> TtlBills:
    """Add one request to each policy's bill.

    A premium counts at once and a saving only when it is made, so open pauses speak for stock.
    """
    short, long, gap = ttls[0], ttls[-1], timing.gap
    tokens, shared, read, written, stock_read, held = reuse
    miss, premium = rates.miss_cost(1, short), rates.premium(long)
    stock = rates.prompt_cost(tokens, stock_read, tokens - stock_read, short)
    paid = rates.prompt_cost(tokens, read, written, short)  # a premium was charged on sending
    short_read = long_read = max(read, stock_read)
    worth, lapsed = miss, False
    if gap is not None and short < gap <= (LONGEST_PAUSE if keep_alive else long):
        lapsed, short_read = True, stock_read
        if not held:  # otherwise the provider's count shows what the long TTL is good for
            long_read = max(long_read, shared)
        if keep_alive:
            short_pings, long_pings = (gap // ping_interval(t) * rates.read for t in (short, long))
            worth = min(miss, short_pings) - long_pings
            paid += read * (long_pings if held else short_pings) * (read > stock_read)
    rescue = long_read - short_read
    on_taking = (tokens - short_read) * premium
    on_holding = on_taking - rescue * (premium + worth)
    unwritten = short_read * (rates.input - rates.read)
    unwritten -= (tokens - short_read) * (rates.short_write - rates.input)
    extra = [0.0, unwritten + rescue * (miss - worth)]
    for lapses in LAPSES:
        holds = timing.lapses - lapsed >= lapses or not lapses
        extra.append(on_holding if holds else on_taking if timing.lapses >= lapses else 0.0)
    size = bills.size + (tokens - bills.size) / SIZE_MEMORY if bills.size else tokens
    totals = [*map(add, bills.behind, extra)]
    least, most = min(totals), PATIENCE * premium * size
    behind = tuple([min(total - least, most) for total in totals])
    return TtlBills(behind, bills.credit + (1 + RISK) * stock - paid, size)
