"""The report: what was paid, what else it could have cost, and who spent it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from langcache.diagnosis.misses import Cause
from langcache.ledger import settings, table
from langcache.ledger.labels import Cell, as_value, value_reader
from langcache.ledger.losses import Misses
from langcache.ledger.records import Call
from langcache.ledger.settings import (
    BOTH,
    NEGLIGIBLE,
    PARTS,
    SETTINGS,
    Comparison,
    Factors,
    Replayer,
)
from langcache.ledger.table import Row, as_text, counted, difference, dollars, paragraphs, percent
from langcache.ledger.totals import OTHER, CallTotals
from langcache.ledger.trial import Trial, compare
from langcache.warn_once import WarnOnce

POLICIES = ("stock", "optimize", "append_only")
"""Those for which each record has an estimate."""
SHOWN_SAVINGS, SHOWN_MISSES = 3, 5
UNAVOIDABLE = (Cause.COMPACTED, Cause.PROVIDER_MISS)
"""The price of a larger saving, and what no change of the application's would prevent."""
NOTHING_SEEN = (
    "No call to a chat model has reached langcache, which does not count embeddings, rerankers or "
    "direct calls to an SDK. If a chat model was called, the handler was lost on the way: "
    "bind_tools() and with_structured_output() drop what with_config() attached, and a bare "
    "thread drops the context. cache.wrap(model) and cache.install() survive both."
)
NO_ESTIMATE = "Calls with no estimate"
OUTSIDE_TRIAL = (
    "Calls outside the trial, since their conversation was under way, could not be told apart "
    "without a thread_id, or was not in mode optimize"
)
COLUMNS = ("calls", "input\ntokens", "hit\nrate", "cost", "saved vs\nno cache", "saved vs\nstock*")
TRIAL_COLUMNS = ("trial", "conversations", "cost of each")

_notices = WarnOnce()


class Saving(NamedTuple):
    """A change, and an estimate of how much less than was paid the input would have cost."""

    usd: float
    change: str


class Report:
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
        return Report(calls, cells, self.keys, replayer=self._replayer, holdout=self.holdout)

    def by(self, key: str) -> "dict[str | None, Report]":
        """One report for each value of a built-in key or a label. None of them is replayed."""
        index, read = self._index(key), value_reader(key)
        calls: defaultdict[str | None, list[Call]] = defaultdict(list)
        cells: defaultdict[str | None, dict[Cell, CallTotals]] = defaultdict(dict)
        for call in self.calls:
            calls[read(call)].append(call)
        for cell, totals in self._cells.items():
            cells[cell[index]][cell] = totals
        return {
            value: Report(calls[value], group, self.keys, holdout=self.holdout)
            for value, group in cells.items()
        }

    def closed_keys(self) -> list[str]:
        """List the keys that had too many values to keep apart."""
        columns = zip(self.keys, zip(*self._cells, strict=True), strict=False)
        return [key for key, values in columns if OTHER in values]

    def __str__(self) -> str:
        if not self.totals.calls:
            return paragraphs([NOTHING_SEEN])
        return as_words(self, [as_text(("model", *COLUMNS), model_rows(self))], SHOWN_MISSES)

    __repr__ = __str__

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


def report_of(totals: CallTotals) -> Report:
    """Make a report of sums alone, with no records or keys."""
    return Report((), {(): totals})


def as_words(report: Report, tables: Sequence[str], shown_misses: int) -> str:
    """Lay out what was paid and saved, where it was lost, the `tables`, and what to try next."""
    parts: list[str] = []
    if trial := report.trial:
        parts.append(paragraphs(trial.findings()))
        if rows := trial.rows():
            parts.append(as_text(TRIAL_COLUMNS, rows))
    bills = [(name, dollars(usd), change) for name, usd, change in bill_rows(report)]
    parts += paragraphs([outcome(report)]), as_text(("input", "cost", "against paid"), bills)
    parts.append(paragraphs(effects(report)))
    misses = [
        (dollars(losses.lost_usd), f"{counted(losses.misses, 'miss')}: {group}. {fix}")
        for group, losses in report.misses.costly()
        for fix in [report.options.without_useless(losses.latest.fix)]
    ]
    if rest := misses[shown_misses:]:
        misses[shown_misses:] = [("", f"{len(rest):,} more cost less.")]
    if misses:
        parts.append(table.listing("Misses, costliest first, against reading the cache", misses))
    advice, *code = next_step(report)
    parts += *tables, paragraphs(notes(report)), "\n".join([paragraphs([advice]), *code])
    return "\n\n".join(filter(None, parts))


def outcome(report: Report) -> str:
    """Say what was paid, and what was saved against stock caching."""
    paid, saved = report.input_cost_usd, report.saved_vs_stock_usd
    if paid is None:
        return "What was paid is unknown."
    words = f"Paid {dollars(report.cost_usd)}, of which {dollars(paid)} for input"
    if saved is None:
        return f"{words}."
    if not round(saved, 4):
        return f"{words}: the same as stock caching*."
    return f"{words}: {dollars(abs(saved))} {'less' if saved > 0 else 'more'} than stock caching*."


