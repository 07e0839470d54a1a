"""Opens a record for a request, and closes it in the ledger."""

from typing import TYPE_CHECKING

from langcache.engine.requests import Origin
from langcache.ledger.records import Call, Kind
from langcache.planning.usage import Usage
from langcache.providers.base import Dialect
from langcache.providers.failures import status_of

if TYPE_CHECKING:
    from langcache.engine.engine import Engine


def new_call(kind: Kind, dialect: Dialect, origin: Origin, now: float) -> Call:
    return Call(
        at=now,
        kind=kind,
        provider=dialect.provider,
        model=dialect.model,
        thread=origin.thread,
        node=origin.node,
        assumed=dialect.assumed,
    )


def book(
    engine: "Engine", dialect: Dialect, call: Call, usage: Usage | None, error: BaseException | None
) -> None:
    """A request that was turned away with an error status used nothing. Any other without usage
    may have been billed, so its cost stays unknown."""
    if usage:
        engine.ledger.price(call, usage, dialect.price_list)
    elif error and (status_of(error) or 0) >= 400:
        call.input_tokens = call.read_tokens = call.write_tokens = call.output_tokens = 0
        call.cost_usd = call.input_cost_usd = call.uncached_input_cost_usd = 0.0
    engine.ledger.add(call)
    for model, used in usage.delegated.items() if usage else ():
        other = new_call(call.kind, dialect, Origin(call.thread, call.node), call.at)
        other.model, other.reason = model, f"run by the provider for {call.model}"
        book(engine, dialect, other, used, None)
