"""Chooses the TTL of a head that conversations share, by how long it has lain unused."""

from langcache.planning.costs import Rates
from langcache.planning.lookup import CacheLookup
from langcache.planning.prompt import Place

HEAD_MEMORY = 16
"""Cold starts are rare, so the head's TTL follows fewer of them than other bills do writes."""


def lasting_head(lookup: CacheLookup, rates: Rates) -> Place | None:
    """Find the part of the head that is to get the long TTL, if that has been the cheaper one."""
    lead = lookup.site.variant.hour_lead
    # With other workers, only the answer shows whether it has lapsed.
    if not (lookup.others_exist or lookup.previous):
        lead = hour_lead(lead, lookup, rates)
    return _shared_head(lookup) if lead > 0 else None


def hour_lead(lead: float, lookup: CacheLookup, rates: Rates) -> float:
    """Add a conversation's first request to what the long TTL would have saved on the head."""
    ttls = lookup.route.rules.lifetimes(None)
    deeper = lookup.warm and lookup.warm[0] >= lookup.prompt.history_start
    if len(ttls) < 2 or deeper or not rates.input:
        return lead
    seen = lookup.seen[head] if (head := _shared_head(lookup)) else None
    gap = lookup.now - (seen.expires - seen.ttl if seen.expires else seen.sent_at) if seen else None
    if gap is not None and gap <= ttls[0]:
        return lead
    saved = rates.miss_cost(1, ttls[0]) / rates.input
    premium = rates.premium(ttls[-1]) / rates.input
    late = gap is not None and gap <= ttls[-1]
    return lead * (1 - 1 / HEAD_MEMORY) + (saved if late else -premium)


def _shared_head(lookup: CacheLookup) -> Place | None:
    """The longest part of the head that was sent before, if the request has to read or write it."""
    start = lookup.prompt.history_start
    if lookup.warm and lookup.warm[0] >= start:
        return None
    least = lookup.route.rules.min_tokens
    heads = [at for at, seen in lookup.seen.items() if at[0] < start and seen.tokens >= least]
    return max(heads, default=None)
