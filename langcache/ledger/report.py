"""The report: what was paid, what else it could have cost, and who spent it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from langcache.diagnosis.misses import Cause
from langcache.ledger.labels import Cell, as_value, value_reader
from langcache.ledger.losses import Misses
from langcache.ledger.records import Call
from langcache.ledger.table import Row, as_text, difference, dollars, listing, paragraphs, percent
from langcache.ledger.totals import OTHER, CallTotals

POLICIES = ("stock", "optimize", "append_only")
SETTINGS = {
    "optimize": 'Run all calls in mode "optimize".',
    "append_only": 'Set append_only=True, in mode "optimize".',
}
SHOWN_SAVINGS = 3
UNAVOIDABLE = (Cause.COMPACTED, Cause.PROVIDER_MISS)
"""The price of a larger saving, and what no change of the application's would prevent."""
NEGLIGIBLE = 0.02
"""A forecast this close to the bill is within its own error, so it is no reason for a change."""
NOTHING_SEEN = (
    "No model call has reached langcache. If one was made, the handler was lost on the way: "
    "bind_tools() and with_structured_output() drop what with_config() attached, and a bare "
    "thread drops the context. cache.wrap(model) and cache.install() survive both."
)
COLUMNS = ("calls", "input\ntokens", "hit\nrate", "cost", "saved vs\nno cache", "saved vs\nstock*")
DECISION_COLUMNS = ("input", "cost", "against paid")
POLICY_NAMES = {"stock": "stock caching*", "optimize": "optimize*", "append_only": "append_only*"}
SAVINGS_TITLE = "Changes that would save most*, against what was paid"


class Comparison(NamedTuple):
    """What some calls' input cost, beside an estimate for the same calls under a policy."""

    paid_usd: float
    estimate_usd: float
    whole: bool
    """They are all of the report's priced calls."""


class Saving(NamedTuple):
    """A change, and an estimate of how much less than was paid the input would have cost."""

    usd: float
    change: str


class Report:
    """A snapshot of the ledger. A sum in dollars is `None` if no call in it has a known price."""

    def __init__(
        self, calls: Iterable[Call], cells: Mapping[Cell, CallTotals], keys: Sequence[str] = ()
    ) -> None:
        self.calls = list(calls)
        """The latest records, oldest first. The totals also cover earlier ones."""
        self.keys = keys
        """What `where` and `by` take."""
        self._cells = cells

    @cached_property
    def totals(self) -> CallTotals:
        return CallTotals.sum(self._cells.values())

    @property
    def cost_usd(self) -> float | None:
        return self._known(self.totals.cost_usd)

    @property
    def input_cost_usd(self) -> float | None:
        return self._known(self.totals.input_cost_usd)

    @property
    def uncached_input_cost_usd(self) -> float | None:
        return self._known(self.totals.uncached_input_cost_usd)

    @property
    def saved_usd(self) -> float | None:
        """The saving against no caching, net of write premiums, pings and storage."""
        return self._known(self.totals.uncached_input_cost_usd - self.totals.input_cost_usd)

    @property
    def stock_input_cost_usd(self) -> float | None:
        """An estimate of what the input would have cost with stock caching."""
        return self.forecast["stock"]

    @property
    def saved_vs_stock_usd(self) -> float | None:
        """An estimate of the saving against stock caching."""
        stock = self.stock_input_cost_usd
        return None if stock is None else stock - self.totals.input_cost_usd

    @property
    def forecast(self) -> dict[str, float | None]:
        """The estimated input cost under each policy, or `None` unless every call has one."""
        whole = {name: each.estimate_usd for name, each in self.comparisons.items() if each.whole}
        return {policy: whole.get(policy) for policy in POLICIES}

    @property
    def comparisons(self) -> dict[str, Comparison]:
        """What was paid beside each policy's estimate, over the calls that have one."""
        found = {}
        for policy in POLICIES if self.input_cost_usd is not None else ():
            estimate = getattr(self.totals, f"{policy}_usd")
            left_out = getattr(self.totals, f"without_{policy}_usd")
            if estimate or not left_out:
                paid = self.totals.input_cost_usd - left_out
                found[policy] = Comparison(paid, estimate, whole=not left_out)
        return found

    @cached_property
    def misses(self) -> Misses:
        return Misses(self.calls)

    @property
    def savings(self) -> list[Saving]:
        """The changes that would have saved most, largest first. They overlap, so do not add."""
        found, best = [], 0.0
        for policy, change in SETTINGS.items():
            if each := self.comparisons.get(policy):
                usd = each.paid_usd - each.estimate_usd
                if usd - best > NEGLIGIBLE * each.paid_usd:
                    found.append(Saving(usd, change))
                    best = usd
        for group, losses in self.misses.ranked():
            if losses.saving_usd > 0 and group.cause not in UNAVOIDABLE:
                found.append(
                    Saving(losses.saving_usd, f"{losses.latest.fix} Miss: {group}.".strip())
                )
        return sorted(found, reverse=True)[:SHOWN_SAVINGS]

    @property
    def hit_rate(self) -> float | None:
        """The share of input tokens read from a cache, where the provider reports reads."""
        if self.totals.readable_tokens:
            return self.totals.hit_tokens / self.totals.readable_tokens
        return None if self.totals.calls else 0.0

    @property
    def effective_input_price(self) -> float | None:
        """Dollars paid for a million input tokens."""
        tokens = self.totals.priced_tokens
        return self.totals.input_cost_usd / tokens * 1e6 if tokens else None

    def where(self, /, **values: object) -> "Report":
        """Narrow to one value of each key given: a built-in one, such as `thread`, or a label."""
        calls, cells = self.calls, self._cells
        for key, given in values.items():
            index, read = self._index(key), value_reader(key)
            value = given if given is None else str(given) if key == "thread" else as_value(given)
            calls = [call for call in calls if read(call) == value]
            folded = next((cell for cell in cells if cell[index] == OTHER), None)
            cells = {cell: totals for cell, totals in cells.items() if cell[index] == value}
            if folded and not cells:  # its spend may be among the others, so it is not zero
                cells = {folded: CallTotals(calls=len(calls), unpriced=max(1, len(calls)))}
        return Report(calls, cells, self.keys)

    def by(self, key: str) -> "dict[str | None, Report]":
        """One report for each value of a built-in key or a label."""
        index, read = self._index(key), value_reader(key)
        calls: defaultdict[str | None, list[Call]] = defaultdict(list)
        cells: defaultdict[str | None, dict[Cell, CallTotals]] = defaultdict(dict)
        for call in self.calls:
            calls[read(call)].append(call)
        for cell, totals in self._cells.items():
            cells[cell[index]][cell] = totals
        return {value: Report(calls[value], group, self.keys) for value, group in cells.items()}

    def closed_keys(self) -> list[str]:
        """List the keys that had too many values to keep apart."""
        columns = zip(self.keys, zip(*self._cells, strict=True), strict=False)
        return [key for key, values in columns if OTHER in values]

    def __str__(self) -> str:
        if not self.totals.calls:
            return paragraphs([NOTHING_SEEN])
        models = as_text(("model", *COLUMNS), model_rows(self))
        return "\n\n".join([decision(self), models, paragraphs(notes(self))])

    __repr__ = __str__

    def _known(self, usd: float) -> float | None:
        return None if self.totals.unpriced and not self.totals.priced else usd

    def _index(self, key: str) -> int:
        if key not in self.keys:
            raise ValueError(
                f"Cannot narrow or group by {key!r}; choose from {', '.join(self.keys)}, "
                "or name it in LangCache(labels=[...])."
            )
        return self.keys.index(key)


