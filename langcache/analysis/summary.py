"""Adds up any number of records, in any order, in bounded memory."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import NamedTuple

from langcache.ledger.losses import Losses
from langcache.ledger.records import Call
from langcache.ledger.report import Cell, Report, Totals
from langcache.planning.misses import Cause, Miss

MAX_GROUPS = 1000
OTHER = "(other)"
MAX_PERIODS = 72
# Each divides the next, so that periods can be merged exactly. Beyond a day they double.
PERIODS_S = (1, 5, 15, 30, 60, 300, 900, 1800, 3600, 10_800, 21_600, 43_200, 86_400)
RANKED_CONVERSATIONS = 50_000
SHOWN_TURNS = 300


def report_of(totals: Totals) -> Report:
    return Report((), {(): totals})


class Timeline:
    """Totals by period. The period grows to keep their number small."""

    def __init__(self) -> None:
        self.period_s = PERIODS_S[0]
        self.first, self.last = math.inf, -math.inf
        self._periods: defaultdict[int, Totals] = defaultdict(Totals)

    def add(self, call: Call) -> None:
        if not self.first <= call.at <= self.last:
            self.first, self.last = min(self.first, call.at), max(self.last, call.at)
            while self.last - self.first >= self.period_s * MAX_PERIODS:
                self._widen()
        self._periods[int(call.at // self.period_s)].add(call)

    def periods(self) -> list[tuple[int, Report]]:
        """Each period's start and totals, those without a call included."""
        numbers = range(min(self._periods), max(self._periods) + 1)
        return [(n * self.period_s, report_of(self._periods[n])) for n in numbers]

    def _widen(self) -> None:
        wider = next((s for s in PERIODS_S if s > self.period_s), 2 * self.period_s)
        merged: defaultdict[int, Totals] = defaultdict(Totals)
        for number, totals in self._periods.items():
            merged[number * self.period_s // wider].merge(totals)
        self.period_s, self._periods = wider, merged


class Fault(NamedTuple):
    """What the misses that one change would fix have in common."""

    cause: Cause
    node: str | None = None
    place: str | None = None
    looks_like: str | None = None

    def __str__(self) -> str:
        place = f" at {self.place}" if self.place else ""
        node = f" in node {self.node}" if self.node else ""
        likeness = f" (looks like {self.looks_like})" if self.looks_like else ""
        return f"{self.cause}{place}{node}{likeness}"


class Summary:
    def __init__(self, calls: Iterable[Call]) -> None:
        self.timeline = Timeline()
        self._cells: defaultdict[Cell, Totals] = defaultdict(Totals)
        self._faults: dict[Fault, Losses] = {}
        self._weights: defaultdict[int, float] = defaultdict(float)
        for call in calls:
            self._add(call)
        self.report = Report((), self._cells)

    def faults(self) -> list[tuple[Fault, Losses]]:
        """Costliest first."""
        return sorted(self._faults.items(), key=lambda item: item[1].weight(), reverse=True)

    def by_cause(self) -> dict[Cause, Losses]:
        causes: dict[Cause, Losses] = {}
        for fault, losses in self.faults():
            causes.setdefault(fault.cause, Losses(losses.latest)).merge(losses)
        return causes

    def lost_usd(self, cause: Cause | None = None) -> float | None:
        """`None` if tokens were lost, and none at a known price."""
        losses = [
            each
            for fault, each in self._faults.items()
            if cause in (None, fault.cause) and (each.lost_tokens or each.lost_usd)
        ]
        known = [each.lost_usd for each in losses if each.lost_usd is not None]
        return math.fsum(known) if known or not losses else None

    def costliest(self, count: int) -> list[int]:
        """Conversations, as `read_conversations` takes them."""
        return heapq.nlargest(count, self._weights, key=self._weights.__getitem__)

    def _add(self, call: Call) -> None:
        cell: Cell = None, call.node, call.model, call.provider, call.kind
        if len(self._cells) >= MAX_GROUPS and cell not in self._cells:
            cell = None, OTHER, call.model, call.provider, call.kind
            if len(self._cells) >= 2 * MAX_GROUPS and cell not in self._cells:
                cell = None, OTHER, OTHER, OTHER, call.kind
        self._cells[cell].add(call)
        self.timeline.add(call)
        if call.miss:
            self._add_miss(call.miss, call.node)
        if name := _name(call):
            # Tokens only settle the order among conversations that have no price.
            self._weights[hash(name)] += call.cost_usd or (call.input_tokens or 0) * 1e-12
            if len(self._weights) > RANKED_CONVERSATIONS:
                ranked = sorted(self._weights.items(), key=itemgetter(1))
                self._weights = defaultdict(float, ranked[len(ranked) // 2 :])

    def _add_miss(self, miss: Miss, node: str | None) -> None:
        # A fault in the history moves to another message on each turn.
        place = "messages" if (miss.place or "").startswith("messages") else miss.place
        fault = Fault(miss.cause, node, place, miss.looks_like)
        if len(self._faults) >= MAX_GROUPS and fault not in self._faults:
            fault = Fault(miss.cause, OTHER)
        self._faults.setdefault(fault, Losses(miss)).add(miss)


@dataclass
class Conversation:
    name: str
    totals: Totals = field(default_factory=Totals)
    pings: int = 0
    turn_count: int = 0
    turns: list[Call] = field(default_factory=list)
    """The earliest calls and summaries that were answered, in order."""

    def add(self, call: Call) -> None:
        self.totals.add(call)
        self.pings += call.kind == "ping"
        if call.kind in ("call", "summary") and call.input_tokens:
            self.turn_count += 1
            self.turns.append(call)
            if len(self.turns) > 2 * SHOWN_TURNS:
                self.settle()

    def settle(self) -> None:
        self.turns = sorted(self.turns, key=attrgetter("at"))[:SHOWN_TURNS]


def read_conversations(calls: Iterable[Call], wanted: Collection[int]) -> list[Conversation]:
    """A second pass, since nothing shows which conversations matter until the log has ended."""
    found: dict[str, Conversation] = {}
    for call in calls:
        if (name := _name(call)) and hash(name) in wanted:
            (found.get(name) or found.setdefault(name, Conversation(name))).add(call)
    for conversation in found.values():
        conversation.settle()
    shown = [conversation for conversation in found.values() if conversation.turns]
    return sorted(shown, key=lambda c: (-c.totals.cost_usd, -c.totals.input_tokens, c.name))


def _name(call: Call) -> str | None:
    return call.thread or call.conversation
