"""The costs that replay can stand by. Those of a call log are the report's own."""

from collections.abc import Sequence
from typing import NamedTuple

from langcache.ledger.figures import POLICIES
from langcache.ledger.records import Call
from langcache.ledger.report import Report, report_of
from langcache.ledger.settings import settings_on
from langcache.providers.prices import Prices
from langcache.replay.baselines import fixed_cost, separate_heads
from langcache.replay.files import Recording
from langcache.replay.forecast import forecast
from langcache.replay.pricing import at_list_prices
from langcache.replay.totals import RUNS, Totals

TOLERANCE = 0.03
"""How far the simulation may be from a log's own figures: the error allowed to stock's estimate."""
NO_ESTIMATES = (
    "Some calls have no estimate of stock's cost, as in logs of langcache 0.1 and for "
    "models with no known price. Other policies cannot be priced from such a log."
)
OVERLAPS = (
    "These prompts overlap in ways that a log does not record, so the floor, the 1-hour "
    "TTL and other prices cannot be simulated."
)
WAS_PINGED = "Keep-alive was on, so its pings and their savings are in what was paid."


class Costs(NamedTuple):
    """Each policy's input cost, or `None` where the files cannot tell, with the reasons why."""

    by_policy: dict[str, float | None]
    pings: int | None
    notes: list[str]


def costs_of(recording: Recording, totals: Totals, *, repriced: bool) -> Costs:
    """Reconcile a recording's simulated `totals` with what its logs say was billed.

    `repriced` says that the simulation used other prices than the recording's own.
    """
    simulated: dict[str, float | None] = {
        "stock_5m": totals.stock_short,
        "stock_1h": totals.stock_long,
        **{name: getattr(totals, name).total for name in RUNS},
        "floor": totals.floor,
    }
    costs = {"uncached": totals.uncached, **simulated}
    if not recording.logs:
        return Costs(costs, totals.keep_alive.pings, [])
    report = report_of(recording.billed)
    stock, optimize = report.estimates["stock"], report.estimates["optimize"]
    as_billed = not repriced and all(each.logged for each in recording.conversations)
    notes: list[str] = []
    if stock is None or optimize is None:
        notes.append(NO_ESTIMATES)
    elif not _is_faithful(recording) or (as_billed and totals.floor > optimize * (1 + 1e-9)):
        notes.append(OVERLAPS)
    if notes:
        costs |= dict.fromkeys(simulated)
    sample = recording.sample.calls()
    if as_billed and report.input_cost_usd is not None:
        costs |= _reported(report, sample)
        if stock is not None and costs["stock_1h"] is not None:
            costs["stock_1h"] = stock + totals.stock_long - totals.stock_short
        if "keep_alive" in settings_on(sample):
            return Costs(costs, None, [*notes, WAS_PINGED])
    return Costs(costs, None if costs["keep_alive"] is None else totals.keep_alive.pings, notes)


def _reported(report: Report, sample: Sequence[Call]) -> dict[str, float | None]:
    """The rows that a log's report has too."""
    stock, optimize, append_only = map(report.estimates.get, POLICIES)
    factors = forecast(sample, Prices())
    return {
        "uncached": report.uncached_input_cost_usd,
        "stock_5m": stock,
        "langcache": optimize,
        **{name: optimize and factor and optimize * factor for name, factor in factors.items()},
        "append_only": append_only,
        "paid": report.input_cost_usd,
    }


def _is_faithful(recording: Recording) -> bool:
    """Whether heads and histories explain what the provider read, and what stock would cost."""
    logged = [each for each in recording.conversations if each.logged]
    if not logged:
        return True
    priced = at_list_prices(logged, Prices(), logged[0].requests[0].at).conversations
    stock = sum(fixed_cost(each, each.ttls[0]) for each in separate_heads(priced))
    own = recording.logged
    explained = own.unexplained_tokens <= TOLERANCE * recording.billed.input_tokens
    return explained and abs(stock - own.stock_usd) <= TOLERANCE * own.stock_usd
