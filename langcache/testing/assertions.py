"""Assertions for an application's own tests. Each fails with langcache's diagnosis."""

from collections.abc import Iterable
from textwrap import indent
from typing import TYPE_CHECKING

from langcache.diagnosis.misses import Cause, Likeness
from langcache.ledger.report import Report

if TYPE_CHECKING:
    from langcache.cache import LangCache

MOVED = {
    Cause.TOOLS_CHANGED,
    Cause.SYSTEM_CHANGED,
    Cause.HISTORY_CHANGED,
    Cause.SETTINGS_CHANGED,
    Cause.HAND_OFF,
}
SHOWN = 10


def assert_cache_hits(
    source: "LangCache | Report",
    *,
    allow: Iterable[str] = (Cause.COMPACTED,),
    excerpts: bool = False,
) -> None:
    """Assert that each call after a cold one read what it could, but for the causes allowed."""
    __tracebackhide__ = True
    causes = set(Cause) - {Cause.COLD, *map(Cause, allow)}
    if misses := _misses(source, causes, excerpts):
        raise AssertionError(_listing("The prompt cache missed", misses))


def assert_prefix_stable(
    source: "LangCache | Report", *, allow: Iterable[str] = (), excerpts: bool = False
) -> None:
    """Assert that no call lost the cache to changed tools, instructions, settings or history."""
    __tracebackhide__ = True
    if misses := _misses(source, MOVED - {*map(Cause, allow)}, excerpts):
        raise AssertionError(_listing("The prompt's prefix moved", misses))


def assert_hit_rate(
    source: "LangCache | Report", at_least: float, *, excerpts: bool = False
) -> None:
    """Assert that at least this share of all input tokens, from 0 to 1, was read from cache."""
    __tracebackhide__ = True
    if not 0 <= at_least <= 1:
        raise ValueError(f"at_least is a share from 0 to 1, not {at_least!r}.")
    hit_rate = _report(source).hit_rate
    if hit_rate is None:
        raise AssertionError("The hit rate is unknown: no provider reported its reads.")
    if hit_rate < at_least:
        heading = f"The hit rate is {hit_rate:.1%}, under {at_least:.1%}"
        raise AssertionError(_listing(heading, _misses(source, set(Cause), excerpts, ours=True)))


def _report(source: "LangCache | Report") -> Report:
    __tracebackhide__ = True
    report = source if isinstance(source, Report) else source.report()
    if not report.calls:
        raise AssertionError(str(report))
    return report


def _misses(
    source: "LangCache | Report", causes: set[Cause], excerpts: bool, *, ours: bool = False
) -> list[str]:
    """Each miss in words. `ours` includes those that langcache itself chose to risk."""
    __tracebackhide__ = True
    if excerpts and isinstance(source, Report):
        raise TypeError("excerpts=True needs the LangCache, since a Report holds no prompt text.")
    found = []
    for number, call in enumerate(_report(source).calls, 1):
        miss = call.miss
        if miss and miss.cause in causes and (ours or miss.looks_like != Likeness.OUR_CHOICE):
            excerpt = source.excerpt(call) if excerpts and not isinstance(source, Report) else None
            details = indent("\n".join(filter(None, [call.caller, excerpt])), "    ")
            found.append(f"  call {number}: {miss}\n{details}".rstrip())
    return found


def _listing(heading: str, misses: list[str]) -> str:
    more = [f"  and {len(misses) - SHOWN} more"] if len(misses) > SHOWN else []
    return "\n".join([f"{heading}.", *misses[:SHOWN], *more])
