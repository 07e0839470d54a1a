"""Reads a timing trace or a call log, plain or gzipped, into conversations."""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from io import BufferedReader
from itertools import chain, pairwise, tee
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import msgspec

from langcache.ledger.log import Unreadable, read_log
from langcache.replay.traffic import Request

MAX_LINE_BYTES = 64 * 2**20
MAX_BYTES = 4 * 2**30
"""Of the whole file, once unpacked."""
MAX_TOKENS, MAX_SECONDS = 10**9, 10**11

Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]


@dataclass(slots=True)
class Recorded:
    """A conversation that has no price yet."""

    requests: list[Request]
    model: str | None = None
    provider: str | None = None
    site: str = ""
    threaded: bool = False
    first_turn: int = 0
    ttl: int | None = None


@dataclass(slots=True)
class Recording:
    conversations: list[Recorded] = field(default_factory=list)
    unreadable: list[Unreadable] = field(default_factory=list)
    """Lines of a call log that were passed over, such as one cut short by a crash."""


class _TracedRequest(msgspec.Struct, gc=False):
    t: Seconds
    input: Tokens
    shared: Tokens
    stop: str | None = None
    tool: str | None = None
    duration: Seconds | None = None


class _Trace(msgspec.Struct):
    requests: list[_TracedRequest]
    model: str | None = None
    start: Seconds | None = None


def read_recording(path: Path) -> Recording:
    """Raises ValueError, naming the line, if the file is neither a trace nor a log."""
    with path.open("rb") as file:
        lines = _lines(file)
        blank, first = next(((n, line) for n, line in enumerate(lines) if line), (0, b""))
        lines = chain((b"" for _ in range(blank)), [first], lines)
        is_log = re.search(rb'"format"\s*:', first) and not re.search(rb'"requests"\s*:', first)
        recording = _read_calls(lines) if is_log else Recording(list(_read_trace(lines)))
    if not recording.conversations:
        problems = [f"Line {line}: {problem}." for line, problem in recording.unreadable[:1]]
        raise ValueError(" ".join(["There are no requests to replay.", *problems]))
    return recording


def _lines(file: BufferedReader) -> Iterator[bytes]:
    source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    number, size = 1, 0
    try:
        while line := source.readline(MAX_LINE_BYTES + 1):
            size += len(line)
            if len(line) > MAX_LINE_BYTES:
                raise ValueError(f"Line {number} is longer than {MAX_LINE_BYTES >> 20} MiB.")
            if size > MAX_BYTES:
                raise ValueError(f"The file holds more than {MAX_BYTES >> 30} GiB. Split it.")
            yield line.removeprefix(b"\xef\xbb\xbf").strip()
            number += 1
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"The gzip data is damaged at line {number}: {error}.") from None


def _read_trace(lines: Iterable[bytes]) -> Iterator[Recorded]:
    """A conversation with no `start` begins at the last request of the one before."""
    decode, clock = msgspec.json.Decoder(_Trace, strict=False).decode, 0.0
    for number, line in enumerate(lines, 1):
        if not line:
            continue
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
            requests = list(_requests(trace.requests, start))
            clock = requests[-1].at
            yield Recorded(requests, trace.model)


def _requests(traced: list[_TracedRequest], start: float) -> Iterator[Request]:
    stops_recorded = any(each.stop for each in traced)
    for each in traced:
        tool = each.tool or ("tool" if each.stop == "tool_use" else None)
        if each.stop is None and stops_recorded:  # cut off, so not the end of a turn
            tool = tool or "interrupted"
        yield Request(start + each.t, each.input, each.shared, tool, each.duration or 0.0)


def _read_calls(lines: Iterable[bytes]) -> Recording:
    """The application's own calls that succeeded. Each model has a cache of its own."""
    found: dict[tuple[str | int, str, str], Recorded] = {}
    unreadable = []
    lines, copy = tee(lines)
    numbers = (number for number, line in enumerate(copy, 1) if line)
    for number, call in zip(numbers, read_log(lines), strict=False):
        if isinstance(call, Unreadable):
            unreadable.append(call)
        elif call.kind == "call" and call.error is None and call.input_tokens is not None:
            tokens, shared = call.input_tokens, call.shared_tokens or 0
            times, counts = (call.at, call.duration_s), (tokens, shared)
            if min(*times, *counts) < 0 or max(times) > MAX_SECONDS or max(counts) > MAX_TOKENS:
                raise ValueError(f"Line {number}: a token count or time (seconds) is out of range.")
            key = (call.conversation or number, call.provider, call.model)
            if key not in found:
                site, threaded = call.site or "", call.thread is not None
                found[key] = Recorded([], call.model, call.provider, site, threaded, call.turn or 0)
            recorded = found[key]
            recorded.first_turn = min(recorded.first_turn, call.turn or 0)
            recorded.ttl = recorded.ttl or call.ttl_s
            recorded.requests.append(Request(call.at, tokens, shared, call.tool, call.duration_s))
    for recorded in found.values():
        recorded.requests.sort(key=attrgetter("at"))  # a log is in order of reply
    return Recording(list(found.values()), unreadable)
