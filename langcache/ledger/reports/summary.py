"""Adds up any number of records, in any order, in bounded memory."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from zlib import crc32

from langcache.ledger.figures import remarks_on
from langcache.ledger.labels import BUILT_IN, Cell
from langcache.ledger.losses import MAX_GROUPS, Misses
from langcache.ledger.records import Call
from langcache.ledger.report import Report, report_of
from langcache.ledger.settings import Replayer
from langcache.ledger.totals import Breakdown, CallTotals

KEYS = ("model", "provider", "node", "kind", "agent", "mode")
MAX_CELLS = 200_000  # at about 1 kB each
MAX_PERIODS = 72
"""Columns of the page's timeline: three days by the hour."""
# Each divides the next, so that periods can be merged exactly. Beyond a day they double.
PERIODS_S = (1, 5, 15, 30, 60, 300, 900, 1800, 3600, 10_800, 21_600, 43_200, 86_400)
RANKED_CONVERSATIONS = 50_000
"""Bounds memory for a log with a thread for each request. Beyond it the cheaper half goes."""
SHOWN_TURNS = 300
SAMPLED_CALLS = 15_000  # at about 2 kB each


class Timeline:
    """Totals by period. The period grows to keep their number small."""

    def __init__(self, *, summed: bool) -> None:
        """Unless it is `summed`, only its first and last moments are kept."""
        self._summed = summed
        self.period_s = PERIODS_S[0]
        self.first, self.last = math.inf, -math.inf
        self._periods: defaultdict[int, CallTotals] = defaultdict(CallTotals)

    def add(self, call: Call) -> None:
        """Count a record in its period, after widening the periods if it lies too far out."""
        if not self.first <= call.at <= self.last:
            self.first, self.last = min(self.first, call.at), max(self.last, call.at)
            while self.last - self.first >= self.period_s * MAX_PERIODS:
                self._widen()
        if self._summed:
            self._periods[int(call.at // self.period_s)].add(call)

    def periods(self) -> list[tuple[int, Report]]:
        """List each period's start and totals, those without a call included."""
        numbers = range(min(self._periods), max(self._periods) + 1)
        return [(n * self.period_s, report_of(self._periods[n])) for n in numbers]

    def _widen(self) -> None:
        wider = next((s for s in PERIODS_S if s > self.period_s), 2 * self.period_s)
        merged: defaultdict[int, list[CallTotals]] = defaultdict(list)
        for number, totals in self._periods.items():
            merged[number * self.period_s // wider].append(totals)
        self.period_s = wider
        self._periods = defaultdict(
            CallTotals, {n: CallTotals.sum(each) for n, each in merged.items()}
        )


class Sample:
    """The records of some conversations, chosen by a hash of their names, up to a limit.

    The latest records would not do: they cut pauses short, and may all be one worker's.
    """

    def __init__(self) -> None:
        self._kept: list[tuple[tuple[float, float], Call]] = []
        self._bound = math.inf, math.inf

    def add(self, call: Call) -> None:
        """Keep a record if its conversation is among the chosen, and choose fewer if need be."""
        rank = crc32((_name(call) or str(call.at)).encode(errors="replace")), call.at
        if rank < self._bound:
            self._kept.append((rank, call))
            if len(self._kept) > SAMPLED_CALLS:
                self._kept.sort(key=itemgetter(0))
                del self._kept[SAMPLED_CALLS * 3 // 4 :]
                self._bound = self._kept[-1][0]

    def calls(self) -> list[Call]:
        """List the records, oldest first."""
        return sorted((call for _, call in self._kept), key=attrgetter("at"))


class LogSummary:
    """A log's report, misses and timeline, with its totals kept apart by the keys in `by`."""

    def __init__(
        self,
        calls: Iterable[Call],
        by: Sequence[str] = (),
        *,
        detailed: bool = True,
        replayer: Replayer | None = None,
    ) -> None:
        """Periods and the ranking of conversations take time, and only JSON and pages need them."""
        self.by = by
        self.timeline = timeline = Timeline(summed=detailed)
        self.misses = Misses()
        self._weights: defaultdict[int, float] = defaultdict(float)
        breakdown, sample, remarks = Breakdown((*KEYS, *by), MAX_CELLS), Sample(), Counter[str]()
        for call in calls:
            breakdown.add(call)
            timeline.add(call)
            sample.add(call)
            if call.miss:
                self.misses.add(call)
            if (call.no_estimate or call.rebuilt) and len(remarks) < MAX_GROUPS:
                remarks.update(remarks_on(call))
            if detailed:
                self._weigh(call)
        holdout = breakdown.conversations.share
        report = Report((), breakdown.cells, breakdown.keys, replayer=replayer, holdout=holdout)
        report.misses, report.remarks, report.sample = self.misses, remarks, sample.calls()
        self.report = report

    def groups(self, keys: Sequence[str]) -> list[tuple[Cell, Report]]:
        """Report on each combination of the keys' values: by date, and then costliest first."""
        groups: list[tuple[Cell, Report]] = [((), self.report)]
        for key in keys:
            groups = [
                ((*cell, value), part)
                for cell, whole in groups
                for value, part in whole.by(key).items()
            ]
        groups.sort(key=lambda group: -group[1].totals.cost_usd)
        dates = [index for index, key in enumerate(keys) if key in ("day", "month")]
        groups.sort(key=lambda group: [group[0][index] or "" for index in dates])
        return groups

    def lacks(self, key: str) -> bool:
        """Whether `key`, which is one of `by`, is a label that no call has."""
        return key not in BUILT_IN and not self.report.by(key).keys() - {None}

    def costliest(self, count: int) -> list[int]:
        """Name the costliest conversations, as `read_conversations` takes them."""
        return heapq.nlargest(count, self._weights, key=self._weights.__getitem__)

    def _weigh(self, call: Call) -> None:
        if name := _name(call):
            # Tokens only settle the order among conversations that have no price.
            self._weights[hash(name)] += call.cost_usd or (call.input_tokens or 0) * 1e-12
            if len(self._weights) > RANKED_CONVERSATIONS:
                ranked = sorted(self._weights.items(), key=itemgetter(1))
                self._weights = defaultdict(float, ranked[len(ranked) // 2 :])


@dataclass
class ThreadSummary:
    """One thread's totals, and the turns that the page draws."""

    name: str
    totals: CallTotals = field(default_factory=CallTotals)
    pings: int = 0
    turn_count: int = 0
    turns: list[Call] = field(default_factory=list)
    """The earliest calls and summaries that were answered, in order."""

    def add(self, call: Call) -> None:
        """Count one of the thread's records."""
        self.totals.add(call)
        self.pings += call.kind == "ping"
        if call.kind in ("call", "summary") and call.input_tokens:
            self.turn_count += 1
            self.turns.append(call)
            if len(self.turns) > 2 * SHOWN_TURNS:
                self.trim_turns()

    def trim_turns(self) -> None:
        """Put the turns in order, and keep only those that are shown."""
        self.turns = sorted(self.turns, key=attrgetter("at"))[:SHOWN_TURNS]


def read_conversations(calls: Iterable[Call], wanted: Collection[int]) -> list[ThreadSummary]:
    """Sum up some conversations, in a second pass: only a log's end shows which matter."""
    found: dict[str, ThreadSummary] = {}
    for call in calls:
        if (name := _name(call)) and hash(name) in wanted:
            (found.get(name) or found.setdefault(name, ThreadSummary(name))).add(call)
    for conversation in found.values():
        conversation.trim_turns()
    shown = [conversation for conversation in found.values() if conversation.turns]
    return sorted(shown, key=lambda c: (-c.totals.cost_usd, -c.totals.input_tokens, c.name))


def _name(call: Call) -> str | None:
    return call.thread or call.conversation
