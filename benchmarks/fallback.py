"""Fallback beside LangChain's own, against the fake provider. Every figure is simulated."""

import asyncio
import logging
import random
from concurrent.futures import ThreadPoolExecutor

import click
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from benchmarks.traffic import print_table, prose, question
from langcache import LangCache
from langcache.testing import FakeProvider, Fault

PRIMARY, BACKUP = "anthropic:claude-sonnet-5-5", "vertex:claude-sonnet-5-5"
OTHERS = ("openai:gpt-5.6-sol", "google_genai:gemini-3.5-flash", "deepseek:deepseek-v4-flash")
FAULTS = (
    *(Fault(status) for status in (500, 503, 529, 401)),
    Fault(429, retry_after=2),
    Fault(429, retry_after=40),
    Fault(quota=True),
    Fault(connection=True),
    Fault(stall=True),
    *(
        Fault(cut_after=events, ending=ending)
        for events in (1, -4)
        for ending in ("close", "drop", "error", "stall")
    ),
)


def agent_for(side, fake, system):
    primary, backup = fake.chat_model(PRIMARY), fake.chat_model(BACKUP)
    if side == "langcache":
        model = LangCache(clock=fake.clock).fallback(primary, backup)
        return create_agent(model, system_prompt=system)
    # This order lets the stock middleware mark the backup's requests too.
    middleware = [ModelFallbackMiddleware(backup), AnthropicPromptCachingMiddleware()]
    return create_agent(primary, system_prompt=system, middleware=middleware)


def primary_down(side, conversations, at_once, seed):
    """Returns the turns answered and the requests that failed."""
    fake, rng = FakeProvider(latency=0.2, keep_bodies=False), random.Random(seed)
    agent = agent_for(side, fake, prose(rng, 2000))
    fake.fail(Fault(529), provider="anthropic")

    async def converse(slots, questions):
        messages = []
        async with slots:
            for asked in questions:
                messages = (await agent.ainvoke({"messages": [*messages, asked]}))["messages"]
        return len(messages) // 2

    async def run():
        slots = asyncio.Semaphore(at_once)
        scripts = [[question(rng) for _ in range(3)] for _ in range(conversations)]
        return sum(await asyncio.gather(*(converse(slots, script) for script in scripts)))

    return asyncio.run(run()), sum(request.status != 200 for request in fake.requests)


def long_conversation(side, tokens, turns, outage_s, seed):
    """Its input cost, with turns a minute apart and an outage that begins with the fifth."""
    fake, rng = FakeProvider(keep_bodies=False), random.Random(seed)
    agent, messages = agent_for(side, fake, prose(rng, tokens)), []
    began = fake.clock.now()
    for turn in range(turns):
        fake.clock.set(began + 60 * turn)
        if turn == 4 and outage_s:
            fake.fail(Fault(529), seconds=outage_s, provider="anthropic")
        messages = agent.invoke({"messages": [*messages, question(rng)]})["messages"]
    return fake.input_units


