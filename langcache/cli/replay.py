"""`langcache replay`: what recorded traffic would cost under each cache policy."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from langcache.cli.inputs import FILE, distinct, explaining_bad_files, progress

if TYPE_CHECKING:
    from langcache.replay.costs import Costs
    from langcache.replay.files import Recording
    from langcache.replay.pricing import Priced

ASSUMED_READ = 0.1
"""The read price of most Claude models, as a share of the input price."""
COMPACTION = (
    'Compaction is early="auto", with its summaries\' output and an allowance for reading again.\n'
    "The model sees a summary in place of older turns, and task success is not measured."
)


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=FILE)
@click.option("--model", metavar="[PROVIDER:]NAME", help="Price all traffic as this model.")
@click.option(
    "--read-price",
    type=float,
    help="Count in plain input tokens, with Claude's write prices and this read price (0 to 1).",
)
@click.option("--json", "as_json", is_flag=True, help="Print the totals as JSON.")
def replay(
    files: Sequence[Path], model: str | None, read_price: float | None, as_json: bool
) -> None:
    """Simulate the input bill of call logs or timing traces, with keep-alive and compaction."""
    from langcache.replay import totals
    from langcache.replay.costs import costs_of

    if model and read_price is not None:
        raise click.UsageError("Give --model or --read-price, not both.")
    if read_price is not None and not 0 <= read_price <= 1:
        raise click.BadParameter("must be from 0 to 1, such as 0.1.", param_hint="--read-price")
    recording = _read(files)
    priced = _price(recording, model, read_price)
    requests = sum(len(each.requests) for each in priced.conversations)
    with progress("Replaying", len(totals.RUNS)) as advance:
        result = totals.replay(priced.conversations, advance)
    costs = costs_of(recording, result, repriced=bool(model) or priced.read_price is not None)
    (_print_json if as_json else _print_table)(costs, priced, requests)
    for note in costs.notes:
        click.echo(note, err=as_json)


def _read(files: Sequence[Path]) -> "Recording":
    from langcache.ledger.reports.text import skipped
    from langcache.ledger.table import printable
    from langcache.replay.files import read_recording

    with explaining_bad_files():
        recording = read_recording(*distinct(files))
    for warning in skipped(recording.logs):
        click.echo(printable(warning), err=True)
    if not recording.conversations:
        raise click.ClickException("There are no requests to replay.")
    return recording


def _price(recording: "Recording", model: str | None, read_price: float | None) -> "Priced":
    from langcache.providers.named import unpriced
    from langcache.providers.prices import Prices
    from langcache.replay.pricing import at_list_prices, at_read_price

    if read_price is not None:
        return at_read_price(recording.conversations, read_price)
    priced = at_list_prices(recording.conversations, Prices(), time.time(), model)
    if not priced.conversations:
        if model:
            raise click.ClickException(f"{unpriced(model)} Or set --read-price.")
        click.echo("No model here has a known price. Set --model or --read-price.", err=True)
        return at_read_price(recording.conversations, ASSUMED_READ)
    for name, count in priced.left_out.most_common():
        click.echo(f"No price is known for {name!r}. Conversations left out: {count:,}.", err=True)
    return priced


def _print_json(costs: "Costs", priced: "Priced", requests: int) -> None:
    summary = {
        "unit": "usd" if priced.read_price is None else "input_tokens",
        "conversations": len(priced.conversations),
        "requests": requests,
        "pings": costs.pings,
    }
    click.echo(json.dumps(summary | costs.by_policy))


def _print_table(costs: "Costs", priced: "Priced", requests: int) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    known = {name: cost for name, cost in costs.by_policy.items() if cost is not None}
    floor = known.get("floor")

    def money(cost: float) -> str:
        if priced.read_price is not None:
            return f"{cost:,.0f}"
        return f"${cost:,.{2 if min(known.values()) >= 1 else 4}f}"

    unit = "at list prices"
    if priced.read_price is not None:
        unit = f"in plain input tokens, with reads at {priced.read_price:g}"
    click.echo(f"Conversations: {len(priced.conversations):,}. Requests: {requests:,}.")
    click.echo(f"Simulated input cost, {unit}:\n")
    labels = {name: name.replace("_", " ") for name in known} | {
        "keep_alive": "langcache with keep-alive",
        "compaction": "langcache with compaction",
        "keep_alive_and_compaction": "langcache with both",
        "append_only": "langcache with append_only",
    }
    if all(len(each.ttls) == 1 for each in priced.conversations):
        labels["stock_5m"] = "stock"
        known.pop("stock_1h", None)
    headers = ("Cost", "Times the floor") if floor else ("Cost",)
    figures = [Column(header, justify="right") for header in headers]
    table = Table("Policy", *figures, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, cost in known.items():
        table.add_row(labels[name], money(cost), *([f"{cost / floor:.3f}"] if floor else []))
    Console().print(table)
    click.echo()
    if costs.pings:
        saving = known["langcache"] - known["keep_alive"]
        verb, share = "save" if saving >= 0 else "lose", abs(saving) / (known["langcache"] or 1)
        pings = f"{costs.pings:,} pings"
        click.echo(f"Keep-alive would {verb} {money(abs(saving))} ({share:.1%}), with {pings}.")
    elif costs.pings == 0:
        click.echo("Keep-alive would send no pings.")
    if known.get("compaction") not in (None, known.get("langcache")):
        click.echo(COMPACTION)
