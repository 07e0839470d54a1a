"""`langcache estimate`: models side by side, for a conversation of a given shape."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from langcache.ledger.reports.estimate import Estimate, SteadyConversation

MODELS = (
    "anthropic:claude-sonnet-5-5",
    "anthropic:claude-opus-5-5",
    "openai:gpt-5.6",
    "google_genai:gemini-3.8-flash",
    "deepseek:deepseek-v4-pro",
    "qwen:qwen4-max",
)
COLUMNS = (
    *("model", "ttl", "list $/M", "effective $/M", "input cost"),
    *("break-even reads", "cold failover", "of which extra"),
)


@dataclass
class Quantity(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    """A number that may end in a unit."""

    name: str
    units: Mapping[str, int]
    least: int
    most: int
    example: str

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        digits = r"(\d{1,3}(?:[,_]\d{3})+|\d+(?:\.\d+)?) ?([a-z]?)"
        match = re.fullmatch(digits, str(value).strip().lower())
        if not match or (match[2] and match[2] not in self.units):
            self.fail(f"{value!r} is not a number of {self.name}, such as {self.example}.")
        number = float(match[1].replace(",", "")) * self.units.get(match[2], 1)
        if not self.least <= number <= self.most:
            self.fail(f"must be from {self.least:,} to {self.most:,} {self.name}.")
        return number


def _tokens(least: int) -> Quantity:
    return Quantity("tokens", {"k": 1000, "m": 10**6}, least, 10**7, "50000 or 50k")


SECONDS = Quantity("seconds", {"s": 1, "m": 60, "h": 3600}, 0, 10**7, "90, 10m or 1.5h")


@click.command(context_settings={"show_default": True})
@click.option("--prefix", type=_tokens(1), default="50k", help="The first turn's prompt.")
@click.option("--turns", type=click.IntRange(1, 10_000), default=20, help="The number of calls.")
@click.option("--pause", type=SECONDS, default="30s", help="From one call's start to the next's.")
@click.option("--growth", type=_tokens(0), default="0", help="What each turn adds to the prompt.")
@click.option(
    "--model", "models", multiple=True, metavar="[PROVIDER:]NAME", help="A model to price. Repeats."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def estimate(
    prefix: float, turns: int, pause: float, growth: float, models: Sequence[str], as_json: bool
) -> None:
    """Compare models by what a conversation's input would cost."""
    from langcache.ledger.reports.estimate import SteadyConversation, estimates
    from langcache.providers.prices import Prices

    shape, prices, now = (
        SteadyConversation(round(prefix), round(growth), turns, pause),
        Prices(),
        time.time(),
    )
    try:
        rows = [row for name in models or MODELS for row in estimates(name, shape, prices, now)]
    except LookupError as error:
        raise click.ClickException(str(error)) from None
    rows = sorted(dict.fromkeys(rows), key=lambda row: row.input_cost_usd)
    if as_json:
        click.echo(json.dumps(asdict(shape) | {"estimates": list(map(asdict, rows))}, indent=2))
    else:
        click.echo("\n".join(_lines(shape, rows)))


def _lines(shape: "SteadyConversation", rows: "Sequence[Estimate]") -> Iterator[str]:
    from langcache.ledger.table import as_text, counted, printable

    growth = f" and growing by {shape.growth_tokens:,}" if shape.growth_tokens else ""
    yield (
        f"{counted(shape.turns, 'turn')}, {shape.pause_s:,g} s apart, starting at "
        f"{shape.prefix_tokens:,} tokens{growth}. Input only, at list prices.\n"
    )
    yield as_text(COLUMNS, map(_cells, rows), width=200)
    if any(row.best_effort for row in rows):
        yield "~ The provider promises neither this lifetime nor a hit; hits are assumed."
    for model, least in {row.model: row.min_tokens for row in rows}.items():
        if shape.prefix_tokens < least:
            yield f"{printable(model)} caches nothing under {least:,} tokens."
    if shape.turns > 1 and any(shape.pause_s >= row.ttl_s for row in rows):
        yield "Where the pause is as long as the ttl, every turn is cold."


def _cells(row: "Estimate") -> list[str]:
    from langcache.ledger.table import dollars
    from langcache.planning.rules import TTL_NAMES

    return [
        f"{row.provider}:{row.model}",
        "~" * row.best_effort + TTL_NAMES.get(row.ttl_s, f"{row.ttl_s / 60:g}m"),
        f"{row.input_price:.3f}",
        f"{row.effective_input_price:.3f}",
        dollars(row.input_cost_usd),
        "never" if row.break_even_reads is None else str(row.break_even_reads),
        dollars(row.cold_failover_usd),
        dollars(row.cold_failover_extra_usd),
    ]
