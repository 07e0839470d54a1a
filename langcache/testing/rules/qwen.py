"""Qwen's caches and prices: https://www.alibabacloud.com/help/en/model-studio/context-cache"""

import re

from langcache.testing.billing import Bill, Usage
from langcache.testing.prompt import Prompt
from langcache.testing.rules.prefix import common_prefix
from langcache.testing.rules.store import SECONDS, Moment, Store

MINIMUM = 1024
MAX_MARKERS = 4
LOOKBACK = 20
# Dollars for a million tokens in and out, by a part of the model's name. All but the first are
# nominal: they stand for a family's lowest tier.
PRICES = {"qwen4-max": (1.5, 4.5), "max": (1.2, 6.0), "flash": (0.1, 0.4), "": (0.4, 1.2)}


def version(model: str) -> float:
    """Read a model's version from its name, or assume 3."""
    found = re.search(r"qwen(\d(?:\.\d)?)", model)
    return float(found[1]) if found else 3.0


def use_cache(store: Store, prompt: Prompt, at: Moment) -> Usage:
    """Use the explicit cache if the prompt has any marker, and else the implicit one."""
    if not prompt.markers:
        read = common_prefix(store, prompt, at, step=128, ttl=SECONDS["5m"])
        return Usage(prompt.tokens, read if read >= MINIMUM else 0)
    lives = _breakpoints(prompt)
    reached = {index for end in lives for index in range(max(0, end - LOOKBACK), end + 1)}
    live = store.find(prompt.digests, reached, at.start)
    if entry := live.get(hit := max(live, default=-1)):
        entry.expires = at.start + next(life for end, life in lives.items() if end >= hit)
    for end, life in lives.items():
        if end > hit:
            store.put(prompt.digests[end], at.start, at.ended, life)
    last_long = max((end for end, life in lives.items() if life == SECONDS["1h"]), default=-1)
    return prompt.usage(hit, last_long, max(lives, default=-1), "1h")


def _breakpoints(prompt: Prompt) -> dict[int, float]:
    """The lifetime at each marker that counts. From Qwen3.5 a marker is at its message's end."""
    blocks, generation, lives = prompt.blocks, version(prompt.model), {}
    for marker in prompt.markers[-MAX_MARKERS:]:
        end, block = marker, blocks[marker]
        while generation >= 3.5 and end + 1 < len(blocks):
            after = blocks[end + 1]
            if after.message != block.message and after.section != "system":
                break
            end += 1
        if prompt.ends[end] >= MINIMUM:
            lives[end] = SECONDS["1h" if generation >= 4 and block.ttl == "1h" else "5m"]
    return lives


def price(prompt: Prompt, usage: Usage, output: int) -> Bill:
    """Price a turn, from `PRICES`."""
    rate_in, rate_out = next(rates for name, rates in PRICES.items() if name in prompt.model)
    read = 0.05 if version(prompt.model) >= 4 else 0.1 if prompt.markers else 0.2
    units = usage.plain + read * usage.read + 1.25 * usage.write + 0.75 * usage.long_write
    return Bill(units * rate_in / 1e6, output * rate_out / 1e6, units)
