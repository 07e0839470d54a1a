"""The keys that compaction, fallback and a holdout add to a reply's `response_metadata`."""

from collections.abc import Sequence
from itertools import compress, count, repeat
from operator import attrgetter, contains
from typing import Any

COMPACTION = "langcache_compaction"
"""What was compacted, on the first reply that follows."""
PROMPT = "langcache_prompt"
"""With compaction, the size of the prompt that the reply answered."""
ROUTE = "langcache_route"
"""The name of the fallback route that wrote the reply."""
STAY = "langcache_stay"
"""The random key of the conversation's record of its route, if it has one."""
TRIAL = "langcache_trial"
"""The share of the holdout in whose trial the reply's conversation is, in either group."""

_metadata = attrgetter("response_metadata")


def carriers(messages: Sequence[Any], key: str) -> list[int]:
    """Find the positions of the messages that carry a key, with no Python step for each."""
    return list(compress(count(), map(contains, map(_metadata, messages), repeat(key))))