def cold_miss(backup, tokens, seed):
    """The miss expected before a switch, and the bill for it over the same call when warm."""
    fake, rng = FakeProvider(), random.Random(seed)
    cache = LangCache(clock=fake.clock)
    model = cache.fallback(fake.chat_model(PRIMARY), fake.chat_model(backup), max_wait=0)
    history = [SystemMessage(prose(rng, tokens // 2)), HumanMessage(prose(rng, tokens // 2))]
    history += [model.invoke(history), HumanMessage(question(rng))]
    expected = model.estimate(history)[1].switch_cost_usd
    fake.fail(Fault(401), provider="anthropic")
    model.invoke(history)
    model.invoke(history)
    return expected, fake.requests[-2].input_cost_usd - fake.requests[-1].input_cost_usd


class Storm:
    """Conversations over three routes, of which the primary and one other may fail at any time."""

    ANSWER = "This is the whole answer, long enough to come in several pieces. " * 2

    def __init__(self, seed, turns=5):
        self.fake, self.turns = FakeProvider(keep_bodies=False), turns
        self.fake.respond = lambda request: self.ANSWER
        self._rng, specs = random.Random(seed), (PRIMARY, OTHERS[0], BACKUP)
        self._flaky = ["anthropic", self._rng.choice(["openai", "vertex"])]
        self.cache = LangCache(clock=self.fake.clock)
        self._model = self.cache.fallback(*map(self.fake.chat_model, specs))
        self.outcomes = []

    def run(self, conversations):
        """Half on threads and half as tasks. Returns how many turns ended in each way."""

        async def tasks(scripts):
            await asyncio.gather(*map(self._aconverse, scripts))

        scripts = [self._script() for _ in range(conversations)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(self._converse, scripts[::2]))
        asyncio.run(tasks(scripts[1::2]))
        return {name: self.outcomes.count(name) for name in ("whole", "cut", "lost", "garbled")}

    def _script(self):
        rng = self._rng
        return [
            (prose(rng, 3000), rng.random() < 0.5, rng.choice(FAULTS), rng.choice(self._flaky))
            for _ in range(self.turns)
        ]

    def _turns(self, script, history):
        for asked, streamed, fault, provider in script:
            self.fake.fail(fault, times=1 + len(history) % 3, provider=provider)
            history.append(HumanMessage(asked))
            yield streamed
            history.append(AIMessage(self.ANSWER))

    def _converse(self, script):
        for streamed in self._turns(script, history := []):
            shown, model = "", self._model
            try:
                for chunk in model.stream(history) if streamed else [model.invoke(history)]:
                    shown += chunk.text
                self._judge(shown, failed=False)
            except Exception:
                self._judge(shown, failed=True)
            self.fake.clock.sleep(30)

    async def _aconverse(self, script):
        for streamed in self._turns(script, history := []):
            shown = ""
            try:
                async for chunk in self._model.astream(history) if streamed else self._one(history):
                    shown += chunk.text
                self._judge(shown, failed=False)
            except Exception:
                self._judge(shown, failed=True)
            await self.fake.clock.asleep(30)

    async def _one(self, history):
        yield await self._model.ainvoke(history)

    def _judge(self, shown, failed):
        if failed and self.ANSWER.startswith(shown):
            self.outcomes.append("cut" if shown else "lost")
        else:
            self.outcomes.append("whole" if shown == self.ANSWER else "garbled")


@click.command(help=__doc__)
@click.option("--conversations", default=100, show_default=True)
@click.option("--at-once", default=20, show_default=True)
@click.option("--tokens", default=100_000, show_default=True)
@click.option("--storms", default=5, show_default=True, help="Seeded runs of random faults.")
@click.option("--seed", default=0, show_default=True)
def main(conversations, at_once, tokens, storms, seed):
    logging.getLogger("langcache").setLevel(logging.CRITICAL)
    sides = ("stock", "langcache")
    rows = [[side, *primary_down(side, conversations, at_once, seed)] for side in sides]
    print_table(["Primary down", "Turns answered", "Failed requests"], rows)

    rows = []
    for turns, outage_s in (20, 3), (20, 120), (20, 420), (60, 420):
        stock, ours = (
            long_conversation(side, tokens, turns, outage_s, seed)
            - long_conversation(side, tokens, turns, 0, seed)
            for side in sides
        )
        extras = (f"{units / 1000:.0f}k" for units in (stock, ours))
        rows.append([f"{outage_s} s", turns, *extras, f"{ours / stock:.2f}"])
    print_table(["Outage", "Turns", "Stock's extra spend", "Ours", "Ours ÷ stock"], rows)

    rows = []
    for backup in BACKUP, *OTHERS:
        expected, billed = cold_miss(backup, tokens, seed)
        rows.append([backup, f"${expected:.4f}", f"${billed:.4f}", f"{expected / billed - 1:+.1%}"])
    print_table(["Switch to", "Expected cold miss", "Billed", "Error"], rows)

    runs = [Storm(seed + n) for n in range(storms)]
    outcomes = [storm.run(conversations // 5) for storm in runs]
    failed = sum(bool(call.error) for storm in runs for call in storm.cache.report().calls)
    totals = [sum(outcome[name] for outcome in outcomes) for name in outcomes[0]]
    header = ["Failed attempts", "Turns answered", "Cut after a token was shown", "Lost", "Garbled"]
    print_table(header, [[failed, *totals]])


if __name__ == "__main__":
    main()
