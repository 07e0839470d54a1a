"""Simulated input bills of real services' logs, with each call sent at its recorded time.

python -m benchmarks.logs FILE.jsonl.xz... [--calls N]

A line holds a prompt's text, or else the ids and sizes of its parts, for which text is made up.
"""

import argparse
import asyncio
import json
import lzma
import random
from functools import cache
from itertools import islice
from pathlib import Path

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage

from benchmarks.deployment import Deployment, Request, log_only_faults
from benchmarks.traffic import print_table, prose
from langcache.testing import Reply

CLAUDE = "anthropic:claude-sonnet-5-5"
USER_PARTS = ("passages_ids", "history", "web_search", "user_input")


@cache
def chunk(name: int, tokens: int) -> str:
    return prose(random.Random(name), max(1, tokens))


def messages(record: dict) -> list[BaseMessage]:
    if isinstance(record["input"], str):
        system, _, user = record["input"].removeprefix("system: ").rpartition("\nuser: ")
    else:
        system = "\n".join(chunk(*each) for each in record["sys_prompt"])
        user = "\n".join(chunk(*each) for part in USER_PARTS for each in record[part])
    return [SystemMessage(system), HumanMessage(user)]


async def bill(records: list[dict], contender: str) -> float:
    deployment, tasks = Deployment(CLAUDE, contender), []
    clock = deployment.fake.clock
    start = clock.now() - records[0]["t"]
    for record in records:
        if (wait := start + record["t"] - clock.now()) > 0:
            await clock.asleep(wait)
        request = Request(messages(record), Reply("Done."))
        tasks.append(asyncio.create_task(deployment.call(request)))
    await asyncio.gather(*tasks)
    deployment.close()
    return deployment.fake.input_cost_usd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--calls", type=int, help="only the first so many of each log")
    options, rows = parser.parse_args(), []
    log_only_faults()
    for path in options.logs:
        with lzma.open(path) as lines:
            records = list(map(json.loads, islice(lines, options.calls)))
        bare, stock, ours = (asyncio.run(bill(records, c)) for c in ("bare", "stock", "langcache"))
        ratios = f"{bare / ours:.2f}", f"{stock / ours:.2f}"
        rows.append([path.name.partition(".")[0], f"{len(records):,}", *ratios])
    print_table(["Log", "Calls", "Uncached ÷ langcache", "Stock ÷ langcache"], rows)


if __name__ == "__main__":
    main()
