"""The call log: one JSON object a line."""

import errno
import os
import re
import time
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import msgspec

from langcache.ledger.records import Call

FORMAT = 2
"""Format 1 is the same, without the newer fields and causes."""
_OPENING = b'{"format":%d,' % FORMAT
_ANY_OPENING = re.compile(rb'\{"format":\d')
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
TORN_AFTER_MS = 100


def as_line(call: Call) -> bytes:
    """Encode a record as a line of the log."""
    return _OPENING + msgspec.json.encode(call)[1:] + b"\n"


class CallLog:
    """Appends each record in one write, so that several processes can share the file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        try:
            self.path.open("a+b").close()
        except OSError as error:
            raise type(error)(f"Cannot write the call log {self.path}: {error.strerror}.") from None
        self.destination = self.path.resolve()
        self._torn_size = 0

    def __call__(self, call: Call) -> None:
        line = as_line(call)
        # Opened for each line, so that the file can be rotated under a running process.
        with self.path.open("a+b", buffering=0) as file:
            if file.seekable() and (size := file.tell()):
                file.seek(size - 1)
                if file.read(1) not in b"\n" and self._is_torn(file, size):
                    line = b"\n" + line
            if file.write(line) < len(line):
                raise OSError(errno.ENOSPC, "The record was cut short")

    def _is_torn(self, file: FileIO, size: int) -> bool:
        """Tell a last line that was cut short from one that is still being written, and grows."""
        for _ in range(TORN_AFTER_MS * (size != self._torn_size)):  # a full disk waits only once
            if os.fstat(file.fileno()).st_size != size:
                return False
            time.sleep(0.001)
        self._torn_size = size
        return True


class NewerFormatError(ValueError):
    """The log was written by a later release."""


class Unreadable(NamedTuple):
    """A line that holds no record."""

    line: int
    problem: str


class _Line(Call, kw_only=True):
    """A record as the log has it."""

    format: int


class _Header(msgspec.Struct):
    """What a line of any format has."""

    format: int


def read_log(lines: Iterable[bytes]) -> Iterator[Call | Unreadable]:
    """Give each record of a log, or what is wrong with its line. Blank lines are passed over."""
    decode = msgspec.json.Decoder(_Line).decode
    for number, line in enumerate(lines, 1):
        if not (line := line.removeprefix(_BYTE_ORDER_MARK).strip()):
            continue
        try:
            call = decode(line)
        except (ValueError, RecursionError) as error:
            _check_format(_format_of(line), number)
            yield Unreadable(number, str(error))
            # A writer that raced with a torn line has left its record at the end of that line.
            if start := max((found.start() for found in _ANY_OPENING.finditer(line)), default=0):
                yield from (each for each in read_log([line[start:]]) if isinstance(each, Call))
        else:
            _check_format(call.format, number)
            yield call


def _format_of(line: bytes) -> int:
    try:
        return msgspec.json.decode(line, type=_Header).format
    except (ValueError, RecursionError):
        return FORMAT


def _check_format(found: int, number: int) -> None:
    if found > FORMAT:
        raise NewerFormatError(
            f"Line {number} is in log format {found}, and this release reads up to {FORMAT}. "
            "Upgrade langchain-prompt-cache."
        )
