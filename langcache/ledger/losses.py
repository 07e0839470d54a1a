"""Misses, added up so that they can be ranked."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from langcache.diagnosis.misses import Cause, Miss
from langcache.ledger.records import Call
from langcache.ledger.totals import OTHER

MAX_GROUPS = 1000
"""Names that never repeat, such as generated tools, must not fill the memory."""


class Losses(Struct):
    """A sum over misses that are alike."""

    latest: Miss
    misses: int = 0
    lost_tokens: int = 0
    lost_usd: float | None = None
    """`None` if none of them has a known price."""
    saving_usd: float = 0.0
    """What their fixes would have saved."""

    def add(self, miss: Miss) -> None:
        """Count one more miss."""
        self._add(miss, 1, miss.lost_tokens, miss.lost_usd)
        self.saving_usd += (miss.lost_usd if miss.saving_usd is None else miss.saving_usd) or 0.0

    def merge(self, other: "Losses") -> None:
        """Take in another sum, whose misses are the later ones."""
        self._add(other.latest, other.misses, other.lost_tokens, other.lost_usd)
        self.saving_usd += other.saving_usd

    def weight(self) -> tuple[float, int, int]:
        """Give the key to rank by: dollars, then tokens, then misses."""
        return self.lost_usd or 0.0, self.lost_tokens, self.misses

    def _add(self, latest: Miss, misses: int, tokens: int, usd: float | None) -> None:
        self.latest = latest
        self.misses += misses
        self.lost_tokens += tokens
        if usd is not None:
            self.lost_usd = (self.lost_usd or 0.0) + usd


class MissGroup(NamedTuple):
    """What the misses that one change would fix have in common."""

    cause: Cause
    node: str | None = None
    place: str | None = None
    looks_like: str | None = None
    agent: str | None = None
    source: str | None = None

    def __str__(self) -> str:
        phrases = {
            " at {}": self.place,
            " (looks like {})": self.looks_like,
            " in node {}": self.node,
            " of agent {}": self.agent,
            # The folder and the file are enough to find it.
            ", from {}": self.source and "/".join(re.split(r"[/\\]", self.source)[-2:]),
        }
        return self.cause + "".join(
            words.format(value) for words, value in phrases.items() if value
        )


class Misses:
    """The losses of each group of misses."""

    def __init__(self, calls: Iterable[Call] = ()) -> None:
        self._groups: dict[MissGroup, Losses] = {}
        for call in calls:
            self.add(call)

    def add(self, call: Call) -> None:
        """Count a record's miss, if it has one. Those of a holdout are meant, and need no fix."""
        if call.held_out or not (miss := call.miss):
            return
        # A change in the history moves to another message on each turn.
        place = "messages" if (miss.place or "").startswith("messages") else miss.place
        group = MissGroup(miss.cause, call.node, place, miss.looks_like, call.agent, call.source)
        if len(self._groups) >= MAX_GROUPS and group not in self._groups:
            group = MissGroup(miss.cause, OTHER)
        self._groups.setdefault(group, Losses(miss)).add(miss)

    def ranked(self) -> list[tuple[MissGroup, Losses]]:
        """List the groups, costliest first."""
        return sorted(self._groups.items(), key=lambda item: item[1].weight(), reverse=True)

    def costly(self) -> list[tuple[MissGroup, Losses]]:
        """List the groups that lost enough to be shown, or an unknown sum, costliest first."""
        return [
            (group, losses)
            for group, losses in self.ranked()
            if (losses.lost_tokens if losses.lost_usd is None else round(losses.lost_usd, 4))
        ]

    def by_cause(self) -> dict[Cause, Losses]:
        """Merge the groups that have the same cause."""
        causes: dict[Cause, Losses] = {}
        for group, losses in self.ranked():
            causes.setdefault(group.cause, Losses(losses.latest)).merge(losses)
        return causes

    def lost_usd(self, cause: Cause | None = None) -> float | None:
        """Add up the dollars lost, in all or to a cause. `None` if no lost token has a price."""
        losses = [
            each
            for group, each in self._groups.items()
            if cause in (None, group.cause) and (each.lost_tokens or each.lost_usd)
        ]
        known = [each.lost_usd for each in losses if each.lost_usd is not None]
        return math.fsum(known) if known or not losses else None
