"""Fallback beside LangChain's, pydantic-ai's and LiteLLM's. Every figure is simulated."""

import asyncio
import contextlib
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path

import click
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from benchmarks.peers import settings
from benchmarks.peers.process import PYTHON_HELP, Peer
from benchmarks.traffic import print_table, prose, question
from langcache import LangCache
from langcache.testing import FakeProvider, Fault, Reply, VirtualClock

PRIMARY, BACKUP = "anthropic:claude-sonnet-5-5", "vertex:claude-sonnet-5-5"
REGIONAL = "bedrock_converse:us.anthropic.claude-sonnet-5-5"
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
OUTAGES = {3: [20], 120: [20], 420: [20, 60]}  # seconds down: the turns after which to compare
Ask = Callable[[dict[int, str]], None]
"""Puts a question to each of these conversations, all at once."""


@contextlib.contextmanager
def agent(fakes, system, *, stock=False, backup=BACKUP, **options) -> Iterator[Ask]:
    """Like every contender, it takes the primary's provider and the backup's."""
    models = [fake.chat_model(spec) for fake, spec in zip(fakes, (PRIMARY, backup), strict=True)]
    if stock:  # this order lets the stock middleware mark the backup's requests too
        middleware = [ModelFallbackMiddleware(models[1]), AnthropicPromptCachingMiddleware()]
        graph = create_agent(models[0], system_prompt=system, middleware=middleware)
    else:
        model = LangCache(clock=fakes[0].clock).fallback(*models, **options)
        graph = create_agent(model, system_prompt=system)
    histories = defaultdict(list)

    async def ask(questions):
        states = await graph.abatch(
            [{"messages": [*histories[n], q]} for n, q in questions.items()]
        )
        histories.update(zip(questions, (state["messages"] for state in states), strict=True))

    with asyncio.Runner() as runner:
        yield lambda questions: runner.run(ask(questions))


@contextlib.contextmanager
def on_peer(peer, setting, fakes, system) -> Iterator[Ask]:
    clock, model = fakes[0].clock, PRIMARY.partition(":")[2]
    with fakes[0].serve() as primary, fakes[1].serve() as backup:
        peer.ask(
            "start", clock, model=model, urls=[primary, backup], system=system, setting=setting
        )
        yield lambda questions: peer.ask("turns", clock, questions=list(questions.items()))


def _providers() -> list[FakeProvider]:
    clock = VirtualClock()
    fakes = [FakeProvider(clock, keep_bodies=False) for _ in range(2)]
    for fake in fakes:
        fake.respond = lambda _: Reply("That is in the contract.", skips_thinking=True)
    return fakes


def failed_requests(contender, conversations, at_once, seed) -> int:
    """With the primary down throughout conversations of three turns, which are all answered."""
    (primary, backup), rng = (fakes := _providers()), random.Random(seed)
    primary.fail(Fault(529))
    with contender(fakes, prose(rng, 2000)) as ask:
        for first in range(0, conversations, at_once):
            for _ in range(3):
                ask({n: question(rng) for n in range(conversations)[first : first + at_once]})
                primary.clock.advance(0.2)
    assert len(backup.requests) == 3 * conversations
    return len(primary.requests)


def running_bill(contender, tokens, turns, outage_s, seed) -> list[float]:
    """Dollars of input after each turn, a minute apart, with an outage from the fifth."""
    (primary, backup), rng = (fakes := _providers()), random.Random(seed)
    began = primary.clock.now()
    with contender(fakes, prose(rng, tokens)) as ask:
        for turn in range(turns):
            primary.clock.set(began + 60 * turn)
            if turn == 4 and outage_s:
                primary.fail(Fault(529), seconds=outage_s)
            ask({0: question(rng)})
    answered = [each for each in primary.requests + backup.requests if each.status == 200]
    assert len(answered) == turns
    return list(accumulate(each.input_cost_usd for each in sorted(answered, key=lambda r: r.at)))


def print_outages(contenders, conversations, at_once, tokens, seed) -> None:
    """The spend is what an outage adds to one long conversation."""
    rows = []
    for name, contender in contenders.items():
        calm, extras = running_bill(contender, tokens, max(map(max, OUTAGES.values())), 0, seed), []
        for down, lengths in OUTAGES.items():
            bill = running_bill(contender, tokens, max(lengths), down, seed)
            extras += [f"${bill[turns - 1] - calm[turns - 1]:z.2f}" for turns in lengths]
        rows.append([name, failed_requests(contender, conversations, at_once, seed), *extras])
    outages = (f"{down} s down, {turns} turns" for down in OUTAGES for turns in OUTAGES[down])
    print_table(["Contender", "Failed requests", *outages], rows)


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
@click.option("--python", type=click.Path(True, dir_okay=False, path_type=Path), help=PYTHON_HELP)
def main(conversations, at_once, tokens, storms, seed, python):
    logging.getLogger("langcache").setLevel(logging.CRITICAL)
    contenders = {
        "Stock": partial(agent, stock=True),
        "langcache": agent,
        "langcache, to a Bedrock region at 10% more": partial(agent, backup=REGIONAL),
        "langcache, `max_stay=1800`, as for another model": partial(agent, max_stay=1800),
    }
    with contextlib.ExitStack() as stack:
        for name, module in settings.MODULES.items() if python else ():
            peer = stack.enter_context(Peer.running(python, module))
            for label, setting in settings.FALLBACK[name].items():
                contenders[f"{name}, {label}"] = partial(on_peer, peer, setting)
        print_outages(contenders, conversations, at_once, tokens, seed)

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
