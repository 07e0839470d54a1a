"""Gemini's caches: https://ai.google.dev/gemini-api/docs/caching"""

import re
from dataclasses import dataclass, field

from langcache.testing.billing import Bill, Usage, list_price
from langcache.testing.exchange import Json
from langcache.testing.prompt import Prompt
from langcache.testing.rules.prefix import common_prefix
from langcache.testing.rules.store import Moment, Store

IMPLICIT_STEP = 1024  # recorded reads fall short of the shared prefix by up to about this much
IMPLICIT_TTL = 180.0  # none is promised; OpenRouter saw 3 to 5 minutes
GEMINI_4_TAIL = 2050


def version(model: str) -> float:
    """Read a model's version from its name, or assume 3."""
    found = re.search(r"gemini-(\d(?:\.\d)?)", model)
    return float(found[1]) if found else 3.0


def minimum(model: str) -> int:
    """The fewest tokens that a model caches."""
    return 4096 if version(model) >= 3 else 2048


def use_implicit(store: Store, prompt: Prompt, at: Moment) -> Usage:
    """Read from and write to the cache that needs no request."""
    if version(prompt.model) < 2.5 or prompt.tokens < minimum(prompt.model):
        return Usage(prompt.tokens)
    read = common_prefix(store, prompt, at, step=IMPLICIT_STEP, ttl=IMPLICIT_TTL)
    if version(prompt.model) >= 4:
        ends = zip(reversed(prompt.digests), reversed(prompt.ends), strict=True)
        previous = next((end for digest, end in ends if store.get(digest, at.start)), 0)
        store.put(prompt.digests[-1], at.start, at.begun, IMPLICIT_TTL)
        if previous >= max(read, 1):
            grown = prompt.tokens - previous >= GEMINI_4_TAIL
            return Usage(prompt.tokens, previous if grown else previous - GEMINI_4_TAIL)
    return Usage(prompt.tokens, read if read >= minimum(prompt.model) else 0)


def storage(model: str, size: int, seconds: float, at: float) -> Bill:
    """Price the keeping of so many tokens: https://ai.google.dev/gemini-api/docs/pricing"""
    usd_per_million_hours = 4.5 if "pro" in model else 1.0
    usd = usd_per_million_hours * size / 1e6 * seconds / 3600
    unit = list_price("google", model, Usage(1), 0, at).input_usd
    return Bill(usd, 0.0, usd / unit if unit else 0.0)


@dataclass
class CachedContent:
    """An explicit cache. Deleting one brings `expires` forward, which ends its storage bill."""

    name: str
    model: str
    tokens: int
    created: float
    expires: float
    display_name: str = ""
    body: Json = field(default_factory=dict, repr=False)

    def storage(self, now: float) -> Bill:
        """Price its keeping until `now`."""
        seconds = max(0.0, min(now, self.expires) - self.created)
        return storage(self.model, self.tokens, seconds, self.created)
