"""Automatic caching of the longest common prefix, in steps of a fixed size."""

from langcache.testing.prompt import Prompt
from langcache.testing.rules.store import Moment, Store


def common_prefix(store: Store, prompt: Prompt, at: Moment, *, step: int, ttl: float) -> int:
    """Store the prompt, and return how many of its tokens were there already."""
    digests = prompt.steps(step)
    found = next((n for n, key in enumerate(digests) if not store.get(key, at.start)), len(digests))
    for digest in digests:
        store.put(digest, at.start, at.begun, ttl)
    return found * step
