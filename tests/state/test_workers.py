"""Four worker processes behind round-robin, against the fake provider on loopback."""

import itertools
import multiprocessing
import random

import pytest
from langchain_core.messages import HumanMessage, ToolMessage

from benchmarks.prefixes import OLDER_ACCOUNT
from benchmarks.workloads import HEALTHY, LEAKING
from langcache import LangCache
from langcache.state import shared
from langcache.testing import FakeProvider, Reply, VirtualClock
from tests.helpers import LOOKUP, SYSTEM, text
from tests.state.conftest import settle


def work(pipe, provider_url, store_url):
    shared.TIMEOUT_S = 10
    clock = VirtualClock()
    cache = LangCache(store=store_url, keep_alive=True, clock=clock)
    model = cache.wrap(FakeProvider().chat_model("anthropic:claude-sonnet-5-5", via=provider_url))
    while True:
        now, messages, tools = pipe.recv()
        clock.set(now)
        reply = messages and (model.bind_tools(tools) if tools else model).invoke(messages)
        settle(cache)
        pipe.send(reply)


class Pool:
    def __init__(self, fake, provider_url, store_url, size):
        self.fake, self.workers, self._turn = fake, [], itertools.count()
        context = multiprocessing.get_context("spawn")
        for _ in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=work, args=(theirs, provider_url, store_url))
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        while self.workers:
            self.kill_one()

    def kill_one(self):
        process, _ = self.workers.pop()
        process.kill()
        process.join()

    def invoke(self, messages, tools):
        _, pipe = self.workers[next(self._turn) % len(self.workers)]
        pipe.send((self.fake.clock.now(), messages, tools))
        return pipe.recv()

    def pause(self, seconds):
        for _ in range(seconds // 5):
            self.fake.clock.advance(5)
            for _, pipe in self.workers:
                pipe.send((self.fake.clock.now(), None, None))
            for _, pipe in self.workers:
                pipe.recv()

    def run_mix(self, seed, midway=()):
        kinds = (HEALTHY | LEAKING).values()
        running = [
            (kind(random.Random(f"{seed}{n}"), 0.2, 9), None) for n, kind in enumerate(kinds)
        ]
        count = 0
        while running:
            count += 1
            if count in midway:
                midway[count]()
            steps, reply = running.pop(0)
            try:
                step = steps.send(reply)
            except StopIteration:
                continue
            self.fake.script(step.reply)
            running.append((steps, self.invoke(step.prompts[0], step.tools)))
        return count

    def run_slow_tools(self):
        """Returns the pings in each of three pauses that outlast the entry."""
        history, pings = [SYSTEM, HumanMessage(text(20_000))], []
        for _ in range(3):
            self.fake.script(Reply(tool_calls=[{"name": "lookup", "args": {}}]))
            history.append(self.invoke(history, [LOOKUP]))
            history.append(ToolMessage("Done.", tool_call_id=history[-1].tool_calls[0]["id"]))
            before = len(self.fake.requests)
            self.pause(400)
            pings.append(len(self.fake.requests) - before)
        return pings


def test_four_workers_bill_as_one_and_survive_losses(shared_url, request, tmp_path):
    is_redis = shared_url.startswith("redis")
    lose = request.getfixturevalue("server").kill if is_redis else (tmp_path / "state.db").unlink
    bills = []
    for size, store_url in (1, None), (4, shared_url):
        fake = FakeProvider(assume=OLDER_ACCOUNT)
        with fake.serve() as url, Pool(fake, url, store_url, size) as pool:
            assert pool.run_slow_tools() == [1, 1, 1]
            pool.run_mix(seed=0)
            bills.append(fake.input_cost_usd)
            if store_url:
                assert pool.run_mix(seed=1, midway={15: pool.kill_one, 40: lose}) > 40
        assert {request.status for request in fake.requests} == {200}
    # The mix has a timestamp, which workers divide one turn later than a single process does.
    assert bills[1] == pytest.approx(bills[0], rel=0.02)


def test_a_new_worker_expects_to_read_the_piece_that_another_divided_off(shared_url, fake):
    model = fake.chat_model("anthropic:claude-sonnet-5-5")
    options = {"clock": fake.clock, "store": shared_url}
    with LangCache(**options) as old, LangCache(**options) as new:
        for number, cache in enumerate([old] * 4 + [new]):
            cache.wrap(model).invoke(f"{text(20_000)}\nQuestion {number}?")
            settle(cache)
        (call,) = new.report().calls
    assert call.read_tokens > 15_000
    assert call.expected_input_cost_usd == pytest.approx(call.input_cost_usd, rel=0.2)
