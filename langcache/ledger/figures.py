"""The figures of a report: what was paid, what else it could have cost, and who spent it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self

from langcache.diagnosis.misses import Cause
from langcache.ledger import settings
from langcache.ledger.labels import Cell, as_value, value_reader
from langcache.ledger.losses import Misses
from langcache.ledger.records import Call
from langcache.ledger.settings import (
    PARTS,
    Comparison,
    Factors,
    Replayer,
)
from langcache.ledger.totals import OTHER, CallTotals
from langcache.ledger.trial import Trial, compare
from langcache.warn_once import WarnOnce

POLICIES = ("stock", "optimize", "append_only")
"""Those for which each record has an estimate."""
SHOWN_SAVINGS = 3
UNAVOIDABLE = (Cause.COMPACTED, Cause.PROVIDER_MISS)
"""The price of a larger saving, and what no change of the application's would prevent."""
NO_ESTIMATE = "Calls with no estimate"

_notices = WarnOnce()


class Saving(NamedTuple):
    """A change, and an estimate of how much less than was paid the input would have cost."""

    usd: float
    change: str


class Figures:
    """A snapshot of the ledger. A sum in dollars is `None` if no call in it has a known price."""

    def __init__(
        self,
        calls: Iterable[Call],
        cells: Mapping[Cell, CallTotals],
        keys: Sequence[str] = (),
        *,
        replayer: Replayer | None = None,
        holdout: float | None = None,
    ) -> None:
        self.calls = list(calls)
        """The latest records, oldest first. The totals also cover earlier ones."""
        self.keys = keys
        """What `where` and `by` take."""
        self.holdout = holdout
        """The share of conversations that is held out, if any is."""
        self.sample = self.calls
        """The records from which settings are read and replayed."""
        self._cells, self._replayer = cells, replayer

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
        return self.estimates["stock"]

    @property
    def saved_vs_stock_usd(self) -> float | None:
        """An estimate of the saving against stock caching, net of what our summaries cost."""
        stock, totals = self.stock_input_cost_usd, self.totals
        return None if stock is None else stock - totals.input_cost_usd - totals.summary_output_usd

    @property
    def trial(self) -> Trial | None:
        """What held-out conversations cost beside the others, or `None` without a holdout."""
        if not self.holdout:
            return None
        return compare(self.totals.held_out, self.totals.others, self.holdout)

    @property
    def forecast(self) -> dict[str, float | None]:
        """The estimated input cost under each policy, or `None` unless every call has one.

        Keep-alive and compaction are replayed on first use, which can take a second or two.
        """
        forecast = self.estimates
        for name in PARTS:
            usd = forecast["optimize"]
            forecast[name] = usd * factor if usd and (factor := self._factors.get(name)) else None
        return forecast

    @property
    def estimates(self) -> dict[str, float | None]:
        """The part of `forecast` that is summed from the records, and needs no replay."""
        whole = {name: each.estimate_usd for name, each in self.comparisons.items() if each.whole}
        return {policy: whole.get(policy) for policy in POLICIES}

    @property
    def comparisons(self) -> dict[str, Comparison]:
        """What was paid beside each policy's estimate, over the calls that have one."""
        found = {}
        for policy in POLICIES if self.input_cost_usd is not None else ():
            estimate = getattr(self.totals, f"{policy}_usd")
            left_out = getattr(self.totals, f"without_{policy}_usd")
            # Policies differ most on the turns that were left out, so the rest would mislead.
            if not left_out or (estimate and not self.totals.unseen_turns):
                paid = self.totals.input_cost_usd - left_out
                found[policy] = Comparison(paid, estimate, whole=not left_out)
        return found

    @cached_property
    def misses(self) -> Misses:
        return Misses(self.calls)

    @cached_property
    def remarks(self) -> Counter[str]:
        return Counter(remark for call in self.calls for remark in remarks_on(call))

    @cached_property
    def options(self) -> settings.Options:
        """The settings that are off, by whether they would lower the bill."""
        return settings.options(self.comparisons, self._factors, settings.settings_on(self.sample))

    @property
    def savings(self) -> list[Saving]:
        """The changes that would have saved most, largest first. They overlap, so do not add."""
        found = [
            Saving(each.paid_usd - each.estimate_usd, f"Use {self.options.code(name)}.")
            for name, each in self.options.gains.items()
        ]
        # A replay weighs a longer life for every entry, and a miss only for its own.
        passed_over = (*UNAVOIDABLE, Cause.EXPIRED) if self._factors else UNAVOIDABLE
        for group, losses in self.misses.ranked():
            if losses.saving_usd > 0 and group.cause not in passed_over:
                fix = self.options.without_useless(losses.latest.fix)
                found.append(Saving(losses.saving_usd, f"{fix} Miss: {group}.".strip()))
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

    def where(self, /, **values: object) -> Self:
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
        return type(self)(calls, cells, self.keys, replayer=self._replayer, holdout=self.holdout)

    def by(self, key: str) -> dict[str | None, Self]:
        """One report for each value of a built-in key or a label. None of them is replayed."""
        index, read = self._index(key), value_reader(key)
        calls: defaultdict[str | None, list[Call]] = defaultdict(list)
        cells: defaultdict[str | None, dict[Cell, CallTotals]] = defaultdict(dict)
        for call in self.calls:
            calls[read(call)].append(call)
        for cell, totals in self._cells.items():
            cells[cell[index]][cell] = totals
        return {
            value: type(self)(calls[value], group, self.keys, holdout=self.holdout)
            for value, group in cells.items()
        }

    def closed_keys(self) -> list[str]:
        """List the keys that had too many values to keep apart."""
        columns = zip(self.keys, zip(*self._cells, strict=True), strict=False)
        return [key for key, values in columns if OTHER in values]

    def __getstate__(self) -> dict[str, object]:
        """A pickle takes the replay's result, since the function that gives it may not pickle."""
        return vars(self) | {"_factors": self._factors, "_replayer": None}

    @cached_property
    def _factors(self) -> Factors:
        try:
            if self._replayer and "optimize" in self.comparisons:
                return self._replayer(self.sample)
        except Exception as error:
            _notices.fault("forecasting keep-alive and compaction", error)
        return {}

    def _known(self, usd: float) -> float | None:
        return None if self.totals.unpriced and not self.totals.priced else usd

    def _index(self, key: str) -> int:
        if key not in self.keys:
            raise ValueError(
                f"Cannot narrow or group by {key!r}; choose from {', '.join(self.keys)}, "
                "or name it in LangCache(labels=[...])."
            )
        return self.keys.index(key)


def remarks_on(call: Call) -> Iterator[str]:
    """Give the notes in which a record is to be counted, for the reasons that it states."""
    if call.no_estimate:
        lacking = [each for each in POLICIES if getattr(call, f"{each}_input_cost_usd") is None]
        yield f"{NO_ESTIMATE} for {' or '.join(lacking)} ({call.no_estimate.rstrip('.')})"
    if call.rebuilt:
        yield f"Changes that append_only left in place, since {call.rebuilt}"
