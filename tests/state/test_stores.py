"""One suite for all stores: one worker in memory, or three that share a file or Redis in turn."""

import asyncio
import itertools
import random
import signal
import subprocess
import sys

import pytest
from langchain_core.messages import HumanMessage

from benchmarks.prefixes import OLDER_ACCOUNT
from benchmarks.workloads import HEALTHY, LEAKING
from langcache import LangCache
from langcache.testing import FakeProvider, Reply
from tests.helpers import LOOKUP, SYSTEM, converse, text
from tests.state.conftest import PASSWORD, settle, wait_until

CLAUDE = "anthropic:claude-sonnet-5-5"


class Workers:
    def __init__(self, fake, url, spec=CLAUDE, **options):
        count = 3 if url else 1
        self.caches = [LangCache(store=url, clock=fake.clock, **options) for _ in range(count)]
        self.models = [cache.wrap(fake.chat_model(spec)) for cache in self.caches]
        self._turns = itertools.cycle(self.models)

    def invoke(self, messages, config=None, tools=()):
        model = next(self._turns)
        reply = (model.bind_tools(tools) if tools else model).invoke(messages, config)
        settle(*self.caches)
        return reply

    def calls(self):
        return [call for cache in self.caches for call in cache.report().calls]


@pytest.fixture(params=["memory", "sqlite", "redis"])
def url(request, patient, file_url):
    if request.param == "redis":
        return request.getfixturevalue("server").url
    return file_url if request.param == "sqlite" else None


def bill(workload, url):
    fake = FakeProvider(assume=OLDER_ACCOUNT)
    workers, steps, reply = Workers(fake, url), workload(random.Random(1), 0.3), None
    while True:
        try:
            step = steps.send(reply)
        except StopIteration:
            return fake.input_units
        fake.script(step.reply)
        reply = workers.invoke(step.prompts[0], tools=step.tools)
        fake.clock.advance(5)


@pytest.mark.parametrize("name", sorted(set(HEALTHY | LEAKING) - {"fan-out", "contract"}))
def test_workers_learn_as_one_process_does(name, url):
    workload = (HEALTHY | LEAKING)[name]
    # A short first question is hashed for no other worker, so the first change goes unnoticed.
    allowed = 0.12 if name == "timestamp" else 0.02
    assert bill(workload, url) == pytest.approx(bill(workload, None), rel=allowed)


def test_a_conversation_is_followed_and_its_misses_explained(url, fake):
    workers = Workers(fake, url)
    history = converse(workers, 4)
    fake.clock.advance(400)
    converse(workers, 1, history)
    calls = sorted(workers.calls(), key=lambda call: call.turn)
    assert len({call.conversation for call in calls}) == 1
    assert [call.miss and call.miss.cause for call in calls] == [
        "cold",
        None,
        None,
        None,
        "expired",
    ]


def test_pauses_are_learned_together(url, fake):
    converse(Workers(fake, url), 20, between=lambda: fake.clock.advance(420))
    assert all(request.read_tokens for request in fake.requests[14:])


def test_each_expiry_gets_one_ping(url, fake):
    workers = Workers(fake, url, keep_alive=True)
    fake.respond = lambda request: Reply(tool_calls=[{"name": "lookup", "args": {}}])
    for _ in range(3):  # the same prefix, in the hands of every worker
        workers.invoke([SYSTEM, HumanMessage(text(20_000))], tools=[LOOKUP])
    for _ in range(60):
        fake.clock.advance(10)
        settle(*workers.caches)
    assert [round(ping.at - fake.requests[0].at) for ping in fake.requests[3:]] == [285, 570]


async def test_one_of_them_writes_a_cold_prefix(url):
    from langcache.clock import SystemClock

    fake = FakeProvider(SystemClock(), latency=0.5)
    models = Workers(fake, url).models * 3
    await asyncio.gather(*(m.ainvoke([SYSTEM, HumanMessage(str(n))]) for n, m in enumerate(models)))
    assert sum(request.write_tokens >= 3000 for request in fake.requests) == 1


def test_redis_holds_versioned_expiring_keys_and_no_text(server, fake, patient):
    for secret in "one", "two":
        history = [SYSTEM, HumanMessage("The password is swordfish.")]
        converse(Workers(fake, server.url, secret=secret), 3, history)
    keys = server.client.keys()
    assert all(key.startswith(b"langcache:2:") and server.client.ttl(key) > 0 for key in keys)
    assert len([key for key in keys if b":ttl:" in key]) == 2, "each secret gives other hashes"
    stored = b"".join(server.client.mget(keys))
    assert b"swordfish" not in stored and SYSTEM.content[:12].encode() not in stored


