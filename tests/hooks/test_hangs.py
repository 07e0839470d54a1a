"""Finalisers, forks and forgotten caches leave no lock held and no thread running."""

import gc
import os
import signal
import subprocess
import sys
import threading

import pytest

from langcache import LangCache
from langcache.testing import FakeProvider
from tests.helpers import SYSTEM
from tests.state.conftest import wait_until

CLAUDE = "anthropic:claude-sonnet-5-5"


def test_an_abandoned_stream_is_booked_outside_the_collection(fake):
    lock, booked = threading.Lock(), []

    def on_call(call):
        with lock:
            booked.append(call)

    cache = LangCache(clock=fake.clock, on_call=on_call)
    cycle = [cache.wrap(fake.chat_model(CLAUDE)).stream([SYSTEM, "Hi"])]
    cycle.append(cycle), next(cycle[0])

    def collect():
        with lock:  # as any lock may be, ours or the application's
            gc.collect()

    del cycle
    collector = threading.Thread(target=collect, daemon=True)
    collector.start(), collector.join(30)
    assert not collector.is_alive()
    wait_until(lambda: booked)
    assert booked[0].write_tokens == fake.requests[0].write_tokens


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_inherits_no_held_lock():
    cache = LangCache(keep_alive=True)
    model, engine = cache.wrap(FakeProvider().chat_model(CLAUDE)), cache._engine
    model.invoke([SYSTEM, "Hi"])
    held, done = threading.Event(), threading.Event()

    def hold():
        with engine.store._lock, engine.store.texts._lock, engine.clock._changed:
            held.set(), done.wait()

    threading.Thread(target=hold).start(), held.wait()
    if not (pid := os.fork()):
        signal.alarm(30)
        model.invoke([SYSTEM, "Hello"])
        os._exit(cache.report().calls[-1].read_tokens == 0)
    done.set(), cache.close()
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize("keep_alive", [True, False])
def test_no_thread_outlives_its_cache(closed, keep_alive, fake):
    before, cache = set(threading.enumerate()), LangCache(keep_alive=keep_alive)
    call = threading.Thread(
        target=cache.wrap(fake.chat_model(CLAUDE)).invoke, args=[[SYSTEM, "Hi"]]
    )
    call.start(), call.join()
    assert set(threading.enumerate()) - before
    if closed:
        cache.close()
    else:
        del cache, call
        wait_until(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before, 10)
    assert set(threading.enumerate()) <= before


OFF = """
import gc
import anthropic
from langgraph.graph import StateGraph
before = StateGraph.compile, [*gc.callbacks]
from langcache import Compaction, LangCache
from langcache.testing import FakeProvider
model = FakeProvider().chat_model("anthropic:claude-sonnet-5-5")
LangCache().wrap(model).invoke("Hi")
assert not hasattr(type(model)._generate, "langcache_shim")
LangCache().install()
model.invoke("Hi")
assert (StateGraph.compile, gc.callbacks) == before
LangCache().wrap(model, compact=Compaction(trigger=9000, keep=1000)).invoke("Hi")
assert not hasattr(anthropic.Anthropic.request, "langcache_patch")
"""


def test_mode_off_patches_only_what_it_needs():
    environment = os.environ | {"LANGCACHE_MODE": "off"}
    assert subprocess.run([sys.executable, "-c", OFF], env=environment).returncode == 0


SWITCHED = """
import gc
from langcache import LangCache
from langcache.testing import FakeProvider
cache, before = LangCache(mode="off"), len(gc.callbacks)
model = cache.wrap(FakeProvider().chat_model("anthropic:claude-sonnet-5-5"))
model.invoke("Hi", {"metadata": {"langcache_mode": "optimize"}})
assert len(gc.callbacks) == before + 1 and cache.report().calls
"""


def test_a_run_that_leaves_mode_off_gets_the_patches():
    assert subprocess.run([sys.executable, "-c", SWITCHED]).returncode == 0
