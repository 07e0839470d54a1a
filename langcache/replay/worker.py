"""Sends recorded traffic through the planner of live calls, and bills what it decides."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from heapq import heapify, heappop, heapreplace

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from langcache.clock import SystemClock, Timer
from langcache.planning.cache_model import usage_of
from langcache.planning.context import CallContext, Origin, Route, Settings
from langcache.planning.evaluation import ResponseFacts, evaluate
from langcache.planning.lifetime.pings import (
    Pause,
    begin_pause,
    end_pause,
    plan_ping,
)
from langcache.planning.planner import Plan, plan_request
from langcache.planning.records import ENTRIES, Entry
from langcache.planning.rules import Rules
from langcache.planning.tables import TEXTS
from langcache.planning.usage import Usage
from langcache.replay.cuts import BAND, Cuts
from langcache.replay.prompts import Prompts
from langcache.replay.traffic import Conversation, Request
from langcache.state.store import Store

SETTINGS = {
    "keep_alive": (True, False),
    "compaction": (False, True),
    "keep_alive_and_compaction": (True, True),
}
"""What can be added to the defaults, and whether each has keep-alive and compaction."""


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
    summaries: float = 0.0
    """Their input and output, and the calls in which the agent reads text again."""
    tokens: int = 0
    """Of all the conversations' own prompts."""

    @property
    def total(self) -> float:
        pings = self.useful_pings + self.wasted_pings
        return self.reads + self.new_tokens + self.expired + pings + self.summaries

    @classmethod
    def sum(cls, parts: "Sequence[PolicyCost]") -> "PolicyCost":
        """Add up several costs."""
        return cls(*(sum(getattr(each, name) for each in parts) for name in cls.__slots__))


class Simulation:
    """Prices some traffic under any setting, on a worker that starts with nothing learned."""

    def __init__(self, conversations: Sequence[Conversation]) -> None:
        self._may_cut = any(r.tokens >= BAND.early for each in conversations for r in each.requests)
        self._bills = cache(partial(_bills, [each for each in conversations if each.requests]))

    def bills(self, keep_alive: bool, compaction: bool = False) -> list[PolicyCost]:
        """Price each conversation."""
        return self._bills(keep_alive, compaction and self._may_cut)

    def cost(self, keep_alive: bool, compaction: bool = False) -> PolicyCost:
        """Price them all."""
        return PolicyCost.sum(self.bills(keep_alive, compaction))


def _bills(
    conversations: Sequence[Conversation], keep_alive: bool, compaction: bool
) -> list[PolicyCost]:
    clock, heads = _Clock(), dict[bytes, float]()
    store, settings = Store(clock), Settings(keep_alive=keep_alive, divide=False, reorder=False)
    replays = [
        _Replay(each, index.to_bytes(8), settings, store, heads, Cuts(each) if compaction else None)
        for index, each in enumerate(conversations)
    ]
    queue = [(each.start, index, each.run()) for index, each in enumerate(replays)]
    heapify(queue)
    while queue:
        clock.time, index, steps = queue[0]
        if (due := next(steps, None)) is None:
            heappop(queue)
        else:
            heapreplace(queue, (due, index, steps))
    return [each.bill for each in replays]


class _Clock(SystemClock):
    """The time of the traffic. Its timers never fire, as they would only free memory."""

    time = 0.0

    def now(self) -> float:
        return self.time

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        return Timer(callback)


