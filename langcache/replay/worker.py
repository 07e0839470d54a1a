"""Sends recorded traffic through the planner of live calls, and bills what it decides."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heapreplace

from xxhash import xxh3_128_digest

from langcache.clock import SystemClock, Timer
from langcache.planning.context import CallContext, Origin, Route, Settings
from langcache.planning.evaluation import ResponseFacts, evaluate
from langcache.planning.lifetime.pings import Pause, begin_pause, end_pause, plan_ping
from langcache.planning.planner import Plan, plan_request
from langcache.planning.records import ENTRIES, Entry
from langcache.planning.rules import Rules
from langcache.planning.usage import Usage
from langcache.replay.prompts import prompts
from langcache.replay.traffic import Conversation, Request
from langcache.state.store import Store


@dataclass(slots=True)
class PolicyCost:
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
) -> PolicyCost:
    """Start with nothing learned. `advance` is told how many more requests are done."""
    simulation = _Simulation(keep_alive)
    queue = [
        (each.requests[0].at, index, simulation.converse(each, index.to_bytes(8)))
        for index, each in enumerate(conversations)
        if each.requests
    ]
    heapify(queue)
    while queue:
        simulation.clock.time, index, steps = queue[0]
        if (due := next(steps, None)) is None:
            heappop(queue)
            advance(len(conversations[index].requests))
        else:
            heapreplace(queue, (due, index, steps))
    return simulation.bill


class _Clock(SystemClock):
    """The time of the traffic. Its timers never fire, as they would only free memory."""

    time = 0.0

    def now(self) -> float:
        return self.time

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        return Timer(callback)


class _Simulation:
    """One worker and a provider's cache. Its generators yield each time that they wait for."""

    def __init__(self, keep_alive: bool) -> None:
        self.clock, self.bill = _Clock(), PolicyCost()
        self._settings = Settings(keep_alive=keep_alive, divide=False, reorder=False)
        self._store = Store(self.clock)
        self._heads: dict[bytes, float] = {}
        """When the entry of each head expires."""

    def converse(self, conversation: Conversation, name: bytes) -> Iterator[float]:
        store, bill, rates = self._store, self.bill, conversation.rates
        rules = Rules(
            ttls=conversation.ttls, min_tokens=0, usual_rates=rates, max_marks=4, lookback=20
        )
        key = xxh3_128_digest(conversation.route.encode())
        route = Route(key=key, rules=rules, prices=lambda tokens, now: rates)
        context = CallContext(origin=Origin(thread=name.hex(), path=conversation.site))
        entry: Entry | None = None
        shared = cached = 0
        steps = zip(conversation.steps(), prompts(conversation, name), strict=True)
        for (request, gap, reused), prompt in steps:
            yield request.at
            plan = plan_request(prompt, context, route, self._settings, store, request.at, name)
            store.commit(plan.updates)
            if plan.timing and (previous := plan.lookup.previous):
                store.commit(end_pause(previous, plan.timing.gap, plan.shared_tokens))
            usage = self._answer(plan, request, shared, cached)
            yield (replied := request.at + min(request.duration, gap))
            result = evaluate(
                plan, ResponseFacts(request.at, replied, usage, True, request.tool), store
            )
            store.commit(result.updates)
            entry, spent = result.entry.entry if result.entry else None, 0.0
            pings = plan.keep_alive and conversation.pingable and request.pingable
            if pings and result.conversation and result.entry:
                pause = begin_pause(result.conversation, result.entry, rates)
                entry, spent = yield from self._ping(pause, replied, request.at + gap)
            alive = entry is not None and request.at + gap <= entry.expires
            shared, cached = reused, min(reused, entry.tokens) if entry and alive else 0
            if cached:
                bill.useful_pings += spent
            else:
                bill.wasted_pings += spent

    def _answer(self, plan: Plan, request: Request, shared: int, cached: int) -> Usage:
        """Bill a request whose conversation has `cached` of its `shared` tokens in the cache."""
        prompt, rates, bill = plan.lookup.prompt, plan.quote.rates, self.bill
        markers = [
            (min(request.tokens, prompt.prefixes[p].tokens), ttl) for p, ttl in plan.markers.items()
        ]
        if markers and prompt.history_start:
            head = prompt.prefixes[place := prompt.markable(0) or max(plan.markers)].key
            if self._heads.get(head, -1) >= request.at:
                cached = max(cached, prompt.head_tokens)
            if place in plan.markers:
                self._heads[head] = request.at + plan.markers[place]
        read = end = min(cached, markers[-1][0]) if markers else 0
        bill.reads += read * rates.read
        parts = [(tokens, rates.write(ttl)) for tokens, ttl in markers]
        for tokens, price in [*parts, (request.tokens, rates.input)]:
            again = max(0, min(tokens, shared) - end)
            bill.expired += again * price
            bill.new_tokens += max(0, tokens - end - again) * price
            end = max(end, tokens)
        # A read that no marker explains would tell the planner that other workers exist.
        read = min(read, plan.lookup.warm_tokens)
        return Usage(request.tokens, read=read, written=markers[-1][0] - read if markers else 0)

    def _ping(
        self, pause: Pause, replied: float, until: float
    ) -> Generator[float, None, tuple[Entry, float]]:
        """Returns the entry as the pings leave it, and their cost."""
        spent = 0.0
        while (now := max(replied, pause.due)) <= until:
            yield now
            action, pause, _, updates = plan_ping(pause, self._store, now)
            if action == "ping":
                pause, spent = pause.pinged(now, pause.ping_cost), spent + pause.ping_cost
                updates.append(ENTRIES.put(pause.key, pause.entry, pause.entry.lifetime))
                self.bill.pings += 1
            self._store.commit(updates)
            if action == "lapse":
                break
        return pause.entry, spent
