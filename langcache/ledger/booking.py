"""Opens a record for a request, and closes it in the ledger."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from langcache.ledger.ledger import Ledger
from langcache.ledger.records import Call
from langcache.planning.context import CallContext
from langcache.planning.rules import TTL_SECONDS
from langcache.planning.usage import Usage
from langcache.providers.base import Dialect, Json
from langcache.providers.failures import status_of

DELEGATED = "run by the provider for"
INHERITED = (
    *("thread", "node", "agent", "source", "run_id", "request_id", "labels"),
    *("mode", "features", "held_out", "trial_unit", "holdout", "assumed"),
)
"""The fields that a delegated model's record takes from the request's."""


def new_call(context: CallContext, provider: str, model: str, now: float) -> Call:
    """Open the record of a request, with what is known before it is sent."""
    origin = context.origin
    unit, held_out, share = origin.trial or (None, None, None)
    return Call(
        at=now,
        kind=context.kind,
        provider=provider,
        model=model,
        thread=origin.thread,
        node=origin.node,
        agent=origin.agent,
        source=origin.source,
        run_id=origin.run_id,
        mode=context.mode,
        held_out=held_out,
        trial_unit=unit,
        holdout=share,
        labels=dict(origin.labels),
        reason=context.reason,
        switched_from=context.switched_from,
        waited_s=context.waited_s,
    )


def price(
    ledger: Ledger, call: Call, usage: Usage | None, error: BaseException | None, price_list: str
) -> list[Call]:
    """Fill in a record. Returns it, and one for each model that the provider ran on its behalf.

    A request that was turned away with an error status used nothing. Any other without usage may
    have been billed, so its cost stays unknown.
    """
    calls = [call]
    if usage:
        context = CallContext(kind=call.kind, reason=f"{DELEGATED} {call.model}")
        for model, used in usage.delegated.items():
            other = new_call(context, call.provider, model, call.at)
            calls.append(replace(other, **{name: getattr(call, name) for name in INHERITED}))
            ledger.price(calls[-1], used, price_list)
        ledger.price(call, usage, price_list)
    elif error and (status_of(error) or 0) >= 400:
        call.input_tokens = call.read_tokens = call.write_tokens = call.output_tokens = 0
        call.cost_usd = call.input_cost_usd = call.uncached_input_cost_usd = 0.0
    return calls


def send_warming(
    ledger: Ledger,
    context: CallContext,
    call: Call,
    dialect: Dialect,
    send: Callable[[], Json],
    now: Callable[[], float],
) -> Usage | None:
    """Send a request of our own, which stock caching would not, and book it even if it fails."""
    reply, failure, call.assumed = dialect.reply(), None, dialect.assumed
    try:
        reply.feed(send())
    except Exception as error:
        call.error, failure = type(error).__name__, error
    call.duration_s, usage = now() - call.at, reply.usage()
    call.request_id = call.request_id or reply.id
    for record in price(ledger, call, usage, failure, dialect.price_list):
        record.stock_input_cost_usd = 0.0
        record.optimize_input_cost_usd = record.append_only_input_cost_usd = record.input_cost_usd
        ledger.add(record, context.origin.observers)
    return usage


def charge(record: Call, usd: float | None) -> Call:
    """Copy a record, for a charge that comes with no tokens."""
    counts = dict.fromkeys(("input_tokens", "read_tokens", "write_tokens", "output_tokens"), 0)
    paid = ("cost_usd", "input_cost_usd", "optimize_input_cost_usd", "append_only_input_cost_usd")
    spared = dict.fromkeys(("uncached_input_cost_usd", "stock_input_cost_usd"), 0.0)
    return replace(record, **counts, **dict.fromkeys(paid, usd), **spared, write_tokens_by_ttl={})


def reported_usage(counts: Mapping[str, Any]) -> Usage:
    """Read LangChain's own `usage_metadata`, for a request that langcache did not see."""
    details = counts.get("input_token_details") or {}
    reads = [count or 0 for name, count in details.items() if name.endswith("cache_read")]
    writes = [
        count or 0
        for name, count in details.items()
        if name.endswith("cache_creation") or name.startswith("ephemeral_")
    ]
    return Usage(
        input=counts["input_tokens"],
        output=counts["output_tokens"],
        read=sum(reads) if reads else None,
        written=sum(writes) if writes else None,
        written_by_ttl={
            seconds: details.get(f"ephemeral_{name}_input_tokens") or 0
            for name, seconds in TTL_SECONDS.items()
        },
    )
