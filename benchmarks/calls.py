"""How many of langcache's own functions one short call runs, for each way in.

python -m benchmarks.calls [--by-function]
"""

import argparse
import logging
import random
import sys
from collections import Counter
from pathlib import Path

from langchain.agents import create_agent

import langcache
from benchmarks.instant import chat_model
from benchmarks.overhead import opening, tool_round
from benchmarks.traffic import print_table, prose, tool_schemas
from langcache import LangCache

ROOT = Path(langcache.__file__).parent
WARM_UP = 3


def counted(call) -> Counter:
    """Each entry into a function, comprehension or generator, by its file and name."""
    counts = Counter()

    def note(frame, event, _):
        if event == "call":
            counts[frame.f_code] += 1

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    ours = Counter()
    for code, count in counts.items():
        if (path := Path(code.co_filename)).is_relative_to(ROOT):
            ours[str(path.relative_to(ROOT)), code.co_qualname] += count
    return Counter({key: n for key, n in ours.items() if not key[0].startswith("testing")})


def measure(way: str) -> Counter:
    """The calls of one step in a tool loop of ten messages."""
    rng, cache, model = random.Random(0), LangCache(), chat_model()
    history, tools = opening(rng, prose(rng, 1000), 4, False), tool_schemas(rng, 10, 40)
    bound, config = model.bind_tools(tools), {"callbacks": [cache.handler]}
    agent = create_agent(model, middleware=[cache.middleware()])
    calls = {
        "handler": lambda: bound.invoke(history, config),
        "middleware": lambda: agent.invoke({"messages": history}),
        "stream": lambda: list(bound.stream(history, config)),
    }
    for _ in range(WARM_UP + 1):
        history += tool_round(rng)
        counts = counted(calls[way])
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--by-function", action="store_true")
    options = parser.parse_args()
    logging.getLogger("langcache").setLevel(logging.ERROR)
    ways = {way: measure(way) for way in ("handler", "middleware", "stream")}

    def name(key: tuple[str, str]) -> str:
        return " ".join(key) if options.by_function else key[0].partition("/")[0]

    names = sorted({name(key) for counts in ways.values() for key in counts})
    rows = [
        [
            each,
            *(sum(n for key, n in counts.items() if name(key) == each) for counts in ways.values()),
        ]
        for each in names
    ]
    print_table(["Calls", *ways], [*rows, ["All", *(counts.total() for counts in ways.values())]])


if __name__ == "__main__":
    main()
