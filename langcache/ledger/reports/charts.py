"""Lays out charts. Across is in percent and down in pixels, so text keeps its size at any width."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from langcache.ledger.records import Call
from langcache.ledger.reports.summary import Timeline
from langcache.ledger.reports.text import moment, money
from langcache.ledger.table import counted, dollars, percent
from langcache.planning.rules import DAY

HEIGHT = 150
FEWEST_SLOTS = 12  # so that a short log does not get bars as wide as the page


class Piece(NamedTuple):
    """One part of a stacked bar."""

    style: str
    top: float
    height: float


class Column(NamedTuple):
    """What a chart shows for one period or turn."""

    title: str
    pieces: Sequence[Piece] = ()
    point: float | None = None
    marks: Sequence[str] = ()


@dataclass
class Chart:
    """Columns, with the labels of both axes."""

    columns: list[Column]
    levels: list[tuple[float, str]]
    ticks: list[tuple[int, str]]
    height: int = HEIGHT

    @property
    def slot(self) -> float:
        return 100 / max(len(self.columns), FEWEST_SLOTS)


class _Scale:
    """From 0 to a round number, in at most four steps."""

    def __init__(self, largest: float) -> None:
        largest = largest if largest > 1e-9 else 1
        unit: float = 10 ** math.floor(math.log10(largest / 4))
        self.step = next(unit * n for n in (1, 2, 5, 10, 20) if unit * n * 4 >= largest)
        self._steps = math.ceil(largest / self.step)

    def down(self, value: float) -> float:
        return round(HEIGHT * (1 - value / (self.step * self._steps)), 1)

    def levels(self, name: Callable[[float], str]) -> list[tuple[float, str]]:
        return [(self.down(n * self.step), name(n * self.step)) for n in range(self._steps + 1)]

    def stack(self, values: dict[str, float]) -> list[Piece]:
        pieces, reached = [], 0.0
        for style, value in values.items():
            if value > 0:
                top = self.down(reached + value)
                pieces.append(Piece(style, top, round(self.down(reached) - top, 1)))
                reached += value
        return pieces


def spend(timeline: Timeline) -> Chart:
    """Chart what each period cost and saved."""
    periods = timeline.periods()
    stacks = [
        {
            "input": report.totals.input_cost_usd,
            "output": report.totals.cost_usd - report.totals.input_cost_usd,
            "saved": max(0.0, report.saved_usd or 0.0),
        }
        for _, report in periods
    ]
    scale = _Scale(max(sum(stack.values()) for stack in stacks))
    columns = [
        Column(
            f"{_start(at)}: {money(report.cost_usd)} spent on "
            f"{counted(report.totals.calls, 'request')}, "
            f"{money(report.saved_usd)} saved against no caching",
            scale.stack(stack),
        )
        for (at, report), stack in zip(periods, stacks, strict=True)
    ]
    places = max(2, -math.floor(math.log10(scale.step))) if scale.step < 1 else 0
    return Chart(columns, scale.levels(lambda usd: dollars(usd, places)), _times(timeline))


def hit_rate(timeline: Timeline) -> Chart:
    """Chart each period's hit rate."""
    scale, columns = _Scale(1), []
    for at, report in timeline.periods():
        rate = report.hit_rate if report.totals.calls else None
        point = None if rate is None else scale.down(rate)
        columns.append(Column(f"{_start(at)}: {percent(rate)}", point=point))
    return Chart(columns, scale.levels("{:.0%}".format), _times(timeline))


def turns(calls: Sequence[Call]) -> Chart:
    """Chart the read, written and plain tokens of each turn of a conversation."""
    stacks: list[dict[str, float]] = [
        {"read": c.read_tokens or 0, "written": c.write_tokens or 0, "plain": c.plain_tokens or 0}
        for c in calls
    ]
    scale = _Scale(max(4, *(sum(stack.values()) for stack in stacks)))
    columns = [
        Column(_describe(number, call), scale.stack(stack), marks=list(dict(events(call))))
        for number, (call, stack) in enumerate(zip(calls, stacks, strict=True), 1)
    ]
    step = next(n for n in (1, 2, 5, 10, 20, 50) if len(calls) <= 12 * n)
    ticks = [(n - 1, str(n)) for n in range(1, len(calls) + 1) if n == 1 or not n % step]
    return Chart(columns, scale.levels(_tokens), ticks)


def events(call: Call) -> Iterator[tuple[str, str]]:
    """List what is worth marking about a turn: its style, and its description."""
    if call.repinned:
        yield "compaction", "compacted"
    if call.switched_from is not None:
        yield "switch", f"switched from {call.switched_from} to {call.provider}:{call.model}"
    if (miss := call.miss) and miss.lost_tokens:
        explained = {"compacted": call.repinned, "model_changed": call.switched_from}
        if not explained.get(miss.cause):
            yield "miss", f"{miss.cause}" + (f" at {miss.place}" if miss.place else "")


def _describe(number: int, call: Call) -> str:
    counts = {"read": call.read_tokens, "written": call.write_tokens, "plain": call.plain_tokens}
    facts = [
        *(f"{tokens:,} {name}" for name, tokens in counts.items() if tokens is not None),
        money(call.cost_usd),
        *(description for _, description in events(call)),
    ]
    return f"{call.kind.title()} {number}, {call.model}, {_start(call.at)}: {', '.join(facts)}"


def _start(at: float) -> str:
    return moment(at, "%Y-%m-%d %H:%M:%S")


def _tokens(tokens: float) -> str:
    return f"{tokens / 1000:,g}k" if tokens >= 1000 else f"{tokens:g}"


def _times(timeline: Timeline) -> list[tuple[int, str]]:
    """At most five ticks, on round times."""
    starts, period = [at for at, _ in timeline.periods()], timeline.period_s
    every = next(n for n in (1, 2, 4, 6, 12, 16) if max(len(starts), FEWEST_SLOTS) <= 5 * n)
    step = every * period
    pattern = "%H:%M:%S" if step % 60 else "%H:%M" if starts[-1] - starts[0] < DAY else "%a %H:%M"
    if not step % DAY:
        pattern = "%b %d" if step < 60 * DAY else "%b %Y"
    return [(n, moment(at, pattern)) for n, at in enumerate(starts) if not at % step]
