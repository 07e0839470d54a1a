"""How far the report's estimates are from the simulated bills of really running each policy.

The stock middleware stays in place throughout, as it does in a trial. Where some calls carry no
estimate, the error is that of the others, and the share that was left out follows it.

python -m benchmarks.forecasts FOLDER [--app react] [--model claude] [--workers 1] [--file]
"""

import random
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, get_args

from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage

from benchmarks import apps, deployment, recordings
from benchmarks.traffic import print_table, prose, question, tool_schemas
from langcache import Call, Compaction, LangCache
from langcache.compaction.settings import Strategy
from langcache.testing import FakeProvider, Reply

# The contender that really runs each policy of `Report.forecast`.
RUNS = {"stock": "observe", "optimize": "langcache", "append_only": "append_only"}
PAIRS = [(policy, ran) for ran in RUNS for policy in RUNS if policy != ran]
PAUSES_S = {"steady": [5], "with pauses": [5, 5, 5, 30, 120, 900]}


class Error(NamedTuple):
    """An estimate over the true bill, less one, and the share of calls that had no estimate."""

    share: float
    left_out: float = 0.0

    def __str__(self) -> str:
        return f"{self.share:+.1%}" + (f" ({self.left_out:.0%})" if self.left_out else "")


def records(
    app: Path, spec: str, policy: str, workers: int, file: bool
) -> list[tuple[list[Call], float]]:
    """Run a policy. Gives the ledger's records of each request, and the provider's bill for it."""
    booked = defaultdict(list)

    def keep(call: Call) -> None:
        booked[id(deployment._current.get())].append(call)

    result = apps.run(app, spec, RUNS[policy], workers, beside_stock=True, file=file, on_call=keep)
    return [
        (booked[id(request)], sum(each.input_cost_usd for each in request.accepted))
        for request in result.requests
    ]


def errors(app: Path, spec: str, workers: int, file: bool = False) -> dict[tuple[str, str], Error]:
    """By a policy and the one that was run: the error of the estimate for the former."""
    runs, found = {policy: records(app, spec, policy, workers, file) for policy in RUNS}, {}
    for policy, ran in PAIRS:
        estimate = truth = left_out = 0
        for (calls, _), (_, bill) in zip(runs[ran], runs[policy], strict=True):
            costs = [getattr(call, f"{policy}_input_cost_usd") for call in calls]
            if None in costs:
                left_out += 1
            else:
                estimate, truth = estimate + sum(costs), truth + bill
        found[policy, ran] = Error(estimate / truth - 1, left_out / len(runs[ran]))
    return found


def long_agent(spec: str, compact: Compaction | None, pauses: list[int], steps: int = 40):
    """Run a tool loop with compaction, or else with stock caching. Gives its report and bill."""
    fake, rng = FakeProvider(latency=1, keep_bodies=False), random.Random(0)
    cache = LangCache(clock=fake.clock, mode="optimize" if compact else "observe")
    tools, marker = tool_schemas(rng, 3, 100), {"cache_control": {"type": "ephemeral"}}
    marker = marker if spec.startswith("anthropic") else {}
    system = SystemMessage([{"type": "text", "text": prose(rng, 2000), **marker}])
    model = cache.wrap(fake.chat_model(spec, max_tokens=4096), compact=compact)
    bound, history = model.bind_tools(tools, **marker), [system, HumanMessage(question(rng))]
    summary, call = prose(rng, 300), Reply(tool_calls=[{"name": tools[0]["name"]}])
    fake.respond = lambda request: summary if b"Write a summary" in request.raw else call
    for _ in range(steps):
        history.append(reply := bound.invoke(history, {"metadata": {"thread_id": "t"}}))
        result = prose(rng, rng.randint(200, 2000))
        history.append(ToolMessage(result, tool_call_id=reply.tool_calls[0]["id"]))
        fake.clock.advance(rng.choice(pauses))
    return cache.report(), fake.input_cost_usd


def compaction_error(spec: str, strategy: Strategy, pauses: list[int], steps: int = 40) -> Error:
    """The error of stock's estimate, in a run that compacts several times."""
    report, _ = long_agent(spec, Compaction(12_000, 3_000, strategy), pauses, steps)
    assert report.totals.compactions
    return Error(report.stock_input_cost_usd / long_agent(spec, None, pauses, steps)[1] - 1)


def main() -> None:
    arguments = apps.parser(__doc__)
    arguments.add_argument("--file", action="store_true", help="the workers share a SQLite file")
    options, chosen, specs = apps.parse(arguments)
    header = [f"{policy}, from {ran}" for policy, ran in PAIRS]
    for spec in specs:
        for workers in options.workers:
            rows = [
                [recordings.name(app), *errors(app, spec, workers, options.file).values()]
                for app in chosen
            ]
            print_table(
                [f"{spec}, workers: {workers}{' with a file' * options.file}", *header], rows
            )
        rows = [
            [strategy, *(compaction_error(spec, strategy, each) for each in PAUSES_S.values())]
            for strategy in get_args(Strategy)
        ]
        print_table([f"{spec}: stock, from compaction", *PAUSES_S], rows)


if __name__ == "__main__":
    main()
