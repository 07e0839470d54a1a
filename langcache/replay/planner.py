"""Drives the production planner through traffic in order of time, and bills what it decides."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heapreplace

from langcache.planning.lifetime import choose_lifetime, plan_pings
from langcache.planning.pauses import Pauses, Rhythm
from langcache.replay.baselines import pings_sent, survives
from langcache.replay.traffic import Conversation


@dataclass(slots=True)
class Bill:
    """One policy's input cost, by what it was spent on."""

    reads: float = 0.0
    new_tokens: float = 0.0
    expired: float = 0.0
    """Sending again what the previous request held, but the cache did not."""
    useful_pings: float = 0.0
    wasted_pings: float = 0.0
    """Pings in pauses that ended in no read."""
    pings: int = 0

    @property
    def total(self) -> float:
        return self.reads + self.new_tokens + self.expired + self.useful_pings + self.wasted_pings


def planned_cost(
    conversations: Sequence[Conversation],
    *,
    keep_alive: bool,
    advance: Callable[[int], object] = lambda requests: None,
) -> Bill:
    """Start with nothing learned. `advance` is told how many more requests are done."""
    bill = Bill()
    sites: defaultdict[str, Pauses] = defaultdict(Pauses)
    queue = [
        (each.requests[0].at, index, _play(each, sites[each.site], keep_alive, bill))
        for index, each in enumerate(conversations)
        if each.requests
    ]
    heapify(queue)
    while queue:
        _, index, player = queue[0]
        if (due := next(player, None)) is None:
            heappop(queue)
            advance(len(conversations[index].requests))
        else:
            heapreplace(queue, (due, index, player))
    return bill


def _play(
    conversation: Conversation, pauses: Pauses, keep_alive: bool, bill: Bill
) -> Iterator[float]:
    """Bill one conversation, yielding each time that it has to wait for."""
    rates, ttls = conversation.rates, conversation.ttls
    rhythm: Rhythm | None = None
    shared = read = 0
    ttl = ttls[0]
    for turn, (request, gap, reused) in enumerate(conversation.steps(), conversation.first_turn):
        now, tokens = request.at, request.tokens
        yield now
        rhythm = pauses.resume(
            rhythm,
            now,
            turn=turn,
            tokens=tokens,
            shared_tokens=shared,
            threaded=conversation.threaded,
            ttls=ttls,
        )
        lifetime = choose_lifetime(
            pauses,
            rhythm,
            rates,
            ttls,
            tokens=tokens,
            read_tokens=read,
            warm_ttl=ttl if read else None,
            keep_alive=keep_alive,
            now=now,
        )
        cached, price = read, rates.input
        if tokens > read and rates.write_gain(lifetime.chance, lifetime.ttl) > 0:
            ttl = min(ttl, lifetime.ttl) if read else lifetime.ttl
            cached, price = tokens, rates.write(lifetime.ttl)
        bill.reads += read * rates.read
        bill.expired += (shared - read) * price
        bill.new_tokens += (tokens - shared) * price

        replied = now + min(request.duration, gap)
        yield replied
        rhythm = pauses.pause(rhythm, replied, tool=request.tool)
        sent, ping_cost = 0, cached * rates.read
        if keep_alive and request.duration < ttl:
            plan = plan_pings(pauses, rhythm, rates, ttl, tokens=cached, ping_cost=ping_cost)
            sent = pings_sent(gap, ttl, plan.limit)
        shared, read = reused, min(reused, cached) if survives(gap, ttl, sent) else 0
        bill.pings += sent
        if read:
            bill.useful_pings += sent * ping_cost
        else:
            bill.wasted_pings += sent * ping_cost
