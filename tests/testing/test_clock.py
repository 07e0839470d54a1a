"""The virtual clock."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from langcache.testing import VirtualClock


@pytest.fixture
def clock():
    return VirtualClock(start=0)


def test_timers_run_in_order_at_their_own_time(clock):
    seen = []
    clock.call_at(5, lambda: seen.append(clock.now()))
    clock.call_at(2, lambda: clock.call_at(3, lambda: seen.append(clock.now())))
    clock.call_at(4, lambda: seen.append("cancelled")).cancel()
    clock.call_at(20, lambda: seen.append(clock.now()))
    clock.advance(10)
    assert (seen, clock.now()) == ([3, 5], 10)
    clock.sleep(15)
    assert (seen, clock.now()) == ([3, 5, 20], 25)


def test_time_cannot_go_back(clock):
    with pytest.raises(ValueError, match="cannot go back"):
        clock.advance(-1)


def test_a_timer_may_sleep_or_wait_for_a_thread_that_sleeps(clock):
    sleeper = threading.Thread(target=clock.sleep, args=(4,))
    clock.call_at(1, lambda: clock.sleep(2))
    clock.call_at(2, lambda: (sleeper.start(), sleeper.join()))
    clock.advance(2)
    assert clock.now() == 7


def test_sleeps_in_threads_overlap(clock):
    def nap(seconds):
        clock.sleep(seconds)
        clock.sleep(seconds)
        return clock.now()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(nap, range(1, 9))) == list(range(2, 17, 2))


async def test_sleeps_in_tasks_overlap_however_each_gets_there(clock):
    async def nap(seconds):
        for _ in range(seconds):
            await asyncio.to_thread(sum, range(1000))
        await clock.asleep(seconds)
        return clock.now()

    assert await asyncio.gather(*map(nap, range(1, 9))) == list(range(1, 9))


async def test_a_cancelled_sleep_moves_no_time(clock):
    long = asyncio.create_task(clock.asleep(100))
    await clock.asleep(1)
    long.cancel()
    await asyncio.gather(long, return_exceptions=True)
    assert clock.now() == 1


def test_no_collection_can_start_while_a_sleeper_lists_the_threads(clock, monkeypatch):
    """On Python 3.11, a finaliser that started a thread there would hang the process."""
    frames, collecting, done = sys._current_frames, set(), threading.Event()
    monkeypatch.setattr(sys, "_current_frames", lambda: collecting.add(gc.isenabled()) or frames())
    threading.Thread(target=done.wait, daemon=True).start()
    clock.sleep(1)
    done.set()
    assert collecting == {False}
    assert gc.isenabled()
