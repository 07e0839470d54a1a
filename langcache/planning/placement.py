"""Spends a request's few markers where the expected saving is highest, and gives each its TTL."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from langcache.planning import candidates
from langcache.planning.lookup import CacheLookup
from langcache.planning.prompt import Place, Prompt
from langcache.planning.rules import Rules

TRACKED = 4
"""How many prefixes to follow in a cache that takes no markers."""
SURE, LIKELY, UNLIKELY = 1.0, 0.9, 0.02
"""Ranks for spare markers: a prefix that came back, a head, and a user's first words."""
BELOW_MINIMUM = 0.01
"""A further rank, for a prefix that only an estimate puts below the model's minimum."""

Spare = tuple[Place, float]
"""A place that could take a spare marker, and its rank."""


class Target(NamedTuple):
    """What a request is to write."""

    end: Place | None
    ttl: int
    offered: tuple[int, ...]
    """The TTLs that the request may use."""
    lasting: Place | None = None
    """The part of the head that is to get the longest TTL."""
    before_tail: Place | None = None


def place_markers(lookup: CacheLookup, target: Target) -> dict[Place, int]:
    """Choose the markers to send, as the TTL of each in the order of the prompt."""
    prompt, rules, given = lookup.prompt, lookup.route.rules, lookup.prompt.given_markers
    if not (markers := _needed(lookup, target)):
        return markers
    budget, end, previous = rules.max_marks or TRACKED, max(markers), lookup.last_turn_end
    writes_to_end = end == prompt.end and not lookup.context.unwritten_end
    if rules.writes_unasked and writes_to_end and prompt.turn:
        # The provider's own write takes a slot, and in return it searches the earlier turns.
        budget -= 1
    elif previous and _may_hide_a_write(lookup, markers, previous):
        markers[previous] = markers[end]
    # A marker before the last one costs nothing, so the only question is which get a slot.
    spare = _spare_places(lookup, target.before_tail, end)
    if len(markers) < budget and (best := _best(lookup, markers, spare)):
        markers[best] = _ttl_at(lookup, target, best)
    for place in sorted(given, reverse=True):
        if len(markers) < budget:
            markers.setdefault(place, given[place])
    while len(markers) < budget and (best := _best(lookup, markers, spare)):
        markers[best] = _ttl_at(lookup, target, best)
    return _longest_first(dict(sorted(markers.items())[-budget:]), given)


def reaches(prompt: Prompt, markers: Iterable[Place], entry: Place, rules: Rules) -> bool:
    """Say whether any of the markers looks back far enough to find an entry."""
    nearest = min(filter(entry.__le__, markers), default=None)
    return nearest is not None and prompt.distance(entry, nearest) < rules.lookback


def _may_hide_a_write(lookup: CacheLookup, markers: Mapping[Place, int], turn_end: Place) -> bool:
    """Another worker may have written the last turn, and no marker looks back that far."""
    is_unknown = (lookup.warm or (-1, 0)) < turn_end < max(markers)
    return is_unknown and not reaches(lookup.prompt, markers, turn_end, lookup.route.rules)


def _needed(lookup: CacheLookup, target: Target) -> dict[Place, int]:
    """The marker that ends the write, and one to read the warm entry if that is out of reach."""
    warm, given, markers = lookup.warm, lookup.prompt.given_markers, {}
    end = max(filter(None, [target.end, target.lasting]), default=None)
    if end and (warm is None or end > warm):
        markers[end] = _ttl_at(lookup, target, end)
    if given and (deepest := max(given)) > max(markers, default=(-1, 0)):
        markers = {deepest: given[deepest]}
    if warm and not reaches(lookup.prompt, markers, warm, lookup.route.rules):
        markers[warm] = _ttl_at(lookup, target, warm)
    return markers


def _ttl_at(lookup: CacheLookup, target: Target, place: Place) -> int:
    """What is read keeps the TTL that it has. A longer one after it would forfeit that read."""
    warm, offered = lookup.warm, target.offered
    wanted = offered[-1] if target.lasting and place <= target.lasting else target.ttl
    if warm is None:
        return wanted
    entry = lookup.seen.get(min(place, warm))
    held = entry.ttl if entry and entry.ttl in offered else offered[0]
    return held if place <= warm else min(wanted, held)


def _spare_places(lookup: CacheLookup, before_tail: Place | None, end: Place) -> list[Spare]:
    """The places before `end` at which a later request might read, in order."""
    prompt, previous, places = lookup.prompt, lookup.previous, {}
    for place in lookup.layers or candidates.layers(prompt):
        stable = place[0] < prompt.history_start or previous or place[0] in prompt.cuts
        places[place] = SURE if place in lookup.seen else LIKELY if stable else UNLIKELY
    if before_tail and lookup.tail_blocks:
        places[before_tail] = SURE
    if summary := _summary_end(lookup):
        places.setdefault(summary, UNLIKELY)
    spare = sorted(places.items())
    return spare[: bisect_left(spare, (end,))]


def _summary_end(lookup: CacheLookup) -> Place | None:
    summaries, previous = lookup.prompt.history.summaries, lookup.previous
    if not (summaries or lookup.compacted or (previous and previous.compacted)):
        return None
    return lookup.prompt.markable(lookup.prompt.history_start + (summaries[-1] if summaries else 0))


def _best(lookup: CacheLookup, markers: Mapping[Place, int], spare: list[Spare]) -> Place | None:
    """The place that saves the most when the next marker's entry cannot be read."""
    best, best_gain, covered = None, 0.0, 0
    for place, chance in spare:
        tokens = round(lookup.prompt.prefixes[place].tokens * lookup.scale)
        if place in markers:
            covered = tokens
            continue
        gain = (tokens - covered + 1) * chance
        gain *= BELOW_MINIMUM if tokens < lookup.route.rules.min_tokens else 1
        if gain > best_gain:
            best, best_gain = place, gain
    return best


def _longest_first(markers: dict[Place, int], given: Mapping[Place, int]) -> dict[Place, int]:
    """Cover every token for as long as the caller asked, and let no TTL follow a shorter one."""
    for place, ttl in given.items():
        covering = next((at for at in markers if at >= place), place)
        if covering in markers:
            markers[covering] = max(markers[covering], ttl)
    longest = 0
    for place in reversed(markers):
        longest = markers[place] = max(longest, markers[place])
    return markers
