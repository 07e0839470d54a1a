"""The costs that replay can stand by. Those of a call log are the report's own."""

from typing import NamedTuple

from langcache.ledger.report import report_of
from langcache.providers.prices import Prices
from langcache.replay.baselines import fixed_cost, separate_heads
from langcache.replay.files import Recording
from langcache.replay.pricing import at_list_prices
from langcache.replay.totals import Totals

TOLERANCE = 0.03
"""How far the simulation may be from a log's own figures: the error allowed to stock's estimate."""


class Costs(NamedTuple):
    """Each policy's input cost, or `None` where the files cannot tell, with the reasons why."""

    by_policy: dict[str, float | None]
    pings: int | None
    notes: list[str]


def costs_of(recording: Recording, totals: Totals, *, repriced: bool) -> Costs:
    """Reconcile a recording's simulated `totals` with what its logs say was billed.

    `repriced` says that the simulation used other prices than the recording's own.
    """
    costs: dict[str, float | None] = {
        "uncached": totals.uncached,
        "stock_5m": totals.stock_short,
        "stock_1h": totals.stock_long,
        "langcache": totals.langcache.total,
        "keep_alive": totals.keep_alive.total,
        "floor": totals.floor,
    }
    if not recording.logs:
        return Costs(costs, totals.keep_alive.pings, [])
    report = report_of(recording.billed)
    stock, optimize, append_only = map(report.forecast.get, ("stock", "optimize", "append_only"))
    as_billed = not repriced and all(each.logged for each in recording.conversations)
    notes: list[str] = []
    unknown: list[str] = []
    if stock is None or optimize is None:
        unknown += "stock_5m", "stock_1h", "langcache", "keep_alive", "floor"
        notes.append(
            "Some calls have no estimate of stock's cost, as in logs of langcache 0.1 and for "
            "models with no known price. Other policies cannot be priced from such a log."
        )
    elif not _is_faithful(recording) or (as_billed and totals.floor > optimize * (1 + 1e-9)):
        unknown += "stock_5m", "stock_1h", "langcache", "floor", *["keep_alive"] * (not as_billed)
        notes.append(
            "These prompts overlap in ways that a log does not record, so the floor, the 1-hour "
            "TTL and other prices cannot be simulated."
        )
    costs |= dict.fromkeys(unknown)
    if as_billed and report.input_cost_usd is not None:
        costs |= {"uncached": report.uncached_input_cost_usd, "stock_5m": stock}
        costs |= {"langcache": optimize, "append_only": append_only, "paid": report.input_cost_usd}
        if stock is not None and costs["stock_1h"] is not None:
            costs["stock_1h"] = stock + totals.stock_long - totals.stock_short
        if recording.pinged:
            costs["keep_alive"] = None
            notes.append("Keep-alive was on, so its pings and their savings are in what was paid.")
        elif optimize is not None and costs["keep_alive"] is not None:
            costs["keep_alive"] = optimize + totals.keep_alive.total - totals.langcache.total
    return Costs(costs, None if costs["keep_alive"] is None else totals.keep_alive.pings, notes)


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
