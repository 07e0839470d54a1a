"""The places in a prompt at which the provider's cache may hold an entry.

Loading a shared store, looking up what is warm and the estimate of stock all go by these lists.
"""

from itertools import repeat

from langcache.planning.prompt import WHOLE, Place, Prompt, last_markable

TURNS_PROBED = 8
"""About as far back as one of Claude's markers looks, at two or three blocks a turn."""
LAYERS_PROBED = 3
"""Of system blocks, and of one text's pieces. With the end, a request has no markers for more."""


def turn_ends(prompt: Prompt, shared: int) -> list[Place]:
    """List where earlier requests ended, the latest first, in the first `shared` history blocks."""
    blocks, start, ends = prompt.blocks, prompt.history_start, list[Place]()
    for reply in reversed(prompt.history.replies):
        if reply > shared:
            continue
        if reply and blocks[start + reply - 1].markable and not prompt.open_turn:
            ends.append((start + reply - 1, WHOLE))
        elif place := prompt.request_end(start + reply):
            ends.append(place)
        if len(ends) == TURNS_PROBED:
            break
    return ends


def layers(prompt: Prompt, *, first: bool = False, forks: bool = False) -> list[Place]:
    """List where other conversations may part from this one, the shortest first.

    Those are the ends of the tools, of system blocks and of pieces. A `first` request adds its
    opening messages, and one that `forks` from a known history adds the place where it does.
    """
    start, last = prompt.history_start, len(prompt.blocks) - 1
    ends = [prompt.system_start - 1, *range(max(prompt.system_start, start - LAYERS_PROBED), start)]
    if first:
        ends += [*range(start, last)[:2], *range(start, last)[-1:], last]
    if forks:
        ends.append(start + prompt.seen_before - 1)
    places = set(filter(None, map(last_markable, repeat(prompt.blocks), ends)))
    for index, cuts in prompt.cuts.items():
        if index < start or first:
            places.update((index, cut) for cut in cuts[-LAYERS_PROBED:])
    return sorted(places)


def request_ends(prompt: Prompt, *, is_summary: bool) -> list[Place]:
    """List where this request ends, and for a summary where the request that it extends did."""
    before = prompt.markable(len(prompt.blocks) - 2) if is_summary else None
    return [*filter(None, (prompt.end, before))]


def all_places(prompt: Prompt, *, is_summary: bool) -> set[Place]:
    """List every place that can be looked up before the request's conversation is known."""
    ends = request_ends(prompt, is_summary=is_summary)
    forks = 0 < prompt.seen_before < len(prompt.history.blocks)
    earlier = turn_ends(prompt, len(prompt.history.blocks))
    return {*ends, *earlier, *layers(prompt, first=True, forks=forks)}
