"""What a file and Redis share: the deadline, merged updates, other releases and the secret."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from msgspec import defstruct

from langcache.planning.rules import DAY
from langcache.planning.tables import Table
from langcache.state import shared
from langcache.state.urls import open_store
from langcache.testing import VirtualClock
from tests.state.conftest import flushed, wait_until

COUNTS = Table("counts", int, capacity=10, lifetime=45 * DAY)
KEYS = [(COUNTS, b"key")]
ADD_ONE = [COUNTS.change(b"key", lambda old: (old or 0) + 1)]


@pytest.fixture
def connect(shared_url):
    with ExitStack() as stores:
        yield lambda: stores.enter_context(closing(open_store(shared_url, VirtualClock())))


def stored(store, table=COUNTS):
    store.load([(table, b"key")])
    return store.get(table, b"key")


def test_a_worker_adds_to_what_others_have_learned_since_it_last_looked(connect):
    for store in [connect(), connect()] * 3:
        store.commit(ADD_ONE)
        flushed(store)
    assert stored(connect()) == 6


def test_a_worker_that_began_during_an_outage_erases_no_learning(connect, monkeypatch, restless):
    earlier, later = connect(), connect()
    earlier.commit(ADD_ONE * 40)
    flushed(earlier)
    with monkeypatch.context() as outage:
        outage.setattr(later._client, "read", None)
        assert stored(later) is None
        later.commit(ADD_ONE)
        flushed(later)
    wait_until(lambda: stored(later) in (40, 41))
    assert stored(connect()) in (40, 41)


def test_one_worker_holds_a_lease_until_it_releases_it(connect):
    first, second = connect(), connect()
    assert [store.load(KEYS, b"lease", 600) for store in (first, second)] == [True, False]
    first.release(b"lease")
    flushed(first)
    assert second.load(KEYS, b"lease", 600)


@pytest.mark.parametrize(
    "fields", [[("b", int), ("a", int)], [("a", int)], [("a", int), ("b", str)]]
)
def test_a_record_of_another_release_is_absent(connect, warnings, fields):
    def table(fields):
        return Table("site", defstruct("Site", fields, array_like=True), capacity=10, lifetime=DAY)

    ours, theirs, store = table([("a", int), ("b", int)]), table(fields), connect()
    store.commit([ours.put(b"key", ours.kind(1, 2))])
    flushed(store)
    assert stored(connect(), ours) == ours.kind(1, 2)
    assert stored(connect(), theirs) is None and warnings() == []


def test_workers_that_start_together_agree_on_a_secret(connect):
    with ThreadPoolExecutor(6) as pool:
        [secret] = set(pool.map(lambda store: store.shared_secret(), [connect() for _ in range(6)]))
    assert len(secret) == 32 and asyncio.run(connect().ashared_secret()) == secret
    assert open_store(None, VirtualClock()).shared_secret() is None


def test_only_a_secret_that_was_read_outlasts_the_store(server, patient):
    early, late = (open_store(server.url, VirtualClock()) for _ in range(2))
    secret = early.shared_secret()
    assert [server.client.ttl(key) for key in server.client.scan_iter()] == [-1]
    server.kill()
    assert secret and early.shared_secret() == secret and late.shared_secret() is None


async def test_no_call_outlasts_the_deadline_whatever_hangs(connect, monkeypatch, warnings):
    store, over = connect(), threading.Event()
    monkeypatch.setattr(shared, "TIMEOUT_S", 0.01)
    for name in "read", "write", "secret", "close":
        monkeypatch.setattr(store._client, name, lambda *_: over.wait())
    store.commit(ADD_ONE)
    assert await store.aload(KEYS, b"lease", 1) and await store.ashared_secret() is None
    assert store.shared_secret() is None
    wait_until(lambda: store.load(KEYS) and warnings())
    store.close()
    assert ["before the timeout" in warning for warning in warnings()] == [True]
    over.set()


SHORT_LIVED = """
import multiprocessing, sys, time
from langcache.planning.tables import Table
from langcache.state import shared
from langcache.state.urls import open_store
from langcache.testing import VirtualClock

def work():
    write = store._client.write
    store._client.write = lambda *arguments: time.sleep(0.2) or write(*arguments)
    store.commit([Table("counts", int, 10, 10**7).change(b"key", lambda old: (old or 0) + 1)])

shared.TIMEOUT_S = 10
store = open_store(sys.argv[1], VirtualClock())
store.shared_secret()
child = multiprocessing.get_context("fork").Process(target=work)
child.start(), child.join()
work()
"""


def test_a_process_and_its_child_flush_as_they_exit(connect, shared_url):
    subprocess.run([sys.executable, "-c", SHORT_LIVED, shared_url], check=True, timeout=60)
    assert stored(connect()) == 2
