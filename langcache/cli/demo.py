"""`langcache demo`."""

import click


@click.command()
@click.option(
    "--model",
    metavar="PROVIDER:NAME",
    help="Call this model with your own key: about 50 calls of 8,000 tokens each.",
)
def demo(model: str | None) -> None:
    """Run three kinds of application, with stock caching and with langcache."""
    import logging
    import os

    from langcache.cli.demo_agent import APPLICATIONS, SIMULATED_MODEL, run
    from langcache.ledger.table import as_text, dollars, paragraphs

    os.environ.pop("LANGCACHE_MODE", None)  # each run has a mode of its own
    if not model:
        os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
    logging.getLogger("langcache").setLevel(logging.ERROR)
    rows, misses = [], []
    for application in APPLICATIONS:
        if model and application.pause_s:
            continue
        try:
            stock, ours = (run(application, model, stock=each) for each in (True, False))
        except Exception as error:
            if not model:
                raise
            raise click.ClickException(f"Cannot run {model}: {error}") from error
        before, after = stock.cost_usd, ours.cost_usd
        change = f"{after / before - 1:+z.0%}" if before and after else ""
        rows.append(
            [application.name, application.setting, dollars(before), dollars(after), change]
        )
        if application.tells_time:
            misses = [call.miss for call in stock.calls if call.miss and call.miss.lost_usd]

    live = f"Live, on {model}, without the long session, which takes most of an hour."
    basis = live if model else f"Simulated, on a fake {SIMULATED_MODEL}."
    click.echo(paragraphs([basis, "A support agent's whole bill, at list prices:"]) + "\n")
    click.echo(as_text(("the agent has", "setting", "stock", "langcache", "change"), rows, 2))
    if misses:
        found = f"With the time in the prompt, stock missed {len(misses)} times. The last miss:"
        click.echo("\n" + paragraphs([found, str(misses[-1])]))
