"""What one conversation costs under a fixed setting, and the least that it could cost."""

from collections.abc import Iterable, Iterator
from math import ceil, inf
from operator import add, attrgetter

from msgspec.structs import replace

from langcache.planning.costs import Rates
from langcache.planning.lifetime.pings import ping_interval
from langcache.replay.traffic import Conversation, Request

Matrix = list[list[float]]
"""A token's least cost from one state to another: uncached, then cached with each TTL."""


def separate_heads(conversations: Iterable[Conversation]) -> Iterator[Conversation]:
    """Copy conversations so that they share nothing: each head becomes one of its own."""
    heads: dict[tuple[str, str], tuple[Conversation, list[Request]]] = {}
    for each in conversations:
        rest, route = [], each.route
        for request in each.requests:
            if head := request.head_tokens if request.head else 0:
                _, uses = heads.setdefault((route, request.head or ""), (each, []))
                uses.append(Request(request.at, head, head))
            rest.append(Request(request.at, request.tokens - head, max(0, request.shared - head)))
        yield replace(each, requests=rest)
    for each, uses in heads.values():
        yield replace(each, requests=sorted(uses, key=attrgetter("at")))


def fixed_cost(conversation: Conversation, ttl: int, pings: int = 0) -> float:
    """Price writing every prompt with `ttl`, while a timer sends up to `pings` in a pause."""
    rates, interval, total, cached = conversation.rates, ping_interval(ttl), 0.0, 0
    for request, gap, reused in conversation.steps():
        sent = int(min(pings, gap / interval))
        total += rates.prompt_cost(request.tokens, cached, request.tokens - cached, ttl)
        total += sent * request.tokens * rates.read
        cached = reused if gap <= sent * interval + ttl else 0
    return total


def floor_cost(conversation: Conversation) -> float:
    """Price each token's own cheapest path, knowing the future, with exact pings.

    The prompt is a stack of layers, one for each request that added tokens. A layer holds the
    costs from its own request up to that of the layer above, so each request is multiplied in once.
    """
    rates, ttls = conversation.rates, conversation.ttls
    layers: list[tuple[int, Matrix]] = []  # the first token of each, and its costs
    states = range(len(ttls) + 1)
    stay = [[0.0 if source == target else inf for target in states] for source in states]
    last_use = [rates.input, *[min(rates.read, rates.input)] * len(ttls)]
    total, held = 0.0, 0
    for request, gap, reused in conversation.steps():
        layers.append((held, stay))
        held, path = request.tokens, stay
        while layers:
            start, costs = layers.pop()
            path = costs if path is stay else _chain(costs, path)
            total += (held - max(start, reused)) * min(map(add, path[0], last_use))
            held = max(start, reused)
            if start < reused:
                layers.append((start, _chain(path, _step(rates, ttls, gap))))
                break
    return total


def _step(rates: Rates, ttls: tuple[int, ...], gap: float) -> Matrix:
    """One request and the pause after it."""
    upkeep = [max(0, ceil(gap / ttl) - 1) * rates.read for ttl in ttls]
    cold = [rates.input, *(rates.write(ttl) + cost for ttl, cost in zip(ttls, upkeep, strict=True))]
    step = [cold]
    for state, cost in enumerate(upkeep, 1):
        warm = [min(rates.read, rates.input), *cold[1:]]
        warm[state] = min(warm[state], rates.read + cost)
        step.append(warm)
    return step


def _chain(first: Matrix, second: Matrix) -> Matrix:
    columns = list(zip(*second, strict=True))
    return [[min(map(add, row, column)) for column in columns] for row in first]
