"""Budgets hold across workers that share a file or Redis."""

import asyncio
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from langcache import Budget, BudgetExceededError, LangCache
from langcache.clock import SystemClock
from langcache.planning.rules import DAY
from langcache.state import shared, sqlite_client
from langcache.state.counters import Addition
from langcache.state.urls import open_store
from langcache.testing import FakeProvider
from tests.engine.test_budgets import CLAUDE, limited, spend
from tests.helpers import text
from tests.state.conftest import settle, wait_until
from tests.state.test_sqlite import fill

LIMIT_USD, OUTPUT_TOKENS, EACH = 0.25, 500, 32


def work(barrier, provider_url, store_url, timeout_s):
    """Make 32 calls at once in threads, and then 32 in tasks, each time under a new budget."""
    shared.TIMEOUT_S = timeout_s
    shared.COUNTERS_TIMEOUT_S = max(timeout_s, shared.COUNTERS_TIMEOUT_S)
    with LangCache(store=store_url, budgets=[Budget(LIMIT_USD, per="wave")]) as cache:
        bare = FakeProvider().chat_model(CLAUDE, via=provider_url, max_tokens=OUTPUT_TOKENS)
        model, names = cache.wrap(bare), [f"{os.getpid()} {n}" for n in range(EACH)]

        def call(name):
            with suppress(BudgetExceededError):
                model.invoke(f"sync {text(2000, name)}", {"metadata": {"wave": "sync"}})

        async def acall(name):
            with suppress(BudgetExceededError):
                await model.ainvoke(f"async {text(2000, name)}", {"metadata": {"wave": "async"}})

        async def all_at_once():
            await asyncio.gather(*map(acall, names))

        barrier.wait()
        with ThreadPoolExecutor(EACH) as pool:
            list(pool.map(call, names))
        barrier.wait()
        asyncio.run(all_at_once())


def spent_by_two_workers(store_url, timeout_s):
    """The provider's bill for each wave of 64 calls, and the cost of one call."""
    fake, context = FakeProvider(SystemClock(), latency=0.5), multiprocessing.get_context("spawn")
    fake.respond = lambda request: text(OUTPUT_TOKENS - 20)
    with fake.serve() as url:
        arguments = context.Barrier(2, timeout=120), url, store_url, timeout_s
        workers = [context.Process(target=work, args=arguments) for _ in range(2)]
        for step in context.Process.start, context.Process.join:
            list(map(step, workers))
    assert [worker.exitcode for worker in workers] == [0, 0]
    waves = [[r for r in fake.requests if wave in r.raw] for wave in (b'"sync ', b'"async ')]
    return [sum(each.cost_usd for each in wave) for wave in waves], fake.requests[0].cost_usd


def test_64_concurrent_calls_on_two_workers_stay_within_the_bound(shared_url):
    (blocking, asynchronous), one_call = spent_by_two_workers(shared_url, 10)
    # Only a call site's first calls are admitted without counting their own output.
    assert LIMIT_USD / 2 < blocking <= LIMIT_USD + one_call / 2
    assert LIMIT_USD / 2 < asynchronous <= LIMIT_USD + one_call / 2


def test_a_count_outlasts_a_restart_a_new_secret_and_a_new_limit(fake, shared_url, warnings):
    cache, model = limited(fake, Budget(0.03, period="month"), store=shared_url)
    spend(model, run=1)
    cache.close()
    cache, model = limited(
        fake, Budget(0.06, period="month"), store=shared_url, secret=os.urandom(32)
    )
    assert spend(model, run=2).spent_usd == pytest.approx(fake.cost_usd)
    assert 0.05 < fake.cost_usd <= 0.06 and not any("restart" in each for each in warnings())


def test_a_call_that_never_ends_counts_as_expected_and_blocks_no_more(fake, shared_url):
    (dead, first), (living, second) = (limited(fake, Budget(0.1), store=shared_url) for _ in "ab")
    fake.respond = lambda request: text(200)
    stream = first.stream(text(2000))  # its worker will never book it
    next(stream), settle(dead)
    held = spend(second).spent_usd - living.report().totals.cost_usd
    assert fake.requests[0].cost_usd < held < 0.02
    stream.close()


