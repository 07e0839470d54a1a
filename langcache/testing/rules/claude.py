"""Claude's cache: https://platform.claude.com/docs/en/build-with-claude/prompt-caching"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from langcache.testing.billing import Usage
from langcache.testing.exchange import ApiError
from langcache.testing.prompt import Block, Prompt
from langcache.testing.rules.store import SECONDS, Assumptions, Moment, Store, longest_lasting

MAX_MARKERS = 4
LOOKBACK = 20
NEWEST, NEVER = (99, 0), (100, 0)


@dataclass(frozen=True)
class Claude:
    """What depends on the model. An unknown Claude gets the newest rules."""

    family: str
    version: tuple[int, int]

    def since(self, **first: tuple[int, int]) -> bool:
        """Whether this is at least the given version. Mythos goes with Fable."""
        return self.version >= first.get(self.family.replace("mythos", "fable"), NEVER)

    @property
    def minimum(self) -> int:
        """The fewest tokens that it caches."""
        if self.since(fable=(5, 0), opus=(5, 0), sonnet=(5, 5), haiku=(5, 5)):
            return 512
        if self.family == "opus":
            return {(4, 5): 4096, (4, 6): 4096, (4, 7): 2048}.get(self.version, 1024)
        if self.family == "haiku":
            return 4096 if self.version >= (4, 5) else 2048
        return 1024

    @property
    def window(self) -> int:
        large = self.since(fable=(5, 0), opus=(4, 6), sonnet=(4, 5), haiku=(5, 5))
        return 1_000_000 if large else 200_000

    @property
    def thinks_by_default(self) -> bool:
        return self.since(fable=(5, 0), opus=(5, 0), sonnet=(5, 0), haiku=(5, 5))

    @property
    def shares_thinking(self) -> bool:
        """Whether every other Claude can read this model's thinking."""
        return not self.since(fable=(5, 0), opus=(5, 0), sonnet=(5, 5), haiku=(5, 5))

    @property
    def binds_thinking(self) -> bool:
        """Whether its thinking is valid only after the prompt that led to it."""
        return self.since(fable=(5, 1), opus=(5, 5), sonnet=(5, 5), haiku=(5, 5))

    @property
    def binds_account(self) -> bool:
        """Whether its thinking is valid only in the account that asked for it."""
        return self.since(fable=(5, 2), opus=(5, 6), sonnet=(5, 5), haiku=(5, 5))

    @property
    def checks_every_account(self) -> bool:
        """Whether it refuses unbound thinking on older accounts too.

        Documented for Mythos 5.1, Fable 5.2 and Sonnet 5.6, and assumed of all after them.
        """
        later = self.since(fable=(5, 2), opus=(5, 6), sonnet=(5, 6), haiku=(5, 6))
        return later or self == Claude("mythos", (5, 1))

    def takes_thinking(self, mode: str) -> bool:
        """Whether it accepts this `thinking.type`.

        https://platform.claude.com/docs/en/build-with-claude/thinking-troubleshooting
        """
        return {
            "adaptive": self.since(fable=(5, 0), opus=(4, 6), sonnet=(4, 6), haiku=(5, 5)),
            "enabled": not self.since(fable=(5, 0), opus=(4, 7), sonnet=(5, 0), haiku=(5, 5)),
            "disabled": not self.since(fable=(5, 0), opus=(5, 5), sonnet=(5, 5), haiku=(5, 6)),
            "between_tools": self == Claude("sonnet", (5, 5)),
        }.get(mode, False)

    @property
    def takes_forced_tools(self) -> bool:
        return not self.since(fable=(5, 1), opus=(5, 5), sonnet=(5, 5))

    @property
    def keeps_old_thinking(self) -> bool:
        return self.since(fable=(5, 0), opus=(4, 5), sonnet=(4, 6), haiku=(5, 0))

    @property
    def takes_system_messages(self) -> bool:
        return self.since(fable=(5, 0), opus=(4, 8), sonnet=(5, 5), haiku=(5, 5))

    def takes_effort_messages(self, platform: str) -> bool:
        """Whether a system message may change its effort.

        https://platform.claude.com/docs/en/build-with-claude/effort
        """
        if platform == "bedrock":
            return self.since(fable=(5, 1), opus=(5, 5))
        return self.since(fable=(5, 1), opus=(5, 0), sonnet=(5, 5), haiku=(5, 5))

    @property
    def default_effort(self) -> str:
        return "medium" if self.since(opus=(5, 5), sonnet=(5, 6)) else "high"


@lru_cache(maxsize=256)
def claude(model: str) -> Claude:
    """Read a model's family and version from its name on any platform."""
    family = re.search("fable|mythos|opus|sonnet|haiku", model)
    version = re.search(r"claude-(?:[a-z]+-)?(\d\d?)(?!\d)(?:[-.](\d\d?)(?!\d))?", model)
    if family and version:
        return Claude(family[0], (int(version[1]), int(version[2] or 0)))
    unknown = re.search(r"claude-(?!instant|v?[12]\b)", model)
    return Claude("fable", NEWEST) if unknown else Claude("", (0, 0))


def check_markers(marked: list[Block], count: int) -> None:
    """Refuse more than four markers, or a 1h marker after a 5m one."""
    if count > MAX_MARKERS:
        raise ApiError(f"A maximum of 4 blocks with cache_control may be provided. Found {count}.")
    for earlier, later in pairwise(marked):
        if (earlier.ttl, later.ttl) == ("5m", "1h"):
            raise ApiError(
                f"{later.path}.cache_control.ttl: a ttl='1h' cache_control block must not come "
                "after a ttl='5m' cache_control block. Note that blocks are processed in the "
                "following order: `tools`, `system`, `messages`."
            )


def lookback(blocks: list[Block], marker: int, *, merge_runs: bool) -> Iterator[int]:
    """The blocks that a marker can find an entry at, nearest first."""
    positions = 0
    for index in range(marker, -1, -1):
        kind = blocks[index].kind
        in_run = index < marker and kind in ("tool_use", "tool_result")
        if not (merge_runs and in_run and kind == blocks[index + 1].kind):
            positions += 1
        if positions > LOOKBACK:
            return
        yield index


def use_cache(
    store: Store, prompt: Prompt, at: Moment, assume: Assumptions, *, minimum: int, merge_runs: bool
) -> Usage:
    """Read the longest entry that a marker reaches, and write at the markers after it."""
    markers = [index for index in prompt.markers if prompt.ends[index] >= minimum]
    if not markers:
        return Usage(prompt.tokens)
    lives = {index: SECONDS[str(prompt.blocks[index].ttl)] for index in markers}
    reached = {i for m in markers for i in lookback(prompt.blocks, m, merge_runs=merge_runs)}
    live = store.find(prompt.digests, reached, at.start)
    last_long = max((m for m in markers if lives[m] == SECONDS["1h"]), default=-1)
    hit = max(live, default=-1)
    if hit < last_long:  # a 1h marker missed, so no 5m entry before it counts
        hit = longest_lasting(live, SECONDS["1h"])
    if entry := live.get(hit):
        if not assume.short_read_keeps_long_life:
            entry.ttl = min(entry.ttl, next(lives[m] for m in markers if m >= hit))
        entry.expires = at.start + entry.ttl
    for index in markers:
        if index > hit or (index < hit and assume.markers_behind_hit_are_kept):
            store.put(prompt.digests[index], at.start, at.begun, lives[index])
    return prompt.usage(hit, last_long, markers[-1], "1h")
