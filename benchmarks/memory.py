"""Memory and time as conversations pile up in one process.

python -m benchmarks.memory [--conversations 100000]

Requests go straight to the engine, since LangChain and the SDK would take most of the time and
keep nothing. Each conversation has its own thread and text, and none expires during the run.
"""

import argparse
import gc
import logging
import random
import resource
import sys
import time

from benchmarks.instant import chat_model
from benchmarks.traffic import CHARS_PER_TOKEN, print_table, prose
from langcache import LangCache
from langcache.engine.io import run
from langcache.engine.requests import SdkRequest
from langcache.engine.sender import Sender
from langcache.planning.context import CallContext, Origin

CHECKPOINTS = 10
SYSTEM_TOKENS = 1000


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


async def _transmit(body: object) -> None:
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=100_000)
    total = parser.parse_args().conversations
    logging.getLogger("langcache").setLevel(logging.ERROR)
    rng, model, cache = random.Random(0), chat_model(), LangCache(labels=["customer"])
    engine, system = cache._engine, prose(rng, SYSTEM_TOKENS)
    texts = [prose(rng, 2000 if number % 20 == 0 else 500) for number in range(1000)]

    def send(origin: Origin, history: list[str], read: int) -> int:
        turns = [
            {"role": "assistant" if index % 2 else "user", "content": text}
            for index, text in enumerate(history)
        ]
        body = {"model": model.model, "system": system, "messages": turns}
        request = SdkRequest(
            api="messages", url=model.anthropic_api_url, model=model.model, account="", body=body
        )
        sender = Sender(engine, CallContext(origin=origin), model, (), request, engine.blocking)
        run(sender.send(_transmit))
        tokens = SYSTEM_TOKENS + sum(map(len, history)) // CHARS_PER_TOKEN
        counts = {"cache_read_input_tokens": read, "cache_creation_input_tokens": tokens - read}
        sender.feed({"type": "message", "usage": {"input_tokens": 0, "output_tokens": 5, **counts}})
        sender.finish(None)
        return tokens

    def converse(number: int) -> None:
        origin = Origin(thread=str(number), labels=(("customer", str(number // 3)),))
        history = [f"Conversation {number}.\n{texts[number % len(texts)]}"]
        written = send(origin, history, SYSTEM_TOKENS)
        send(origin, [*history, "Done.", f"And then, {number}?"], written)

    converse(-1)
    gc.collect()
    base, step, rows, seconds = peak_megabytes(), total // CHECKPOINTS, [], []
    for done in range(step, total + 1, step):
        start = time.process_time()
        for number in range(done - step, done):
            converse(number)
        seconds.append(time.process_time() - start)
        added, slowed = peak_megabytes() - base, seconds[-1] / seconds[0]
        rows.append([f"{done:,}", f"{added:.0f}", f"{slowed:.2f}"])
    assert cache.report().totals.priced == 2 * (step * CHECKPOINTS + 1)
    print_table(["Conversations of two turns", "Peak MiB added", "CPU time ÷ the first's"], rows)


if __name__ == "__main__":
    main()
