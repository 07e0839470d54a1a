"""The report, which puts its figures into sentences and rows for the terminal and the page."""

from collections.abc import Iterator, Sequence

from langcache.ledger import table
from langcache.ledger.figures import NO_ESTIMATE, Figures
from langcache.ledger.settings import (
    BOTH,
    NEGLIGIBLE,
    PARTS,
    SETTINGS,
)
from langcache.ledger.table import Row, as_text, counted, difference, dollars, paragraphs, percent
from langcache.ledger.totals import OTHER, CallTotals

SHOWN_MISSES = 5
NOTHING_SEEN = (
    "No call to a chat model has reached langcache, which does not count embeddings, rerankers or "
    "direct calls to an SDK. If a chat model was called, the handler was lost on the way: "
    "bind_tools() and with_structured_output() drop what with_config() attached, and a bare "
    "thread drops the context. cache.wrap(model) and cache.install() survive both."
)
OUTSIDE_TRIAL = (
    "Calls outside the trial, since their conversation was under way, could not be told apart "
    "without a thread_id, or was not in mode optimize"
)
COLUMNS = ("calls", "input\ntokens", "hit\nrate", "cost", "saved vs\nno cache", "saved vs\nstock*")
TRIAL_COLUMNS = ("trial", "conversations", "cost of each")


class Report(Figures):
    """A snapshot of the ledger, which prints as a report."""

    def __str__(self) -> str:
        if not self.totals.calls:
            return paragraphs([NOTHING_SEEN])
        return as_words(self, [as_text(("model", *COLUMNS), model_rows(self))], SHOWN_MISSES)

    __repr__ = __str__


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
