"""The one model of a provider's cache, by which every estimate and simulation is billed.

The fake provider in `langcache.testing` has rules of its own, so that it can disagree with this.
"""

from collections.abc import Iterable

from langcache.planning.usage import Usage


def usage_of(tokens: int, read: int, markers: Iterable[tuple[int, int]], least: int) -> Usage:
    """Work out the counts of a prompt of `tokens` whose first `read` are in the cache.

    `markers` gives the tokens up to each and its TTL, in order. Each writes from where the last
    one ended, unless its prefix is shorter than `least`. The rest is plain input.
    """
    cached, by_ttl = read, dict[int, int]()
    for end, ttl in markers:
        if end >= least and end >= cached:
            by_ttl[ttl], cached = by_ttl.get(ttl, 0) + end - cached, end
    return Usage(tokens, 0, read, cached - read, by_ttl)
