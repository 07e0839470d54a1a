"""The store's file: its format, its size, and every way in which it can be unusable."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest
from langchain_core.messages import HumanMessage

from langcache import LangCache
from langcache.planning.rules import DAY
from langcache.planning.tables import Table
from langcache.state import sqlite_client, sqlite_file
from langcache.state.counters import Addition
from langcache.state.urls import open_store
from langcache.testing import VirtualClock
from tests.helpers import SYSTEM, converse
from tests.state.conftest import flushed, settle, wait_until
from tests.state.test_shared import ADD_ONE, COUNTS, KEYS, stored
from tests.state.test_stores import CLAUDE

BLOBS = Table("blobs", bytes, capacity=10, lifetime=600)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


@pytest.fixture
def store(file_url, patient):
    with closing(open_store(file_url, VirtualClock())) as store:
        yield store


def query(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(sql).fetchall()


def files(path):
    return {each.name: each.read_bytes() for each in path.parent.iterdir()}


def fill(store, rounds):
    for _ in range(rounds):
        store.commit([BLOBS.put(os.urandom(16), bytes(500)) for _ in range(100)])
        flushed(store)


def test_the_file_is_private_and_stays_where_it_was_named(path, fake, patient, monkeypatch):
    monkeypatch.chdir(path.parent)
    with LangCache(store="sqlite:///state.db", clock=fake.clock) as cache:
        monkeypatch.chdir("..")
        converse(cache.wrap(fake.chat_model(CLAUDE)), 2, [SYSTEM, HumanMessage("swordfish")])
        settle(cache)
        assert [each.stat().st_mode & 0o777 for each in path.parent.iterdir()] == [0o600] * 3
    [held] = files(path).values()
    assert b"site" in held and b"swordfish" not in held and SYSTEM.text[:12].encode() not in held


def test_an_empty_file_is_adopted(path, store):
    path.touch(0o644)
    assert store.shared_secret() and path.stat().st_mode & 0o777 == 0o600


class Sample(NamedTuple):
    calls: int
    names: list[str]


def test_format_1_opens(path, store, warnings):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name("format_1.sql").read_text())
    assert stored(store, Table("sample", Sample, 10, DAY)) == Sample(7, ["a"])
    assert stored(store) is None, "its value is not MessagePack"
    assert store.shared_secret() == bytes(range(32))
    assert store._client.add([Addition("spent", 1, 4e9, b"")], store.clock.now()) == [(8, None)]
    store.commit(ADD_ONE)
    flushed(store)
    assert stored(open_store(f"sqlite:///{path}", store.clock)) == 1 and warnings() == []


def test_records_and_leases_expire_by_the_stores_clock(path, store):
    fill(store, 5)
    assert [store.load(KEYS, b"lease", 5) for _ in range(2)] == [True, False]
    store.clock.advance(601)
    assert store.load(KEYS, b"lease", 5)
    fill(store, 7)
    assert query(path, "SELECT count(*) FROM records WHERE name LIKE 'blobs:%'") == [(700,)]


def test_a_full_file_keeps_its_secret_and_what_was_learned(path, store, monkeypatch, warnings):
    monkeypatch.setattr(sqlite_client, "MAX_RECORDS_BYTES", 2**20)
    secret = store.shared_secret()
    store.commit(ADD_ONE)
    fill(store, 100)
    store.close()
    assert sum(map(len, files(path).values())) < 2 * 2**20 and warnings() == []
    with closing(open_store(f"sqlite:///{path}", store.clock)) as later:
        assert (stored(later), later.shared_secret()) == (1, secret)


def test_an_open_transaction_cannot_make_the_log_grow(path, file_url, monkeypatch, restless):
    monkeypatch.setattr(sqlite_client, "MAX_LOG_BYTES", 2**19)
    monkeypatch.setattr("langcache.state.shared.TIMEOUT_S", 0.01)
    with closing(open_store(file_url, VirtualClock())) as store:
        wait_until(store.shared_secret)
        with closing(sqlite3.connect(path, isolation_level=None)) as reader:
            reader.execute("BEGIN"), reader.execute("SELECT * FROM secret").fetchall()
            fill(store, 30)
            assert Path(f"{path}-wal").stat().st_size < 2**20
        wait_until(lambda: store.load(KEYS) and not store._pending)


def foreign_database(path):
    query(path, "CREATE TABLE records (name, value, expires)")


def foreign_database_that_crashed(path):
    code = "import os, sqlite3, sys; db = sqlite3.connect(sys.argv[1]); "
    code += "db.executescript('PRAGMA journal_mode = WAL; CREATE TABLE t (a)'); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, path], check=True)


def later_format(path):
    query(path, f"PRAGMA application_id = {sqlite_file.APPLICATION_ID}")
    query(path, "PRAGMA user_version = 2")


def text_file(path):
    path.write_text("x")


@pytest.mark.parametrize(
    "make", [foreign_database, foreign_database_that_crashed, later_format, text_file]
)
def test_a_file_that_is_not_ours_is_left_as_it_is(make, path, file_url, fake, warnings, patient):
    make(path)
    before = files(path), path.stat().st_mode
    with LangCache(store=file_url, clock=fake.clock) as cache:
        converse(cache.wrap(fake.chat_model(CLAUDE)), 2)
    assert (files(path), path.stat().st_mode) == before
    assert ["left as it is" in warning for warning in warnings()] == [True]


def test_the_applications_own_database_keeps_its_lock(path, store):
    foreign_database(path)
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("BEGIN EXCLUSIVE")
        assert store.shared_secret() is None
        code = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 0).execute('BEGIN EXCLUSIVE')"
        other = subprocess.run([sys.executable, "-c", code, path], capture_output=True)
    assert b"database is locked" in other.stderr


def locked(path, monkeypatch):
    db = sqlite3.connect(path, isolation_level=None)
    db.execute("BEGIN EXCLUSIVE")
    return db.close


def full(path, monkeypatch):
    query(path, "DELETE FROM records"), query(path, "VACUUM")
    monkeypatch.setattr(sqlite_file, "MAX_FILE_BYTES", sqlite_file.PAGE_BYTES)
    return lambda: monkeypatch.setattr(sqlite_file, "MAX_FILE_BYTES", 2**30)


def read_only(path, monkeypatch):
    path.chmod(0o400)
    if os.geteuid() == 0:  # root may write to any file
        monkeypatch.setattr(os, "access", lambda name, mode: os.stat(name).st_mode & 0o200)
    return lambda: path.chmod(0o600)


def damaged(path, monkeypatch):
    held = path.read_bytes()
    path.write_bytes(held[:4096] + b"\xff" * len(held[4096:]))


def truncated(path, monkeypatch):
    os.truncate(path, 5000)


def without_folder(path, monkeypatch):
    path.unlink(), path.parent.rmdir()
    return path.parent.mkdir


TROUBLES = {
    locked: "is locked",
    full: "is full",
    read_only: "is read-only",
    damaged: "is damaged",
    truncated: "is damaged",
    without_folder: "folder that does not exist",
}


def has_learned(path, since):
    sql = f"SELECT 1 FROM records WHERE name LIKE 'site%' AND expires >= {since + DAY}"
    try:
        return path.exists() and query(path, sql)
    except sqlite3.DatabaseError:
        return False


@pytest.mark.parametrize("trouble", TROUBLES)
async def test_calls_go_on_with_one_warning_and_the_store_recovers(
    trouble, path, file_url, fake, warnings, monkeypatch, restless
):
    with closing(open_store(file_url, fake.clock)) as earlier:
        wait_until(earlier.shared_secret)
    mend = trouble(path, monkeypatch)
    with LangCache(store=file_url, clock=fake.clock) as cache:
        model = cache.wrap(fake.chat_model(CLAUDE))
        await model.ainvoke([SYSTEM, HumanMessage("Hello")])
        history = converse(model, 3)
        assert fake.requests[-1].read_tokens == fake.requests[-2].input_tokens
        wait_until(warnings)
        mend and mend()
        fake.clock.advance(1)
        wait_until(lambda: converse(model, 1, history, 5) and has_learned(path, fake.clock.now()))
    [warning] = warnings()
    assert TROUBLES[trouble] in warning and str(path) in warning


@pytest.mark.parametrize("pattern", ["state.db", "state.db*"])
def test_workers_meet_again_after_the_file_is_deleted(pattern, path, store, file_url, warnings):
    store.commit(ADD_ONE)
    flushed(store)
    for each in path.parent.glob(pattern):
        each.unlink()
    with closing(open_store(file_url, store.clock)) as other:
        assert stored(other) is None
        for worker in store, other, store:
            worker.commit(ADD_ONE)
            flushed(worker)
        assert stored(other) == 4, "the first worker brings back what it knew"
    assert ["was deleted" in warning for warning in warnings()] == [True]
    assert query(path, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("pattern", ["*-wal", "*-shm", "*-*"])
def test_workers_meet_again_after_the_log_is_deleted(pattern, path, store, file_url, restless):
    store.shared_secret()
    fill(store, 2)
    for each in path.parent.glob(pattern):
        each.unlink()

    def meet():
        marker = os.urandom(8)
        other.commit([BLOBS.put(b"key", marker)])
        flushed(other)
        return stored(store, BLOBS) == marker

    with closing(open_store(file_url, store.clock)) as other:
        wait_until(meet, 5)


FORKS = """
import os, sys, threading
from langcache.planning.tables import Table
from langcache.state import shared
from langcache.state.urls import open_store
from langcache.testing import VirtualClock

shared.TIMEOUT_S, shared.TRIES = 10, 1000
COUNTS, store = Table("counts", int, 10, 10**7), open_store(sys.argv[1], VirtualClock())
# With nothing stored, a child would offer its own copy, which holds its parent's updates too.
first = open_store(sys.argv[1], VirtualClock())
first.commit([COUNTS.put(b"key", 0)])
first.close()

def count():
    for _ in range(50):
        store.load([(COUNTS, b"key")], os.urandom(8), 1)
        store.commit([COUNTS.change(b"key", lambda old: (old or 0) + 1)])

threads = [threading.Thread(target=count) for _ in range(2)]
[thread.start() for thread in threads]
for _ in range(4):
    if not os.fork():
        count()
        break
else:
    [thread.join() for thread in threads]
    store.close()
    [os.wait() for _ in range(4)]
"""


def test_threads_and_forked_children_lose_no_update(path, store, file_url):
    command = [sys.executable, "-W", "ignore", "-c", FORKS, file_url]
    assert subprocess.run(command, capture_output=True, timeout=120).stderr == b""
    assert stored(store, COUNTS) == 300 and query(path, "PRAGMA integrity_check") == [("ok",)]
