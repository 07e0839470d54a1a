"""With compaction, and across workers."""

import socket
import subprocess
import time

import pytest
import redis
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage

from langcache import LangCache
from langcache.compaction.settings import Compaction
from langcache.state.shared import SharedStore
from langcache.testing import Fault
from tests import needs
from tests.fallback.routes import Chat, route, trace
from tests.helpers import text


def grow(fake, agent, messages, turns):
    for _ in range(turns):
        fake.clock.advance(120)
        asked = HumanMessage(text(3000, len(messages)))
        messages = agent.invoke({"messages": [*messages, asked]})["messages"]
    return messages


def test_a_summary_is_made_on_the_warm_backup_and_the_return_follows(fake, cache, pair):
    middleware = cache.middleware(compact=Compaction(trigger=20_000, keep=4000))
    agent = create_agent(pair(), system_prompt=text(2000), middleware=[middleware])
    fake.fail(Fault(529), seconds=300, provider="anthropic")
    grow(fake, agent, [], 9)
    served = [call for call in cache.report().calls if not call.error]
    at = [call.kind for call in served].index("summary")
    assert {call.provider for call in served[: at + 1]} == {"vertex"}
    assert served[at].read_tokens > 0.75 * served[at].input_tokens
    assert {call.provider for call in served[at + 1 :]} == {"anthropic"}
    assert cache.report().cost_usd == pytest.approx(fake.cost_usd)


def test_a_summary_falls_back_too(fake, cache, pair):
    middleware = cache.middleware(compact=Compaction(trigger=20_000, keep=4000))
    agent = create_agent(pair(), system_prompt=text(2000), middleware=[middleware])
    messages = grow(fake, agent, [], 5)
    fake.fail(Fault(529), provider="anthropic")
    grow(fake, agent, [*messages, HumanMessage(text(4000))], 1)
    summaries = [call for call in cache.report().calls if call.kind == "summary"]
    assert summaries[0].error and (summaries[-1].provider, summaries[-1].error) == ("vertex", None)


@pytest.fixture
def url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [needs.program("redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "--save", ""], cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            next(line for line in server.stdout if b"Ready to accept" in line)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.terminate()


def test_workers_share_routes_and_health_in_one_trip_when_healthy(fake, url, monkeypatch):
    caches = [LangCache(clock=fake.clock, store=url) for _ in range(4)]
    workers = [cache.fallback(route(fake, "claude"), route(fake, "vertex")) for cache in caches]
    trips, fetch = [], SharedStore._read
    monkeypatch.setattr(SharedStore, "_read", lambda *args: trips.append(1) or fetch(*args))

    def turn(chat, worker, after=200):
        chat.model = workers[worker]
        trips.clear()
        went = chat.turn(after)
        while caches[worker]._engine.store._flusher:
            time.sleep(0.002)
        return went

    chat = Chat(fake, None)
    assert turn(chat, 0) == turn(chat, 0) == ["anthropic"]
    assert len(trips) == 1
    fake.fail(Fault(401), seconds=500, provider="anthropic")
    assert turn(chat, 0) == ["anthropic!", "vertex"]
    assert turn(Chat(fake, None, seed=1), 1, after=1) == ["vertex"]
    assert [turn(chat, worker) for worker in (2, 3, 0, 2)] == [["vertex"]] * 4
    assert fake.requests[-1].read_tokens > 100_000
    assert trace(fake).count("anthropic!") == 1
    with redis.Redis.from_url(url) as client:
        stored = b"".join(client.mget(client.keys("*stay*")))
    assert stored and chat.history[1].text[:20].encode() not in stored
    for cache in caches:
        cache.close()
