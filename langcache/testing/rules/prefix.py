"""Automatic caches that match a prompt's opening in steps of a fixed size."""

from langcache.testing.prompt import Prompt
from langcache.testing.rules.store import Moment, Store

UNIT_STEP = 128
UNIT_TTL = 7200.0  # the low end of "hours to days"


def common_prefix(store: Store, prompt: Prompt, at: Moment, *, step: int, ttl: float) -> int:
    """Store the prompt, and return how many of its tokens were there already."""
    return _store_steps(store, prompt.steps(step), at, ttl) * step


def stored_units(store: Store, prompt: Prompt, at: Moment) -> int:
    """Store the prompt, and count what DeepSeek reads of it, which is whole units only.

    A unit ends where a request ended, or where two requests were seen to part: https://api-
    docs.deepseek.com/guides/kv_cache
    """
    steps = prompt.steps(UNIT_STEP)
    shared = _store_steps(store, steps, at, UNIT_TTL)
    units = [b"unit" + digest for digest in steps]
    hit = next((n for n in range(shared, 0, -1) if store.get(units[n - 1], at.start)), 0)
    for end in {hit, shared, len(steps)} - {0}:
        store.put(units[end - 1], at.start, at.begun, UNIT_TTL)
    return hit * UNIT_STEP


def _store_steps(store: Store, steps: list[bytes], at: Moment, ttl: float) -> int:
    found = next((n for n, key in enumerate(steps) if not store.get(key, at.start)), len(steps))
    for digest in steps:
        store.put(digest, at.start, at.begun, ttl)
    return found
