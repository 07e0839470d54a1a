"""Assertions for an application's own tests. Each fails with langcache's diagnosis."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from langcache.ledger.records import Call
from langcache.ledger.report import Report
from langcache.planning.misses import Cause

if TYPE_CHECKING:
    from langcache.cache import LangCache

MOVED = (Cause.TOOLS_CHANGED, Cause.SYSTEM_CHANGED, Cause.HISTORY_CHANGED, Cause.SETTINGS_CHANGED)
SHOWN = 10


def assert_cache_hits(
    source: "LangCache | Report", *, allow: Iterable[str] = (Cause.COMPACTED,)
) -> None:
    """Every call after a first, cold one read what it could have, but for the causes allowed."""
    __tracebackhide__ = True
    allowed = {Cause.COLD, *map(Cause, allow)}
    _expect_none(_report(source), set(Cause) - allowed, "The prompt cache missed")


def assert_prefix_stable(source: "LangCache | Report") -> None:
    """No call lost the cache by changing tools, instructions, settings or earlier messages."""
    __tracebackhide__ = True
    _expect_none(_report(source), set(MOVED), "The prompt's prefix moved")


def assert_hit_rate(source: "LangCache | Report", at_least: float) -> None:
    """At least this share of all input tokens, from 0 to 1, was read from the cache."""
    __tracebackhide__ = True
    if not 0 <= at_least <= 1:
        raise ValueError(f"at_least is a share from 0 to 1, not {at_least!r}.")
    report = _report(source)
    if report.hit_rate is None:
        raise AssertionError("The hit rate is unknown: no provider reported its reads.")
    if report.hit_rate < at_least:
        heading = f"The hit rate is {report.hit_rate:.1%}, under {at_least:.1%}"
        raise AssertionError(_listing(heading, _misses(report, set(Cause))))


def _report(source: "LangCache | Report") -> Report:
    __tracebackhide__ = True
    report = source if isinstance(source, Report) else source.report()
    if not report.calls:
        raise AssertionError(str(report))
    return report


def _expect_none(report: Report, causes: set[Cause], heading: str) -> None:
    __tracebackhide__ = True
    if misses := _misses(report, causes):
        raise AssertionError(_listing(heading, misses))


def _misses(report: Report, causes: set[Cause]) -> list[tuple[int, Call]]:
    numbered = enumerate(report.calls, 1)
    return [(number, call) for number, call in numbered if call.miss and call.miss.cause in causes]


def _listing(heading: str, misses: list[tuple[int, Call]]) -> str:
    lines = [
        f"  call {number}{f' in {call.node}' if call.node else ''}: {call.miss}"
        for number, call in misses[:SHOWN]
    ]
    if len(misses) > SHOWN:
        lines.append(f"  and {len(misses) - SHOWN} more")
    return "\n".join([f"{heading}.", *lines])
