"""Chooses between markers and an automatic cache, where any marker turns that cache off."""

from collections.abc import Mapping

from langcache.planning.costs import Rates
from langcache.planning.lookup import CacheLookup
from langcache.planning.prompt import Place
from langcache.planning.shadow import Bills, Phase, WritePolicy

MOST_READS = 30
"""However sure a next turn seems, no conversation is expected to read a prefix more often."""


def markers_pay(markers: Mapping[Place, int], lookup: CacheLookup, rates: Rates) -> bool:
    """Say whether `markers` cost less than none, over this request and those that read it.

    Neither cache is taken to read what the other wrote. So a conversation that the automatic cache
    holds stays there, since it might end before a change had paid for writing it again.
    """
    rules, now = lookup.route.rules, lookup.now
    if rules.unmarked_read is None or not markers:
        return True
    if max(markers.values()) > rules.ttls[0]:  # the automatic cache is promised no lifetime
        return True
    automatic, warm = rules.unmarked_read * rates.input, lookup.warm_tokens
    lately = [seen.tokens for seen in lookup.seen.values() if now - seen.sent_at <= rules.ttls[0]]
    held = 0 if warm else max(lately, default=0)
    if held and lookup.previous:
        return False
    saving = warm * (rates.input - rates.read) - held * (rates.input - automatic)
    tokens = lookup.tokens_at(max(markers))
    saving += tokens * _expected_reads(lookup, rules.ttls[0]) * (automatic - rates.read)
    return saving > max(0, tokens - warm) * (rates.write(max(markers.values())) - rates.input)


def _expected_reads(lookup: CacheLookup, ttl: int) -> float:
    """By the share of writes that were read, at each phase that is still to come."""

    def share(phase: Phase) -> float:
        bills = lookup.site.variant.bills.get((phase, ttl), Bills())
        sums = bills.settled, *bills.cohorts.values()
        segments = [segment for each in sums for segment in each[WritePolicy.BEFORE_TAIL :]]
        writes, tokens, read = map(sum, zip(*segments, strict=True))
        # One unread write is assumed, so that a new site starts as the provider's default does.
        return writes * read / tokens / (1 + writes) if tokens else 0.0

    reads = share(Phase.LATER) / max(1 - share(Phase.LATER), 1 / MOST_READS)
    for phase in (Phase.SECOND, Phase.FIRST)[: max(0, 2 - lookup.prompt.turn)]:
        reads = share(phase) * (1 + reads)
    return reads
