"""`langcache demo`."""

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from langcache.ledger.report import Report


@click.command()
@click.option(
    "--model",
    metavar="PROVIDER:NAME",
    help="Call this model with your own key: about 110 calls of 5,000 tokens each.",
)
def demo(model: str | None) -> None:
    """Run an agent with stock caching, with langcache and with append_only."""
    import logging
    import os
    from functools import partial

    from langchain.chat_models import init_chat_model

    from langcache.cli import demo_agent as agent
    from langcache.ledger.table import as_text, paragraphs

    os.environ.pop("LANGCACHE_MODE", None)  # each contender has a mode of its own
    if not model:
        os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
    logging.getLogger("langcache").setLevel(logging.ERROR)
    try:
        results = agent.compare(partial(init_chat_model, model) if model else agent.simulated_model)
    except Exception as error:
        if not model:
            raise
        raise click.ClickException(f"Cannot run {model}: {error}") from error

    basis = f"Live, on {model}" if model else f"Simulated, on a fake {agent.SIMULATED_MODEL}"
    task = f"A support agent looks up {len(agent.ORDERS)} orders. Its input bill, at list prices:"
    rows = [
        [kind, *(_bill(each, reports["stock"]) for each in reports.values())]
        for kind, reports in results.items()
    ]
    click.echo(paragraphs([f"{basis}.", task]) + "\n")
    click.echo(as_text(("its system prompt", *agent.CONTENDERS), rows))
    calls = results["holds the time"]["stock"].calls
    if misses := [call.miss for call in calls if call.miss and call.miss.lost_usd]:
        found = f"With the time in the prompt, stock missed {len(misses)} times. The last miss:"
        click.echo("\n" + paragraphs([found, str(misses[-1])]))


def _bill(report: "Report", stock: "Report") -> str:
    from langcache.ledger.table import dollars

    usd, baseline = report.input_cost_usd, stock.input_cost_usd
    if report is stock or usd is None or not baseline:
        return dollars(usd)
    return f"{dollars(usd)} ({usd / baseline - 1:+z.0%})".rjust(18)
