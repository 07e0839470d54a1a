"""Reads timing traces and call logs, plain or gzipped, into conversations."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Annotated

import msgspec

from langcache.ledger.reports.files import DAMAGED_GZIP, TOO_LONG, LogError, LogFile, read_lines
from langcache.ledger.reports.summary import Sample
from langcache.ledger.totals import CallTotals
from langcache.replay.logs import LoggedTraffic
from langcache.replay.traffic import Recorded, Request

MAX_LINE_BYTES = 64 * 2**20
"""A trace has a whole conversation on each line."""
MAX_BYTES = 4 * 2**30
"""Of the whole file, once unpacked."""
MAX_TOKENS, MAX_SECONDS = 10**9, 10**11
"""No real request is larger or later, so a value beyond them is damage."""

Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]


@dataclass(slots=True)
class Recording:
    """All that was read from some files."""

    conversations: list[Recorded] = field(default_factory=list)
    logs: list[LogFile] = field(default_factory=list)
    """Each counts the lines that were passed over, such as one cut short by a crash."""
    billed: CallTotals = field(default_factory=CallTotals)
    """Over every record of the logs, as in their report."""
    sample: Sample = field(default_factory=Sample)
    """The records that their report would replay."""
    logged: LoggedTraffic = field(default_factory=LoggedTraffic)


class _TracedRequest(msgspec.Struct, gc=False):
    """One request of a timing trace."""

    t: Seconds
    input: Tokens
    shared: Tokens
    stop: str | None = None
    tool: str | None = None
    duration: Seconds | None = None


class _Trace(msgspec.Struct):
    """One line of a timing trace."""

    requests: list[_TracedRequest]
    model: str | None = None
    start: Seconds | None = None
    static_tokens: Tokens = 0


def read_recording(*paths: Path) -> Recording:
    """Read traces and logs. For a file that is neither, `LogError` names it and the line."""
    recording = Recording()
    for path in paths:
        try:
            _read_file(path, recording)
        except LogError:
            raise
        except DAMAGED_GZIP:
            raise LogError(f"{path}: The gzip data is damaged.") from None
        except (ValueError, OSError) as error:
            raise LogError(f"{path}: {error}") from None
    recording.conversations += recording.logged.conversations()
    return recording


def _read_file(path: Path, recording: Recording) -> None:
    with path.open("rb") as file:
        lines = _bounded(read_lines(file, MAX_LINE_BYTES))
        blank, first = next(((n, line) for n, line in enumerate(lines) if line), (0, b""))
        lines = chain((b"" for _ in range(blank)), [first], lines)
        if re.search(rb'"format"\s*:', first) and not re.search(rb'"requests"\s*:', first):
            recording.logs.append(log := LogFile(path))
            for call in log.parse(lines):
                recording.billed.add(call)
                recording.logged.add(call)
                recording.sample.add(call)
        else:
            recording.conversations += _read_trace(lines)


def _bounded(lines: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for line in lines:
        size += len(line)
        if size > MAX_BYTES:
            raise ValueError(f"The file holds more than {MAX_BYTES >> 30} GiB. Split it.")
        yield line.removeprefix(b"\xef\xbb\xbf").strip()


def _read_trace(lines: Iterable[bytes]) -> Iterator[Recorded]:
    """A conversation with no `start` begins at the last request of the one before."""
    decode, clock = msgspec.json.Decoder(_Trace, strict=False).decode, 0.0
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        if line == TOO_LONG:
            raise ValueError(f"Line {number} is longer than {MAX_LINE_BYTES >> 20} MiB.")
        try:
            trace = decode(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"Line {number}: {error}. Expected UTF-8 JSON, one conversation or call a line."
            ) from None
        for index, (before, after) in enumerate(pairwise(trace.requests), 1):
            if after.t < before.t:
                raise ValueError(f"Line {number}: `t` goes backwards at `$.requests[{index}]`.")
        if trace.requests:
            start = clock if trace.start is None else trace.start
            requests = list(_requests(trace.requests, start, trace.static_tokens))
            clock = requests[-1].at
            yield Recorded(requests, trace.model)


def _requests(traced: list[_TracedRequest], start: float, head: int) -> Iterator[Request]:
    stops_recorded = any(each.stop for each in traced)
    for each in traced:
        tool = each.tool or ("tool" if each.stop == "tool_use" else None)
        if each.stop is None and stops_recorded:  # cut off, so not the end of a turn
            tool = tool or "interrupted"
        at, duration = start + each.t, each.duration or 0.0
        yield Request(at, each.input, each.shared, tool, duration, None, min(head, each.input))