class _Replay:
    """One conversation, and its entry in the cache. Its generators yield the times to wait for."""

    def __init__(
        self,
        conversation: Conversation,
        name: bytes,
        settings: Settings,
        store: Store,
        heads: dict[bytes, float],
        cuts: Cuts | None,
    ) -> None:
        """`heads` says when the entry of each shared head expires."""
        self.bill, self.start = PolicyCost(), conversation.requests[0].at
        self._conversation, self._name, self._rates = conversation, name, conversation.rates
        self._settings, self._store, self._heads, self._cuts = settings, store, heads, cuts
        self._entry: Entry | None = None
        self._pinged = 0.0
        """The cost of the pings in the present pause."""

    def run(self) -> Iterator[float]:
        """Send each request."""
        conversation, cuts = self._conversation, self._cuts
        prompts, route = Prompts(conversation, self._name), _route(conversation)
        shared = 0
        for recorded, gap, reused in conversation.steps():
            yield recorded.at
            request, cached = self._arrive(replace(recorded, shared=shared))
            yield from self._send(self._plan(request, prompts, route), request, cached, gap)
            shared = reused
            if cuts:
                cuts.answered(request)
        self.bill.wasted_pings += self._pinged

    def _arrive(self, recorded: Request) -> tuple[Request, int]:
        """End the pause. Returns the request after any cut, and how much of it is cached."""
        cuts, entry, bill = self._cuts, self._entry, self.bill
        request = cuts.view(recorded) if cuts else recorded
        cached = min(request.shared, entry.tokens) if entry and request.at <= entry.expires else 0
        bill.useful_pings += self._pinged if cached else 0.0
        bill.wasted_pings += 0.0 if cached else self._pinged
        self._pinged, ttl = 0.0, entry.ttl if entry else self._conversation.ttls[0]
        if cuts and (cut := cuts.due(request, ttl, cached)):
            bill.summaries += cuts.make(cut, cached)
            request = cuts.view(recorded)
        bill.tokens += request.tokens
        # No provider says that reading a long entry keeps the head's own entry alive.
        return request, 0 if cuts and cuts.is_new else cached

    def _plan(self, request: Request, prompts: Prompts, route: Route) -> Plan:
        store, origin = self._store, Origin(thread=self._name.hex(), path=self._conversation.site)
        context = CallContext(origin=origin, compacted=bool(self._cuts and self._cuts.is_new))
        prompt = prompts.make(request)
        plan = plan_request(prompt, context, route, self._settings, store, request.at, self._name)
        store.commit(plan.updates)
        if plan.timing and (previous := plan.lookup.previous):
            store.commit(end_pause(previous, plan.timing.gap, plan.shared_tokens))
        return plan

    def _send(self, plan: Plan, request: Request, cached: int, gap: float) -> Iterator[float]:
        usage = self._answer(plan, request, cached)
        yield (replied := request.at + min(request.duration, gap))
        facts = ResponseFacts(request.at, replied, usage, True, request.tool)
        result = evaluate(plan, facts, self._store)
        self._store.commit(result.updates)
        self._entry = result.entry.entry if result.entry else None
        pings = plan.keep_alive and self._conversation.pingable and request.pingable
        if pings and result.conversation and result.entry:
            pause = begin_pause(result.conversation, result.entry, self._rates)
            yield from self._keep_alive(pause, request, replied, request.at + gap)

    def _answer(self, plan: Plan, request: Request, cached: int) -> Usage:
        prompt = plan.lookup.prompt
        markers = [(min(request.tokens, tokens), ttl) for tokens, ttl in plan.marker_tokens(1)]
        if markers and prompt.history_start:
            head = prompt.prefixes[place := prompt.markable(0) or max(plan.markers)].key
            if self._heads.get(head, -1) >= request.at:
                cached = max(cached, prompt.head_tokens)
            if place in plan.markers:
                self._heads[head] = request.at + plan.markers[place]
        read = min(cached, markers[-1][0]) if markers else 0
        self._charge(request, read, markers)
        # A read that no marker explains would tell the planner that other workers exist.
        return usage_of(request.tokens, min(read, plan.lookup.warm_tokens), markers, 0)

    def _charge(self, request: Request, read: int, markers: list[tuple[int, int]]) -> None:
        def cost(tokens: int) -> float:
            within = [(min(tokens, end), ttl) for end, ttl in markers]
            return self._rates.input_cost(usage_of(tokens, read, within, 0))

        reads, repeated = read * self._rates.read, cost(max(read, request.shared))
        self.bill.reads += reads
        self.bill.expired += repeated - reads
        self.bill.new_tokens += cost(request.tokens) - repeated

    def _keep_alive(
        self, pause: Pause, request: Request, replied: float, until: float
    ) -> Iterator[float]:
        cuts = self._cuts
        while (now := max(replied, pause.due)) <= until:
            yield now
            cut, offer = cuts.offer(request, pause.entry.ttl) if cuts else (None, None)
            action, pause, _, updates = plan_ping(pause, self._store, now, offer)
            if action == "ping":
                pause, self._pinged = (
                    pause.pinged(now, pause.ping_cost),
                    self._pinged + pause.ping_cost,
                )
                updates.append(ENTRIES.put(pause.key, pause.entry, pause.entry.lifetime))
                self.bill.pings += 1
            self._store.commit(updates)
            self._entry = pause.entry
            if action == "compact" and cuts and cut:
                is_used = until - now < TEXTS.lifetime
                self.bill.summaries += cuts.make_in_pause(cut, pause.entry.tokens, is_used=is_used)
            if action in ("compact", "lapse"):
                return


def _route(conversation: Conversation) -> Route:
    rates, key = conversation.rates, xxh3_128_digest(conversation.route.encode())
    rules = Rules(ttls=conversation.ttls, min_tokens=0, usual_rates=rates, max_marks=4, lookback=20)
    return Route(key=key, rules=rules, prices=lambda tokens, now: rates)