def report_of(totals: CallTotals) -> Report:
    """Make a report of sums alone, with no records or keys."""
    return Report((), {(): totals})


def decision(report: Report) -> str:
    """Describe what was paid, what else the input could have cost, and what to change."""
    parts = [as_text(DECISION_COLUMNS, decision_rows(report))]
    if savings := report.savings:
        parts.append(listing(SAVINGS_TITLE, [(dollars(usd), change) for usd, change in savings]))
    return "\n\n".join(parts)


def decision_rows(report: Report) -> list[list[str]]:
    """Lay out what the input cost, and then what it would have under each policy."""
    paid, uncached = report.input_cost_usd, report.uncached_input_cost_usd
    modes = sorted(filter(None, report.by("mode")))
    rows = [
        ["paid" + (f", in {' and '.join(modes)}" if modes else ""), dollars(paid), ""],
        ["no caching", dollars(uncached), difference(uncached, paid)],
    ]
    comparisons = report.comparisons
    for policy, name in POLICY_NAMES.items():
        if (each := comparisons.get(policy)) is None:
            rows.append([name, "unknown", ""])
            continue
        if not each.whole:
            name += f", only for calls that cost {dollars(each.paid_usd)}"
        change = difference(each.estimate_usd, each.paid_usd)
        rows.append([name, dollars(each.estimate_usd), change])
    return rows


def model_rows(report: Report) -> list[Row]:
    """Lay out the figures of each model and kind of call, and any total."""
    rows: list[Row] = [
        [model if kind == "call" else f"{model} ({kind})", *figures(part)]
        for model, group in report.by("model").items()
        for kind, part in group.by("kind").items()
    ]
    return [*rows, ["total", *figures(report)]] if rows[1:] else rows


def figures(report: Report) -> list[str]:
    """Format a report's figures for `COLUMNS`."""
    totals = report.totals
    tokens = totals.input_tokens
    return [
        f"{totals.calls:,}",
        f"{tokens:,}" if tokens < 10**6 else f"{tokens / 10**6:,.{int(tokens < 10**9)}f}M",
        percent(report.hit_rate),
        dollars(report.cost_usd)
        + "+" * bool(totals.priced and totals.incomplete + totals.unpriced),
        dollars(report.saved_usd),
        dollars(report.saved_vs_stock_usd),
    ]


def notes(report: Report) -> Iterator[str]:
    """Say what a report's figures estimate or leave out."""
    totals = report.totals
    yield "* An estimate for the same requests. Stock caching is LangChain's middleware."
    if totals.priced and None in map(report.forecast.get, POLICIES):
        yield (
            "Some calls carry no estimate, such as those in logs of format 1. "
            "Each comparison leaves them out of both its sides."
        )
    for count, note in (
        (totals.failed, "Failed attempts"),
        (totals.repaired, "Calls that were repaired (see each record's `repaired`)"),
        (totals.unpriced, "+ Calls of unknown cost, left out of the sums (see prices=)"),
        (totals.incomplete, "+ Calls whose cost is incomplete (see each record's `incomplete`)"),
        (totals.without_write_count, "Calls whose provider reports no writes, only reads"),
        (totals.assumed, "Calls to an unknown host, at assumed list prices (see prices=)"),
    ):
        if count:
            yield f"{note}: {count:,}."
    for reason, count in Counter(filter(None, (call.rebuilt for call in report.calls))).items():
        yield f"Changes that append_only left in place, since {reason}: {count:,}."
    if closed := report.closed_keys():
        yield f"Too many values of {', '.join(closed)} to keep apart: some count as {OTHER}."
    if 0 < len(report.calls) < totals.calls:
        yield f"Misses are counted in the latest {len(report.calls):,} calls only."
