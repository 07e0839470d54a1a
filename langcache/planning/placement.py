"""Spends a request's few markers where the expected saving is highest."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from langcache.planning.costs import Rates
from langcache.planning.prompt import Place, Prompt
from langcache.planning.rules import Rules

TRACKED = 4
"""How many prefixes to follow in a cache that takes no markers."""


class Candidate(Struct):
    place: Place
    tokens: int
    chance: float
    """That a later request reads an entry written here."""
    alone: float
    """That one does which cannot read a longer entry."""
    ttl: int


def place_marks(
    prompt: Prompt,
    candidates: Sequence[Candidate],
    *,
    warm: Candidate | None,
    previous: Place | None,
    inherited: Mapping[Place, int],
    rules: Rules,
    rates: Rates,
) -> dict[Place, int]:
    """The TTL of each marker to send, in the order of the prompt.

    `candidates` are in that order too. `warm` is the longest entry known to be alive, `previous`
    where the last request probably wrote, and `inherited` the markers that the caller placed.
    """
    budget = rules.max_marks or TRACKED
    marks: dict[Place, int] = {}
    if last := _last_worth_writing(candidates, warm, rates):
        marks[last.place] = last.ttl
    if inherited and (deepest := max(inherited)) > max(marks, default=(-1, 0)):
        marks = {deepest: inherited[deepest]}
    if warm and not reaches(prompt, marks, warm.place, rules):
        marks[warm.place] = warm.ttl
    if not marks:
        return marks
    end = max(marks)
    unsure = previous and previous < end and not (warm and warm.place >= previous)
    if previous and unsure and not reaches(prompt, marks, previous, rules):
        marks[previous] = marks[end]

    # A marker before the last one costs nothing, so the only question is which get a slot.
    spare = [candidate for candidate in candidates if candidate.place < end]
    _add_best(marks, spare, min(budget, len(marks) + 1), rules)
    for place in sorted(inherited, reverse=True):
        if len(marks) < budget:
            marks.setdefault(place, inherited[place])
    _add_best(marks, spare, budget, rules)
    return _longest_first(dict(sorted(marks.items())[-budget:]), inherited)


def _chances(candidates: Sequence[Candidate]) -> list[float]:
    """Whatever reads a prefix reads the shorter ones inside it."""
    chances, best = [], 0.0
    for candidate in reversed(candidates):
        best = max(best, candidate.chance)
        chances.append(best)
    return chances[::-1]


def _last_worth_writing(
    candidates: Sequence[Candidate], warm: Candidate | None, rates: Rates
) -> Candidate | None:
    best, best_gain, gain = None, 0.0, 0.0
    covered = warm.tokens if warm else 0
    for candidate, chance in zip(candidates, _chances(candidates), strict=True):
        if warm is None or candidate.place > warm.place:
            gain += max(1, candidate.tokens - covered) * rates.write_gain(chance, candidate.ttl)
            covered = candidate.tokens
            if gain > best_gain:
                best, best_gain = candidate, gain
    return best


def reaches(prompt: Prompt, marks: Iterable[Place], entry: Place, rules: Rules) -> bool:
    return any(mark >= entry and prompt.distance(entry, mark) < rules.lookback for mark in marks)


def _add_best(marks: dict[Place, int], spare: list[Candidate], limit: int, rules: Rules) -> None:
    """Add the candidates that save the most when the next marker's entry cannot be read."""
    while len(marks) < limit:
        best, best_gain, covered = None, 0.0, 0
        for candidate in spare:
            if candidate.place in marks:
                covered = candidate.tokens
                continue
            gain = (candidate.tokens - covered + 1) * candidate.alone
            if candidate.tokens < rules.min_tokens:  # by an estimate, so not ruled out
                gain /= 100
            if gain > best_gain:
                best, best_gain = candidate, gain
        if best is None:
            return
        marks[best.place] = best.ttl


def _longest_first(marks: dict[Place, int], inherited: Mapping[Place, int]) -> dict[Place, int]:
    """Cover every token for as long as the caller asked, and let no TTL follow a shorter one."""
    for place, ttl in inherited.items():
        covering = next((mark for mark in marks if mark >= place), place)
        if covering in marks:
            marks[covering] = max(marks[covering], ttl)
    longest = 0
    for place in reversed(marks):
        longest = marks[place] = max(longest, marks[place])
    return marks
