"""Chooses between markers and an automatic cache, where any marker turns that cache off."""

from collections.abc import Mapping, Sequence

from langcache.planning.costs import Rates
from langcache.planning.placement import Candidate
from langcache.planning.prompt import Place
from langcache.planning.rules import Rules

MOST_READS = 30


def markers_pay(
    marks: Mapping[Place, int],
    candidates: Sequence[Candidate],
    *,
    warm_tokens: int,
    repeated_tokens: int,
    own_chance: float,
    goes_on: float,
    rules: Rules,
    rates: Rates,
) -> bool:
    """Whether `marks` cost less than none, over this request and the later ones that read it.

    `warm_tokens` are held under a marker, and `repeated_tokens` were sent lately. Neither cache
    is taken to read what the other wrote, so a conversation seldom changes over. `own_chance`
    is that this conversation returns in time, and `goes_on` that any turn here has a next one.
    """
    if rules.unmarked_read is None or not marks:
        return True
    if max(marks.values()) > rules.ttls[0]:  # the automatic cache is promised no lifetime
        return True
    unmarked_read, end = rules.unmarked_read * rates.input, max(marks)
    held = 0 if warm_tokens else repeated_tokens
    saving = warm_tokens * (rates.input - rates.read) - held * (rates.input - unmarked_read)
    chance = 0.0
    starts = [0, *(candidate.tokens for candidate in candidates)]
    for candidate, start in reversed(list(zip(candidates, starts, strict=False))):
        chance = max(chance, candidate.chance)
        own = min(chance, own_chance)
        others = (chance - own) / (1 - own) if own < 1 else 0.0
        reads = _reads(own, goes_on) + _reads(others, others)
        tokens = candidate.tokens - start
        if candidate.place > end:
            saving -= tokens * reads * (rates.input - unmarked_read)
        else:
            written = max(0, candidate.tokens - max(start, warm_tokens))
            saving += tokens * reads * (unmarked_read - rates.read)
            saving -= written * (rates.write(marks[end]) - rates.input)
    return saving > 0


def _reads(first: float, each_further: float) -> float:
    return first / max(1 - each_further, 1 / MOST_READS)
