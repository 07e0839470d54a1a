"""`langcache demo`."""

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.table import Table

    from langcache.ledger.report import Report


@click.command()
@click.option(
    "--model",
    metavar="PROVIDER:NAME",
    help="Call this model with your own key: about 60 calls of 7,000 tokens each.",
)
def demo(model: str | None) -> None:
    """Run an agent with no caching, with stock caching and with langcache."""
    import logging
    import os
    from functools import partial

    from langchain.chat_models import init_chat_model
    from rich.console import Console

    from langcache import demo as agent
    from langcache.ledger.table import dollars

    os.environ.pop("LANGCACHE_MODE", None)  # each contender has a mode of its own
    if not model:
        os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
    logging.getLogger("langcache").setLevel(logging.ERROR)
    new_model = partial(init_chat_model, model) if model else agent.simulated_model
    try:
        healthy = agent.compare(new_model, with_clock=False)
        leaking = agent.compare(new_model, with_clock=True)
    except Exception as error:
        if not model:
            raise
        raise click.ClickException(f"Cannot run {model}: {error}") from error

    say = partial(Console(highlight=False).print, markup=False)
    basis = f"Live: {model}, at list prices"
    say(basis if model else f"Simulated: the real SDK against a fake {agent.SIMULATED_MODEL}")
    say("\n1. A well-built agent. Stock caching is already right here.\n", style="bold")
    say(_table(healthy))
    say("\n2. The same agent, with the time at the end of its system prompt.\n", style="bold")
    say(_table(leaking))
    if misses := [call.miss for call in leaking["stock"].calls if call.miss and call.miss.lost_usd]:
        say(f"\nFound   {misses[-1]}")
        lost = sum(miss.lost_usd or 0 for miss in misses)
        say(f"Priced  {len(misses)} such misses cost stock caching {dollars(lost)}.")
        stock, ours = leaking["stock"].input_cost_usd, leaking["langcache"].input_cost_usd
        if stock and ours and ours < stock:
            say(f"Fixed   For the same agent, langcache paid {ours / stock:.0%} of that bill.")


def _table(reports: "dict[str, Report]") -> "Table":
    from itertools import zip_longest

    from rich import box
    from rich.table import Table

    from langcache.ledger.table import dollars

    table = Table("call", "tokens", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in reports:
        table.add_column(f"{name}\nread      cost", justify="right")
    for number, calls in enumerate(zip_longest(*(report.calls for report in reports.values())), 1):
        cells = [
            f"{c.read_tokens or 0:,} {dollars(c.input_cost_usd):>9}" if c else "" for c in calls
        ]
        tokens = next(call.input_tokens or 0 for call in calls if call)
        table.add_row(str(number), f"{tokens:,}", *cells)
    totals = (dollars(report.input_cost_usd) for report in reports.values())
    table.add_row("input bill", "", *totals, style="bold")
    return table
