"""Keeps a shared store's records in a SQLite file, within a bound on its size.

Each read or write is one statement with at most one result. sqlite3 gives up the interpreter's lock
for every row and column, and a busy process would keep the file locked while it waited to resume.
"""

import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from itertools import chain
from pathlib import Path

from langcache.state.counters import Addition, Totals
from langcache.state.encoding import Change
from langcache.state.sqlite_file import PAGE_BYTES, Connection, UnusableFileError, result_code

MAX_RECORDS_BYTES = 192 * 2**20
"""Beyond this, old records make room. The file's own limit leaves a margin for the meantime."""
MAX_LOG_BYTES = 16 * 2**20
"""SQLite keeps its write-ahead log to 4 MiB, unless it is always in use."""
MAX_NAMES = 900
"""In one read. Older releases of SQLite take 999 parameters."""
SWEEP_ROWS = 500
"""Rows written between sweeps. A sweep may delete more than that, and is still brief."""

_READ = """
    SELECT group_concat(name || ',' || hex(value)) FROM records
    WHERE name IN ({}) AND +expires > ?"""
_WRITE = """
    REPLACE INTO records SELECT * FROM (VALUES {}) WHERE NOT EXISTS (
        SELECT 1 FROM (VALUES (NULL, NULL){}) AS expected WHERE expected.column2 IS NOT (
            SELECT value FROM records WHERE name = expected.column1 AND expires > ?))"""
_TAKE_LEASE = """
    INSERT INTO records VALUES (:name, x'', :until)
    ON CONFLICT (name) DO UPDATE SET expires = :until WHERE expires <= :now"""
_ADD = """
    INSERT INTO counters VALUES {} ON CONFLICT (name) DO UPDATE
    SET total = excluded.total + total * (expires > ?), expires = excluded.expires"""
_TOTALS = "SELECT group_concat(name || ',' || total) FROM counters WHERE name IN ({})"
_DROP_EXPIRED = """
    DELETE FROM {0} WHERE rowid IN (SELECT rowid FROM {0} WHERE expires <= ? LIMIT 1000)"""
_PAGES_IN_USE = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
# Of those written longest ago, the ones that expire first, so that what sites have learned stays.
_EVICT = """
    DELETE FROM records WHERE rowid IN (
        SELECT id FROM (SELECT rowid AS id, expires FROM records ORDER BY rowid LIMIT 6000)
        ORDER BY expires LIMIT 1000)"""
_CAUSES: dict[object, str] = {
    sqlite3.SQLITE_BUSY: "is locked",
    sqlite3.SQLITE_FULL: "is full, or its disk is",
    sqlite3.SQLITE_READONLY: "is read-only",
    sqlite3.SQLITE_CORRUPT: "is damaged, and starts afresh",
    sqlite3.SQLITE_NOTADB: "is damaged",
    sqlite3.SQLITE_IOERR: "cannot be read or written, as when its disk is full",
    FileNotFoundError: "is in a folder that does not exist",
    PermissionError: "is read-only, or not this user's to write",
    TimeoutError: "does not answer before the timeout",
}


class SqliteClient:
    """The `Client` for a file. It has two connections, so that no read waits for our own writes."""

    readers = 1

    def __init__(self, path: Path, timeout: float, warn: Callable[[str], None]) -> None:
        self._path, self._log, self._timeout = path, Path(f"{path}-wal"), timeout
        self._reader, self._writer = (Connection(path, timeout, warn) for _ in range(2))
        self._until_sweep = 0

    def read(
        self, names: Sequence[str], lease: str | None, seconds: float, now: float
    ) -> tuple[list[bytes | None], bool]:
        found: dict[str, bytes] = {}
        with self._reader.use() as db:
            wanted = {"name": lease, "until": now + seconds, "now": now}
            leads = not lease or db.execute(_TAKE_LEASE, wanted).rowcount == 1
            for start in range(0, len(names), MAX_NAMES):
                batch = names[start : start + MAX_NAMES]
                [text] = db.execute(_READ.format(_slots("?", batch)), [*batch, now]).fetchone()
                parts = text.split(",") if text else []
                found.update(zip(parts[::2], map(bytes.fromhex, parts[1::2]), strict=True))
        return list(map(found.get, names)), leads

    def write(
        self, changes: Mapping[str, Change], expected: Mapping[str, bytes | None], now: float
    ) -> bool:
        """Write in one statement, a deletion as a record that has expired."""
        rows = [(name, *(change or (b"", 0))) for name, change in changes.items()]
        statement = _WRITE.format(_slots("(?,?,?)", rows), ",(?,?)" * len(expected))
        with self._writer.use() as db:
            self._make_room(db, len(rows), now)
            cells = [*chain(*rows, *expected.items()), now]
            return not rows or db.execute(statement, cells).rowcount > 0

    def add(self, additions: Sequence[Addition], now: float) -> Totals:
        rows, names = [each[:3] for each in additions], [each.name for each in additions]
        with self._reader.use() as db:
            db.execute(_ADD.format(_slots("(?,?,?)", rows)), [*chain(*rows), now])
            parts = db.execute(_TOTALS.format(_slots("?", names)), names).fetchone()[0].split(",")
        totals = dict(zip(parts[::2], map(int, parts[1::2]), strict=True))
        return [(totals[name], None) for name in names]

    def secret(self, offered: bytes) -> bytes | None:
        with self._reader.use() as db:
            if not db.execute("SELECT 1 FROM secret").fetchall():
                db.execute("INSERT OR IGNORE INTO secret VALUES (1, ?)", [offered])
            secret: bytes = db.execute("SELECT value FROM secret").fetchone()[0]
            return secret

    def explain(self, error: Exception) -> str:
        known = _CAUSES.get(result_code(error) or type(error), "cannot be used")
        return f"The store {self._path} {error if isinstance(error, UnusableFileError) else known}"

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _make_room(self, db: sqlite3.Connection, rows: int, now: float) -> None:
        deadline = time.monotonic() + 4 * self._timeout
        while self._log.stat().st_size > MAX_LOG_BYTES:
            if time.monotonic() > deadline:
                raise UnusableFileError("is locked by another program's open transaction")
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                time.sleep(0.01)  # SQLite does not wait for another worker's checkpoint
        self._until_sweep -= rows
        if self._until_sweep < 0:
            for table in "records", "counters":
                db.execute(_DROP_EXPIRED.format(table), [now])
            if db.execute(_PAGES_IN_USE).fetchone()[0] * PAGE_BYTES > MAX_RECORDS_BYTES:
                db.execute(_EVICT)
            self._until_sweep = SWEEP_ROWS


def _slots(slot: str, rows: Sized) -> str:
    return ",".join([slot] * len(rows))