def test_room_that_another_worker_gives_back_is_used(fake, shared_url):
    (one, first), (_, second) = (limited(fake, Budget(0.02), store=shared_url) for _ in "ab")
    stream = first.stream(text(2000))
    next(stream)
    with pytest.raises(BudgetExceededError):
        second.invoke(text(3000))
    list(stream), settle(one)
    second.invoke(text(3000))


def test_in_an_outage_each_worker_may_spend_what_was_left_and_then_reports_it(
    fake, shared_url, monkeypatch, restless, warnings
):
    workers = [limited(fake, Budget(0.05), store=shared_url) for _ in "ab"]
    for cache, model in workers * 2:
        model.invoke(text(1000, len(fake.requests))), settle(cache)
    before, down = fake.cost_usd, threading.Event()
    down.set()
    monkeypatch.setattr(shared, "COUNTERS_TIMEOUT_S", 0.1)
    client = type(workers[0][0]._engine.store._client)

    def failing(method):
        def call(*arguments):
            if down.is_set():
                raise TimeoutError
            return method(*arguments)

        return call

    for name in "read", "write", "add":
        monkeypatch.setattr(client, name, failing(getattr(client, name)))
    for n, (_, model) in enumerate(workers):
        spend(model, worker=n)
    assert 0.05 < fake.cost_usd <= 0.05 + (0.05 - before * 3 / 4)
    assert sum("before the timeout" in each for each in warnings()) == 2
    down.clear()
    monkeypatch.setattr(shared, "COUNTERS_TIMEOUT_S", 10)
    for cache, _ in workers:
        cache.close()
    _, model = limited(fake, Budget(0.05), store=shared_url)
    assert spend(model).spent_usd == pytest.approx(fake.cost_usd)


def test_a_full_file_keeps_its_counters_until_they_expire(fake, file_url, patient, monkeypatch):
    monkeypatch.setattr(sqlite_client, "MAX_RECORDS_BYTES", 2**20)
    store, now = open_store(file_url, fake.clock), fake.clock.now()

    def add(amount, at):
        return store._client.add([Addition("a", amount, at + DAY, b"")], at)[0][0]

    add(5, now), fill(store, 100)
    assert (add(-2, now), add(1, now + DAY)) == (3, 1)


def test_a_count_is_right_after_redis_loses_an_answer_or_its_data(
    fake, server, patient, monkeypatch
):
    cache, model = limited(fake, Budget(0.1), store=server.url)
    client, lost = cache._engine.store._client, []
    add = client.add

    def loses_every_third_answer(*arguments):
        lost.append(add(*arguments))
        if len(lost) % 3 == 0:
            raise TimeoutError
        return lost[-1]

    def stored():
        return spend(limited(fake, Budget(0.1), store=server.url)[1], 100_000).spent_usd

    with monkeypatch.context() as patch:
        patch.setattr(client, "add", loses_every_third_answer)
        for n in range(5):
            model.invoke(text(2000, n)), settle(cache)
    cache._engine.store.sync_counters(), cache._engine.store.sync_counters()
    assert stored() == pytest.approx(fake.cost_usd)
    server.client.flushall()
    model.invoke("Hi"), cache.close()
    assert stored() == pytest.approx(fake.cost_usd)


def test_a_budget_is_still_shared_after_one_error_or_while_reads_fail(
    fake, shared_url, monkeypatch
):
    (one, first), (other, second) = (limited(fake, Budget(0.02), store=shared_url) for _ in "ab")
    spend(first), settle(one)
    client, sent = other._engine.store._client, len(fake.requests)
    add, errors = client.add, [TimeoutError()]

    def fails(*arguments):
        raise TimeoutError

    monkeypatch.setattr(client, "read", fails)
    monkeypatch.setattr(client, "add", lambda *a: fails(errors.pop()) if errors else add(*a))
    spend(second, 4000)
    assert len(fake.requests) == sent


def test_many_counters_are_sent_in_batches_and_a_forked_child_sends_none_again(shared_url):
    store = open_store(shared_url, SystemClock())
    expiries = {f"counter:{n}": store.clock.now() + DAY for n in range(1000)}
    store.counters.add(expiries, 3)
    child = multiprocessing.get_context("fork").Process(target=store.sync_counters)
    child.start(), child.join()
    store.publish_counters()
    wait_until(lambda: not store.counters.unsent)
    other = open_store(shared_url, SystemClock())
    counters = other.counters.add(expiries, 0)
    other.sync_counters()
    assert {each.others for each in counters} == {3}
