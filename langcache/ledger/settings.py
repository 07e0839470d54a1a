"""The settings that a report forecasts, and which of them are worth trying."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from langcache.ledger.records import Call

Factors = Mapping[str, float | None]
Replayer = Callable[[Sequence[Call]], Factors]
"""Gives the factor by which keep-alive, compaction and `BOTH` would change the calls' cost."""

BOTH = "keep_alive_and_compaction"
PARTS = ("keep_alive", "compaction")
COMPACTING = '.middleware(compact=Compaction(early="auto"))'
NEGLIGIBLE = 0.02
"""A forecast this close to the bill is within its own error, so it is no reason for a change."""
WORTH_MORE_CHANGE = 0.1
"""What a setting must save on one that changes less, to be the first to try."""


class Setting(NamedTuple):
    """How to turn something on, and what that changes for the model."""

    code: str
    """Its argument to `LangCache`, if it has one."""
    effect: str


SETTINGS = {  # in order of how much they change
    "optimize": Setting('mode="optimize"', "The model reads the same text."),
    "keep_alive": Setting(
        "keep_alive=True", "The model reads the same text. It spends on pings in the background."
    ),
    "append_only": Setting(
        "append_only=True", "The model reads the same text, with what changed moved to the end."
    ),
    "compaction": Setting(
        "",
        "The model sees a summary in place of older turns. Task success is not measured.",
    ),
    BOTH: Setting("keep_alive=True", ""),
}


class Comparison(NamedTuple):
    """What some calls' input cost, beside an estimate for the same calls under a policy."""

    paid_usd: float
    estimate_usd: float
    whole: bool
    """They are all of the report's priced calls."""


class Options(NamedTuple):
    """The settings that are off and have a forecast, each as an addition to those that are on."""

    gains: dict[str, Comparison]
    useless: dict[str, Comparison]

    def first(self) -> str | None:
        """Name the setting to try first."""
        best, least = None, float("inf")
        for name, each in self.gains.items():
            if (share := each.estimate_usd / each.paid_usd) < least * (1 - WORTH_MORE_CHANGE):
                best, least = name, share
        return best

    def code(self, name: str) -> str:
        """Write the line that turns a setting on, and mode optimize too if that is off."""
        names = ["optimize"] * ("optimize" in self.gains | self.useless) + [name]
        arguments = filter(None, (SETTINGS[each].code for each in dict.fromkeys(names)))
        return f"LangCache({', '.join(arguments)})" + COMPACTING * (name in ("compaction", BOTH))

    def without_useless(self, fix: str) -> str:
        """Take out of a miss's advice any sentence on a setting for which no gain is forecast."""
        for name in self.useless.keys() & {"keep_alive", "append_only"}:
            fix = re.sub(rf"(?<=\.) [^.]{{0,40}}{SETTINGS[name].code}[^.]{{0,40}}\.", "", fix)
        return fix


def settings_on(calls: Sequence[Call]) -> set[str]:
    """Find the settings under which all of the application's calls were sent, a holdout aside."""
    ours = [call for call in calls if call.kind == "call" and not call.held_out]
    if not ours or any(call.mode not in ("optimize", None) for call in ours):
        return set()
    # A call that langcache could not plan, such as a failed one, may not name its features.
    named = {call.features for call in ours if call.site} or {call.features for call in ours}
    on = {"optimize", *set.intersection(*map(set, named))}
    if any(call.kind == "ping" for call in calls):  # older logs name no features
        on.add("keep_alive")
    return on


def options(comparisons: Mapping[str, Comparison], factors: Factors, on: set[str]) -> Options:
    """Sort the settings that are off by whether they would lower the bill."""
    found = Options({}, {})
    for name, each, rival in _candidates(comparisons, factors, on):
        helps = each.estimate_usd < (1 - NEGLIGIBLE) * min(rival, 1) * each.paid_usd
        # The calls that have no forecast for appending are those on which it would gain.
        if helps or each.whole or name != "append_only":
            (found.gains if helps else found.useless)[name] = each
    return found


def _candidates(
    comparisons: Mapping[str, Comparison], factors: Factors, on: set[str]
) -> Iterator[tuple[str, Comparison, float]]:
    """Each setting's forecast, and the share of the bill that is reached with less of a change."""
    if not (defaults := comparisons.get("optimize")) or not defaults.paid_usd:
        return
    paid, usd = defaults.paid_usd, defaults.paid_usd if on else defaults.estimate_usd
    for name in (name for name in SETTINGS if name not in on):
        if name == "optimize":
            yield name, defaults, 1.0
        elif name == "append_only" and name in comparisons:
            # What a holdout forgoes is in both estimates, and is no gain of this setting.
            each, scale = comparisons[name], max(1, usd / (defaults.estimate_usd or paid))
            yield name, each._replace(estimate_usd=each.estimate_usd * scale), usd / paid
        elif (factor := factors.get(name)) and (name != BOTH or on.isdisjoint(PARTS)):
            alone = min(1, *(factors.get(part) or 1 for part in PARTS)) if name == BOTH else 1
            yield name, defaults._replace(estimate_usd=usd * factor), usd * alone / paid
