"""Records as the ledger makes them, at $2 for a million input tokens."""

from pathlib import Path

from langcache.diagnosis.misses import Cause, Miss
from langcache.ledger.ledger import Ledger
from langcache.ledger.log import CallLog
from langcache.ledger.records import Call
from langcache.providers.prices import Prices
from langcache.warn_once import WarnOnce

FORMAT_1 = Path(__file__).with_name("format_1.jsonl")  # written by release 0.1.0
FORMAT_2 = FORMAT_1.with_name("format_2.jsonl")  # by release 0.2.0
START = 1_800_000_000.0
INPUT, READ, WRITE, OUTPUT = 2e-6, 0.1e-6, 2.5e-6, 10e-6


def record(at=0.0, *, read=0, written=0, plain=0, cause=None, **fields):
    tokens = read + written + plain
    spent = read * READ + written * WRITE + plain * INPUT
    values = {
        "provider": "anthropic",
        "model": "claude-sonnet-5-5",
        "input_tokens": tokens,
        "read_tokens": read,
        "write_tokens": written,
        "output_tokens": 100,
        "cost_usd": spent + 100 * OUTPUT,
        "input_cost_usd": spent,
        "uncached_input_cost_usd": tokens * INPUT,
    }
    if cause:
        lost = 0 if cause == "cold" else written
        values["miss"] = Miss(
            cause=Cause(cause),
            lost_tokens=lost,
            lost_usd=lost * (WRITE - READ),
            fix=f"The fix for {cause}.",
        )
    return Call(at=START + at, **values | fields)


def warm(at=0.0, **fields):
    return record(at, read=9000, written=1000, **fields)


def broken(at=0.0, **fields):
    return record(at, written=10_000, cause="system_changed", **fields)


def observed(at=0.0, **fields):
    """A miss that cost $0.025, as on stock, and that the other policies would have eased."""
    estimates = {
        "stock_input_cost_usd": 0.025,
        "optimize_input_cost_usd": 0.02,
        "append_only_input_cost_usd": 0.005,
    }
    return broken(at, **{"mode": "observe", **estimates, **fields})


def unpriced(at=0.0, **fields):
    unknown = ("cost_usd", "input_cost_usd", "uncached_input_cost_usd")
    return record(
        at, plain=500, read_tokens=None, write_tokens=None, **dict.fromkeys(unknown), **fields
    )


def in_trial(unit, held_out, usd, at=0.0, share=0.5, **fields):
    group = {"trial_unit": str(unit), "held_out": held_out, "holdout": share}
    return warm(at, **{"cost_usd": usd, "mode": "optimize", **group, **fields})


def new_ledger(sinks=None, labels=(), **options):
    return Ledger(Prices(), sinks or {}, WarnOnce(), labels, **options)


def report_of(calls, labels=(), **options):
    books = new_ledger(labels=labels, **options)
    for call in calls:
        books.add(call)
    return books.report()


def write_log(path, calls):
    log = CallLog(path)
    for call in calls:
        log(call)
    return path
