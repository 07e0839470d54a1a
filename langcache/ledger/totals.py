"""Sums over records, kept for each combination of keys in bounded memory."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import add
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import astuple, replace

from langcache.ledger.labels import BUILT_IN, Cell, cell_reader
from langcache.ledger.records import UNSEEN_TURN, Call
from langcache.ledger.trial import Conversations, GroupSums
from langcache.planning.rules import TTL_NAMES

OTHER = "(other)"
WRITES = {ttl: f"write_{TTL_NAMES[ttl]}_tokens" for ttl in (300, 1800, 3600, 43_200)}
"""The field of `CallTotals` for each lifetime at which a provider bills writes."""


class CallTotals(Struct, gc=False):
    """Sums over calls. Unknown values add nothing, and are counted."""

    calls: int = 0
    failed: int = 0
    repaired: int = 0
    priced: int = 0
    unpriced: int = 0
    uncounted: int = 0
    """Those of the unpriced calls whose counts of tokens never came."""
    estimated: int = 0
    incomplete: int = 0
    without_write_count: int = 0
    assumed: int = 0
    switches: int = 0
    compactions: int = 0
    outside_trial: int = 0
    input_tokens: int = 0
    read_tokens: int = 0
    write_tokens: int = 0
    write_5m_tokens: int = 0
    write_30m_tokens: int = 0
    write_1h_tokens: int = 0
    write_12h_tokens: int = 0
    output_tokens: int = 0
    readable_tokens: int = 0
    """The input of calls whose provider reports reads, pings and prewarms aside."""
    hit_tokens: int = 0
    priced_tokens: int = 0
    cost_usd: float = 0.0
    estimated_cost_usd: float = 0.0
    input_cost_usd: float = 0.0
    summary_output_usd: float = 0.0
    """What the output of compaction's summaries cost, which stock caching would not have paid."""
    uncached_input_cost_usd: float = 0.0
    stock_usd: float = 0.0
    without_stock_usd: float = 0.0
    """What was paid for the input of calls that have no estimate for that policy."""
    optimize_usd: float = 0.0
    without_optimize_usd: float = 0.0
    append_only_usd: float = 0.0
    without_append_only_usd: float = 0.0
    unseen_turns: int = 0
    """Calls that lack an estimate since another worker served the turn before."""
    held_out: GroupSums = GroupSums()
    others: GroupSums = GroupSums()
    """The two groups of a trial. A `Breakdown` adds to them."""

    @classmethod
    def sum(cls, parts: Iterable["CallTotals"]) -> Self:
        """Add up several totals."""
        columns = list(zip(*map(astuple, parts), strict=True))
        sums: list[Any] = [*map(sum, columns[:-2]), *map(GroupSums.sum, columns[-2:])]
        return cls(*sums)

    def add(self, call: Call) -> None:
        """Count one record."""
        self.calls += 1
        if call.error is not None:  # each failed attempt at a call repeats the flags below
            self.failed += 1
        else:
            self.switches += call.switched_from is not None
            self.compactions += call.repinned
        self.repaired += call.repaired is not None
        self.assumed += call.assumed
        self.outside_trial += call.trial_unit is None
        self.incomplete += bool(call.incomplete)
        tokens = call.input_tokens or 0
        wanted = tokens if call.kind in ("call", "summary") else 0
        self.input_tokens += tokens
        self.output_tokens += call.output_tokens or 0
        if (written := call.write_tokens) is not None:
            self.write_tokens += written
            for ttl, count in call.write_tokens_by_ttl.items():
                if name := WRITES.get(ttl):
                    setattr(self, name, getattr(self, name) + count)
        elif tokens:
            self.without_write_count += 1
        if (read := call.read_tokens) is not None:
            self.read_tokens += read
            self.readable_tokens += wanted
            self.hit_tokens += read if read < wanted else wanted
        if (cost := call.cost_usd) is None:
            self.unpriced += 1
            self.uncounted += call.input_tokens is None
            return
        self.priced += bool(tokens or cost)
        self.cost_usd += cost
        self.estimated += call.estimated
        self.estimated_cost_usd += cost * call.estimated
        if (paid := call.input_cost_usd) is None:
            return
        self.priced_tokens += wanted
        self.input_cost_usd += paid
        self.uncached_input_cost_usd += call.uncached_input_cost_usd or 0.0
        self.unseen_turns += call.no_estimate == UNSEEN_TURN
        if (estimate := call.stock_input_cost_usd) is None:
            self.without_stock_usd += paid
        else:
            self.stock_usd += estimate
            if call.kind == "summary" and "compaction" in call.features:
                self.summary_output_usd += cost - paid
        if (estimate := call.optimize_input_cost_usd) is None:
            self.without_optimize_usd += paid
        else:
            self.optimize_usd += estimate
        if (estimate := call.append_only_input_cost_usd) is None:
            self.without_append_only_usd += paid
        else:
            self.append_only_usd += estimate

    @property
    def known_read_tokens(self) -> int | None:
        """The tokens read, or `None` if no provider reported its reads."""
        return self.read_tokens if self.read_tokens or self.readable_tokens else None

    @property
    def known_write_tokens(self) -> int | None:
        """The tokens written, or `None` if the only sign of them is a missing count."""
        return None if self.without_write_count and not self.write_tokens else self.write_tokens


