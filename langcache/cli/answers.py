"""`langcache answers`."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING, TextIO

import click

if TYPE_CHECKING:
    from langcache.cli.trial.comparison import Outcome

COLUMNS = ("kind", "cases", "own prompt\nright/stale/other", "append_only\nright/stale/other")
HOSTED_FILLER = 1200
LEAST_FILLER = 60  # with no minimum to reach, the prompt need only outweigh what moves


@click.command(context_settings={"show_default": True})
@click.argument("model", metavar="PROVIDER:NAME")
@click.option("--cases", "count", type=click.IntRange(1), default=20, help="Of each kind.")
@click.option("--seed", default=0, help="Chooses the cases.")
@click.option("--split", type=click.Choice(["test", "dev"]), default="test", help="Tune on dev.")
@click.option(
    "--filler",
    type=click.IntRange(0),
    show_default=f"{HOSTED_FILLER}, or {LEAST_FILLER} for a model with no profile",
    help="Tokens of fixed text to add, so that the prompt is long enough for moving to pay.",
)
@click.option(
    "--out",
    type=click.File("w", encoding="utf-8", lazy=False),
    help="Write each case's answers and last requests here, as JSON lines.",
)
def answers(
    model: str, count: int, seed: int, split: str, filler: int | None, out: TextIO | None
) -> None:
    """Check, with your own key, whether a model answers as well with append_only."""
    import logging

    from langchain.chat_models import init_chat_model

    from langcache.cli.trial.cases import TURNS, generate
    from langcache.cli.trial.comparison import run
    from langcache.cli.trial.templates import SPLITS

    os.environ.pop("LANGCACHE_MODE", None)  # any other mode would append nothing
    logging.getLogger("langcache").setLevel(logging.ERROR)
    outcomes: list[Outcome] = []
    try:
        chat = init_chat_model(model)
        if filler is None:
            filler = HOSTED_FILLER if chat.profile else LEAST_FILLER
        takes_tools = (chat.profile or {}).get("tool_calling")
        left_out = {True: (), None: ("bound tool",), False: ("bound tool", "tool loop")}
        kinds = [kind for kind in SPLITS[split].templates if kind not in left_out[takes_tools]]
        calls = count * len(kinds) * (TURNS + 1)
        click.echo(f"Making up to {calls:,} calls of about {filler + 200:,} tokens.", err=True)
        with click.progressbar(list(product(range(count), kinds)), file=sys.stderr) as bar:
            for number, kind in bar:
                if number and all(each.skipped for each in outcomes):
                    break
                outcomes.append(run(chat, generate(SPLITS[split], kind, number, seed, filler)))
                if out:
                    print(_as_json(outcomes[-1]), file=out, flush=True)
    except Exception as error:
        raise click.ClickException(f"Cannot run {model}: {error}") from error
    finally:  # what has been paid for is shown, even after an error or Ctrl-C
        for line in _lines(outcomes):
            click.echo(line)
    if all(outcome.skipped for outcome in outcomes):
        raise click.ClickException(f"Nothing was appended for {model}, so nothing was compared.")


def _as_json(outcome: "Outcome") -> str:
    parts = outcome._asdict().items()
    return json.dumps({k: v._asdict() if hasattr(v, "_asdict") else v for k, v in parts})


def _lines(outcomes: "Sequence[Outcome]") -> Iterator[str]:
    from langcache.cli.trial.comparison import difference
    from langcache.ledger.table import as_text

    rows = []
    for kind in (*dict.fromkeys(each.case.kind for each in outcomes), "all"):
        pairs = [
            (each.own.verdict, each.appended.verdict)
            for each in outcomes
            if each.own and each.appended and kind in (each.case.kind, "all")
        ]
        if pairs:
            arms = map(Counter, zip(*pairs, strict=True))
            counts = [f"{arm['right']}/{arm['stale']}/{arm['other']}" for arm in arms]
            points = "{:+z.0f} ({:+z.0f} to {:+z.0f})".format(*(100 * x for x in difference(pairs)))
            rows.append([kind, str(len(pairs)), *counts, points])
    if rows:
        yield as_text((*COLUMNS, "points gained\n(95% interval)"), rows)
        yield "In every case counted, the last request had the change appended."
    skipped = Counter((each.case.kind, each.skipped) for each in outcomes if each.skipped)
    for (kind, reason), times in skipped.items():
        yield f'Left out {times} of "{kind}": {reason}.'
    if any(kind != "bound tool" for kind, _ in skipped):
        yield "A longer prompt may help: some models need --filler 4500."
