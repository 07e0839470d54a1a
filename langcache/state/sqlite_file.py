"""A connection to the store's SQLite file, which it creates, and replaces if it is damaged.

Only SQLite opens an existing file: closing any other descriptor would drop this process's locks.
"""

import os
import sqlite3
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

APPLICATION_ID = 0x4C436163
"""Marks a file as ours. No other file is written to."""
FORMAT = 1
PAGE_BYTES = 4096
MAX_FILE_BYTES = 224 * 2**20
SCHEMA = (
    "CREATE TABLE records (name TEXT PRIMARY KEY, value BLOB NOT NULL, expires REAL NOT NULL)",
    "CREATE INDEX records_by_expiry ON records (expires)",
    "CREATE TABLE secret (id INTEGER PRIMARY KEY CHECK (id = 1), value BLOB NOT NULL)",
    "CREATE TABLE counters (name TEXT PRIMARY KEY, total INTEGER NOT NULL, expires REAL NOT NULL)",
    "CREATE INDEX counters_by_expiry ON counters (expires)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


class UnusableFileError(Exception):
    """The file is not one that this release may write to. The message says why."""


class Connection:
    """Opens at its first use, and again after an error, a fork or the file's replacement."""

    def __init__(self, path: Path, timeout: float, warn: Callable[[str], None]) -> None:
        self._path, self._timeout, self._warn = path, timeout, warn
        self._db: sqlite3.Connection | None = None
        self._inodes: list[int | None] = []
        self.lock = threading.RLock()
        _connections.add(self)

    @contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        """Lend the connection to one thread. An error closes it, and deletes a damaged file."""
        with self.lock:
            try:
                if self._db and self._inodes != self._on_disk():
                    self.close()
                    self._warn(f"The store {self._path} was deleted or replaced")
                self._db = self._db or self._open()
                yield self._db
            except Exception as error:
                is_damaged = result_code(error) == sqlite3.SQLITE_CORRUPT
                if is_damaged and self._inodes[:1] == self._on_disk()[:1] and self._is_ours():
                    self._path.unlink(missing_ok=True)
                self.close()
                raise

    def close(self) -> None:
        """Close the connection, until its next use."""
        with self.lock:
            db, self._db = self._db, None
            if db:
                db.close()

    def _open(self) -> sqlite3.Connection:
        with _creating, suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        status, self._inodes = self._path.stat(), self._on_disk()
        if not os.access(self._path, os.R_OK | os.W_OK):  # SQLite would leave a read-only log
            raise PermissionError
        if not stat.S_ISREG(status.st_mode) or (status.st_size and not self._is_ours()):
            raise UnusableFileError("is not langcache's file, or is damaged, and is left as it is")
        if not status.st_size:
            self._create_tables()
        db = self._db = self._connect("mode=rw")
        if db.execute("PRAGMA user_version").fetchone()[0] != FORMAT:
            raise UnusableFileError("has another release's format, and is left as it is")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute(f"PRAGMA max_page_count = {MAX_FILE_BYTES // PAGE_BYTES}")
        self._inodes[1:] = self._on_disk()[1:]
        return db

    def _on_disk(self) -> list[int | None]:
        return [_inode(f"{self._path}{suffix}") for suffix in ("", "-wal", "-shm")]

    def _is_ours(self) -> bool:
        """An immutable connection takes no lock, and replays nobody's journal."""
        with suppress(sqlite3.DatabaseError), closing(self._connect("immutable=1")) as db:
            db.execute("PRAGMA writable_schema = ON")  # to read the header of a truncated file
            return bool(db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID)
        return False

    def _create_tables(self) -> None:
        with closing(self._connect("mode=rw")) as db:
            db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
            db.execute("BEGIN EXCLUSIVE")
            if self._path.stat().st_size:  # another worker was first
                return
            self._path.chmod(0o600)
            # Workers may still have a deleted file's index open.
            Path(f"{self._path}-shm").unlink(missing_ok=True)
            # Keep the lock until the change to WAL, which would not wait for it.
            for statement in "PRAGMA locking_mode = EXCLUSIVE", *SCHEMA, "COMMIT":
                db.execute(statement)
            db.execute("PRAGMA journal_mode = WAL")

    def _connect(self, options: str) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?{options}"
        return sqlite3.connect(
            uri, self._timeout, isolation_level=None, check_same_thread=False, uri=True
        )


def result_code(error: Exception) -> int:
    """Give SQLite's primary code for an error, or 0 for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _inode(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_ino
    return None


_creating = threading.Lock()
_connections: WeakSet[Connection] = WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    """A child that inherited an open connection would believe that it held its parent's locks."""
    _forking.held = sorted(_connections, key=id)
    for connection in _forking.held:
        connection.lock.acquire()
        connection.close()


def _after_fork() -> None:
    for connection in vars(_forking).pop("held", ()):
        connection.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