def bill_rows(report: Report) -> Iterator[tuple[str, float | None, str]]:
    """Give what the input cost, and then each other bill that differs, with the difference."""
    paid, uncached = report.input_cost_usd, report.uncached_input_cost_usd
    modes = sorted(filter(None, report.by("mode")))
    yield "paid" + (f", in {' and '.join(modes)}" if modes else ""), paid, ""
    if paid is None:
        return
    if summaries := report.totals.summary_output_usd:
        yield "and for summaries' output", summaries, ""
    if uncached != paid:
        yield "no caching", uncached, difference(uncached, paid + summaries)
    shown = {}
    if (stock := report.comparisons.get("stock")) is None:
        yield "stock caching*", None, ""
    elif round(stock.estimate_usd - stock.paid_usd - summaries, 4):
        shown["stock caching"] = stock
    defaults = report.options.useless.get("optimize")
    if defaults and defaults.estimate_usd > (1 + NEGLIGIBLE) * defaults.paid_usd:
        shown["optimize"] = defaults  # a loss is not to be passed over as no gain
    for name, each in (shown | report.options.gains).items():
        part = "" if each.whole else f", only for calls that cost {dollars(each.paid_usd)}"
        change = difference(each.estimate_usd, each.paid_usd + summaries * (each is stock))
        yield f"{name.replace('_and_', ' and ')}*{part}", each.estimate_usd, change


def effects(report: Report) -> Iterator[str]:
    """Say what each setting that would help changes for the model, and which would not help."""
    gains, useless = report.options
    explained = {*gains, *(PARTS if BOTH in gains else ())} - {BOTH}
    yield from (f"{name}: {each.effect}" for name, each in SETTINGS.items() if name in explained)
    if names := [name for name in useless if name not in (BOTH, *explained)]:
        yield f"No gain is forecast from: {', '.join(names)}."


def next_step(report: Report) -> list[str]:
    """Give the line of code to try first, after a sentence about it, or say that there is none."""
    options = report.options
    if name := options.first():
        each = options.gains[name]
        saved = 1 - each.estimate_usd / each.paid_usd
        words = f"Try this first, with your other settings, to save about {saved:.0%} on input*:"
        return [words, options.code(name)]
    for usd, change in report.savings[:1]:
        if usd > NEGLIGIBLE * report.totals.input_cost_usd:
            return [f"Try this first, to save about {dollars(usd)}*: {change}"]
    if unknown := [
        name for name, usd in report.forecast.items() if usd is None and name in SETTINGS
    ]:
        return [f"No further setting is known to help. Not forecast: {', '.join(unknown)}."]
    return ["Nothing to change: no further setting is forecast to lower this bill."]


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
        "~" * bool(totals.estimated)
        + dollars(report.cost_usd)
        + "+" * bool(totals.priced and totals.incomplete + totals.unpriced),
        dollars(report.saved_usd),
        dollars(report.saved_vs_stock_usd),
    ]


def notes(report: Report) -> Iterator[str]:
    """Say what a report's figures estimate or leave out."""
    totals = report.totals
    yield "* An estimate for the same requests. Stock caching is LangChain's middleware."
    is_explained = any(NO_ESTIMATE in each for each in report.remarks)
    if totals.priced and None in report.estimates.values() and not is_explained:
        yield "Some calls carry no estimate, as in logs of format 1. Comparisons leave them out."
    for count, note in (
        (totals.outside_trial if report.holdout else 0, OUTSIDE_TRIAL),
        (totals.failed, "Failed attempts"),
        (totals.repaired, "Calls that were repaired (see each record's `repaired`)"),
        (totals.estimated, "~ Calls whose input is an estimate, such as streams that were stopped"),
        (totals.uncounted, "+ Calls whose token counts never came, left out of the sums"),
        (totals.unpriced - totals.uncounted, "+ Calls with no price, left out (see prices=)"),
        (totals.incomplete, "+ Calls whose cost is incomplete (see each record's `incomplete`)"),
        (totals.without_write_count, "Calls whose provider reports no writes, only reads"),
        (totals.assumed, "Calls to an unknown host, at assumed list prices (see prices=)"),
    ):
        if count:
            yield f"{note}: {count:,}."
    for remark, count in report.remarks.most_common():
        yield f"{remark}: {count:,}."
    if closed := report.closed_keys():
        yield f"Too many values of {', '.join(closed)} to keep apart: some count as {OTHER}."
    if 0 < len(report.calls) < totals.calls:
        yield f"Misses are counted in the latest {len(report.calls):,} calls only."


def remarks_on(call: Call) -> Iterator[str]:
    """Give the notes in which a record is to be counted, for the reasons that it states."""
    if call.no_estimate:
        lacking = [each for each in POLICIES if getattr(call, f"{each}_input_cost_usd") is None]
        yield f"{NO_ESTIMATE} for {' or '.join(lacking)} ({call.no_estimate.rstrip('.')})"
    if call.rebuilt:
        yield f"Changes that append_only left in place, since {call.rebuilt}"
