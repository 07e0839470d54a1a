"""The call log: one JSON object a line."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from langcache.ledger.records import Call

FORMAT = 1
_OPENING = b'{"format":%d,' % FORMAT
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class CallLog:
    """Appends each record in one write, so that several processes can share the file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        try:
            with self._path.open("a+b") as file:
                file.seek(max(0, file.tell() - 1))
                self._torn = file.read(1) not in (b"", b"\n")
        except OSError as error:
            raise type(error)(
                f"Cannot write the call log {self._path}: {error.strerror}."
            ) from None

    def __call__(self, call: Call) -> None:
        line = b"\n" * self._torn + _OPENING + msgspec.json.encode(call)[1:] + b"\n"
        self._torn = True
        # Opened for each line, so that the file can be rotated under a running process.
        with self._path.open("ab", buffering=0) as file:
            self._torn = file.write(line) < len(line)


class NewerFormatError(ValueError):
    """The log was written by a later release."""


class Unreadable(NamedTuple):
    line: int
    problem: str


class _Line(Call, kw_only=True):
    format: int


class _Header(msgspec.Struct):
    format: int


def read_log(lines: Iterable[bytes]) -> Iterator[Call | Unreadable]:
    """Each record of a log, or what is wrong with its line. Blank lines are passed over."""
    decode = msgspec.json.Decoder(_Line).decode
    for number, line in enumerate(lines, 1):
        if not (line := line.removeprefix(_BYTE_ORDER_MARK).strip()):
            continue
        try:
            call = decode(line)
        except (ValueError, RecursionError) as error:
            _check_format(_format_of(line), number)
            yield Unreadable(number, str(error))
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
