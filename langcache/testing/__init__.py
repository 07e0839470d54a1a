"""Stand-ins for providers and for time, so that caching can be tested offline."""

from langcache.testing.assertions import assert_cache_hits, assert_hit_rate, assert_prefix_stable
from langcache.testing.clock import VirtualClock
from langcache.testing.exchange import Exchange
from langcache.testing.faults import Fault
from langcache.testing.provider import FakeProvider
from langcache.testing.replies import Reply
from langcache.testing.rules.store import Assumptions

__all__ = [
    "Assumptions",
    "Exchange",
    "FakeProvider",
    "Fault",
    "Reply",
    "VirtualClock",
    "assert_cache_hits",
    "assert_hit_rate",
    "assert_prefix_stable",
]