class Breakdown:
    """Totals for each combination of the keys' values, up to a limit.

    At the limit, the key with the most values is closed: its costliest values keep exact totals,
    and all others count as `OTHER` from then on. Before that, each key in `aging` loses its
    least recent values to the name given there, and stays open.

    A conversation in a trial counts as a whole, in the cell of its first record.
    """

    def __init__(
        self, keys: Sequence[str], limit: int, aging: Mapping[str, str] | None = None
    ) -> None:
        built_in = [key for key in BUILT_IN if key in keys]
        labels = [key for key in dict.fromkeys(keys) if key not in BUILT_IN]
        self.keys = (*built_in, *labels)
        self.cells: dict[Cell, CallTotals] = {}
        self.conversations = Conversations(limit)
        self._cell_of = cell_reader(built_in, labels)
        self._limit = limit
        self._aging = {self.keys.index(key): name for key, name in (aging or {}).items()}
        self._closed: dict[int, set[str | None]] = {}

    def add(self, call: Call) -> None:
        """Count a record in its cell, and make room if the cells are too many."""
        cell = self._cell_of(call)
        self._totals(cell).add(call)
        if call.trial_unit:
            first, added, is_outside = self.conversations.add(call, cell)
            totals, group = self._totals(first), "held_out" if call.held_out else "others"
            totals.outside_trial += is_outside
            setattr(totals, group, GroupSums(*map(add, getattr(totals, group), added)))
        if len(self.cells) > self._limit:
            self._shrink()

    def _totals(self, cell: Cell) -> CallTotals:
        for index, kept in self._closed.items():
            if cell[index] not in kept:
                cell = _with(cell, index, OTHER)
        if (totals := self.cells.get(cell)) is None:
            totals = self.cells[cell] = CallTotals()
        elif self._aging:  # a live ledger: the cell moves to the end, and reports keep the old one
            totals = self.cells[cell] = replace(self.cells.pop(cell))
        return totals

    def _shrink(self) -> None:
        aging = list(self._aging)
        while len(self.cells) > self._limit * 3 // 4:  # room to spare, so that this is rare
            if aging:
                self._age(aging.pop(0))
                continue
            widths = [len(set(values)) for values in zip(*self.cells, strict=True)]
            index = widths.index(max(widths))
            if index not in self._aging or not self._age(index):
                self._close(index)

    def _age(self, index: int) -> bool:
        """Fold the less recent half of a key's values into one. False if it had none to lose."""
        name = self._aging[index]
        latest = dict.fromkeys(cell[index] for cell in reversed(self.cells))
        values = [value for value in latest if value not in (None, name, OTHER)]
        self._fold(index, {None, OTHER, *values[: (len(values) + 1) // 2]}, name)
        return len(values) > 1

    def _close(self, index: int) -> None:
        costs: defaultdict[str | None, float] = defaultdict(float)
        for cell, totals in self.cells.items():
            costs[cell[index]] += totals.cost_usd
        costs.pop(OTHER, None)
        ranked = sorted(costs, key=costs.__getitem__, reverse=True)
        self._closed[index] = set(ranked[: len(ranked) // 2])
        self._fold(index, self._closed[index], OTHER)

    def _fold(self, index: int, kept: set[str | None], name: str) -> None:
        groups: defaultdict[Cell, list[CallTotals]] = defaultdict(list)
        for cell, totals in self.cells.items():
            groups[cell if cell[index] in kept else _with(cell, index, name)].append(totals)
        self.cells = {
            cell: CallTotals.sum(group) if group[1:] else group[0] for cell, group in groups.items()
        }


def _with(cell: Cell, index: int, value: str) -> Cell:
    return (*cell[:index], value, *cell[index + 1 :])
