"""Streams the records of log files, plain or gzipped, and keeps count of what it skips."""

import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from io import BufferedIOBase, BufferedReader
from pathlib import Path

from langcache.ledger.log import NewerFormatError, Unreadable, read_log
from langcache.ledger.records import Call

MAX_LINE_BYTES = 2**20
"""A record takes a few thousand. A file with no line ends must not fill the memory."""
MAX_VALUE = 1e11  # as a time, the year 5138
NAMED_LINES = 10
PATIENCE = 1000  # unreadable lines before a file's first record
PROGRESS_LINES = 4096
TOO_LONG = b"too long for a record"
DAMAGED_GZIP = (EOFError, zlib.error, gzip.BadGzipFile)


class LogError(ValueError):
    """A file cannot be reported on. The message names it and says why."""


@dataclass
class LogFile:
    """One file, and a count of what has been read from it and skipped."""

    path: Path
    records: int = 0
    skipped: int = 0
    first_skipped: list[Unreadable] = field(default_factory=list)
    _line: int = 0

    def read(self, advance: Callable[[int], object]) -> Iterator[Call]:
        """Give each sound record. `advance` is told how many bytes of the file have been read."""
        try:
            with self.path.open("rb") as file:
                yield from self.parse(read_lines(file, MAX_LINE_BYTES, advance))
        except OSError as error:
            raise LogError(f"Cannot read {self.path}: {error.strerror}.") from None

    def parse(self, lines: Iterable[bytes]) -> Iterator[Call]:
        """Give each sound record among these lines, and count the others."""
        try:
            for entry in read_log(self._counted(lines)):
                if isinstance(entry, Unreadable):
                    self._skip(entry)
                elif _in_range(entry):
                    self.records += 1
                    yield entry
                else:
                    self._skip(Unreadable(self._line, "A time, count or cost is out of range"))
        except DAMAGED_GZIP:
            self._skip(Unreadable(self._line + 1, "The gzip data is damaged from here on"))
        except NewerFormatError as error:
            raise LogError(f"{self.path}: {error}") from None

    def why_no_records(self) -> str:
        """Explain to a user why the file gave no record."""
        if not self.skipped:
            return f"{self.path} is empty: no call has been logged in it."
        line, problem = self.first_skipped[0]
        return (
            f"{self.path} is not a langcache call log (line {line}: {problem}). "
            "LangCache(log=...) writes one, as UTF-8 with a JSON record on each line."
        )

    def _skip(self, entry: Unreadable) -> None:
        self.skipped += 1
        if self.skipped <= NAMED_LINES:
            self.first_skipped.append(entry._replace(problem=entry.problem[:200]))
        if self.skipped >= PATIENCE and not self.records:
            raise LogError(self.why_no_records())

    def _counted(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        for line in lines:
            self._line += 1
            yield line


def read_lines(
    file: BufferedReader, limit: int, advance: Callable[[int], object] = lambda size: None
) -> Iterator[bytes]:
    """Give the lines of a plain or gzipped file, with `TOO_LONG` for any over `limit` bytes."""
    zipped, told, number = file.peek(2).startswith(b"\x1f\x8b"), 0, 0
    source: BufferedIOBase = gzip.GzipFile(fileobj=file) if zipped else file
    while line := source.readline(limit + 1):
        yield line if len(line) <= limit else TOO_LONG
        while len(line) > limit and not line.endswith(b"\n"):
            line = source.readline(limit + 1)
        number += 1
        if not number % PROGRESS_LINES and file.seekable():
            advance(file.tell() - told)
            told = file.tell()


def read_all(files: Sequence[LogFile], advance: Callable[[int], object]) -> Iterator[Call]:
    """Give the records of each file. Some may be empty, as after a rotation, but not all."""
    for file in files:
        yield from file.read(advance)
    if not any(file.records for file in files):
        raise LogError(max(files, key=lambda file: file.skipped).why_no_records())


def _in_range(call: Call) -> bool:
    miss = call.miss
    for value in (
        call.at,
        call.duration_s,
        call.shared_tokens,
        call.head_tokens,
        call.input_tokens,
        call.read_tokens,
        call.write_tokens,
        *call.write_tokens_by_ttl.values(),
        call.output_tokens,
        call.cost_usd,
        call.input_cost_usd,
        call.uncached_input_cost_usd,
        call.stock_input_cost_usd,
        call.optimize_input_cost_usd,
        call.append_only_input_cost_usd,
        miss.lost_tokens if miss else None,
        abs(miss.lost_usd or 0) if miss else None,
        miss.saving_usd if miss else None,
    ):
        if value and not 0 <= value < MAX_VALUE:
            return False
    return True