def test_a_call_makes_one_round_trip_before_it_is_sent(shared_url, fake, reads):
    converse(Workers(fake, shared_url), 6)
    assert len(reads) == 6


@pytest.mark.parametrize("trouble", ["down", "slow"])
async def test_calls_go_on_without_redis_and_it_recovers(trouble, server, fake, warnings, restless):
    cache = LangCache(store=server.url, clock=fake.clock)
    model = cache.wrap(fake.chat_model(CLAUDE))
    history = converse(model, 2)
    settle(cache)
    server.kill() if trouble == "down" else server.process.send_signal(signal.SIGSTOP)
    await model.ainvoke([SYSTEM, HumanMessage("Hello")])
    converse(model, 3, history)
    assert fake.requests[-1].read_tokens == fake.requests[-2].input_tokens
    server.start() if trouble == "down" else server.process.send_signal(signal.SIGCONT)
    server.client.flushall()
    wait_until(lambda: converse(model, 1) and server.client.keys("langcache:2:site*"))
    [warning] = warnings()
    assert "Redis does not answer" in warning and PASSWORD not in warning


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (f"redis://:{PASSWORD}@127.0.0.1:port", "host or port"),
        (f"redis://:{PASSWORD}/@127.0.0.1", "percent-encoding"),
        (f"redis://:{PASSWORD}@127.0.0.1?colour=red", "an option is unknown"),
        (f"postgresql://me:{PASSWORD}@127.0.0.1", "sqlite:///relative.db"),
        ("state.db", "sqlite:///relative.db"),
        ("sqlite://state.db", "three slashes"),
        ("sqlite:///", "names a folder"),
        ("sqlite:///.", "names a folder"),
        ("sqlite:///:memory:", "store=None"),
        ("sqlite:///state.db?mode=ro", "no options"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(bad, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        LangCache(store=bad)
    assert PASSWORD not in str(raised.value)


def test_redis_holds_no_hash_of_a_short_message_alone(server, fake, patient):
    workers = Workers(fake, server.url)
    converse(workers, 2, [SYSTEM], tokens=4)
    sections = [
        held() for cache in workers.caches for held in cache._engine.parser._by_start.values()
    ]
    links = {block.digest for section in filter(None, sections) for block in section.blocks}
    keys = server.client.keys()
    stored = b"".join(keys + server.client.mget(keys))
    assert len(links) >= 4
    assert not [link for link in links if link in stored or link.hex().encode() in stored]


FORKING = """
import asyncio, os, signal, sys
from langcache import LangCache
from langcache.testing import FakeProvider
cache = LangCache(store=sys.argv[1], keep_alive=True)
model = cache.wrap(FakeProvider().chat_model("anthropic:claude-sonnet-5-5"))
asyncio.run(model.ainvoke("word " * 20000))
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
assert not cache._engine.clock._timers, "the parent's pings are its own"
asyncio.run(model.ainvoke("other " * 20000))
"""


def test_a_forked_worker_starts_afresh(shared_url):
    assert subprocess.run([sys.executable, "-c", FORKING, shared_url], timeout=120).returncode == 0


NIGHTLY = """
import sys
from langcache import LangCache
from langcache.state import shared
from langcache.testing import FakeProvider
from tests.helpers import text

shared.TIMEOUT_S, fake = 10, FakeProvider()
start, cache = fake.clock.now(), LangCache(store=sys.argv[1] or None, clock=fake.clock)
model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5"))
for day in sys.argv[2]:
    fake.clock.set(start + int(day) * 86400), fake.requests.clear()
    for number in range(30):
        model.invoke(text(3000, f"{day} {number}"))
        fake.clock.advance(60)
    print(sum(request.write_tokens > 0 for request in fake.requests))
"""


def test_a_nightly_job_learns_as_if_it_had_never_stopped(file_url, pytestconfig):
    def needless_writes(url, days):
        command = [sys.executable, "-c", NIGHTLY, url, days]
        return [*map(int, subprocess.check_output(command, cwd=pytestconfig.rootpath).split())]

    first, second = needless_writes(file_url, "0") + needless_writes(file_url, "1")
    assert second < first and [first, second] == needless_writes("", "01")
