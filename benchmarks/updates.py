"""A call's time as one conversation changes its 100 KB system prompt at every turn.

python -m benchmarks.updates [--updates 500]
"""

import argparse
import gc
import json
import logging
import random
import statistics

from langchain_core.messages import HumanMessage, SystemMessage

from benchmarks.instant import chat_model, cpu_seconds
from benchmarks.traffic import print_table, prose, question
from langcache import LangCache

SAMPLE = 9
CHANGES = {
    "a note is added": lambda rules, notes: "\n".join([rules, *notes]),
    "a time at the top, a count at the end": lambda rules, notes: (
        f"The time is {len(notes) // 60}:{len(notes) % 60:02}.\n{rules}\nSteps: {len(notes)}"
    ),
}
SETTINGS = {"defaults": {}, "append_only": {"append_only": True}}


def measure(change, settings: dict, checkpoints: list[int]) -> list[str]:
    """The ratio at each checkpoint, and the bytes of records in a typical reply."""
    rng, cache = random.Random(0), LangCache(**settings)
    plain = chat_model(misses=not settings)
    rules, cached = prose(rng, 25_000), cache.wrap(plain)
    history, notes, ratios, figures = [], [], [], []

    def timed(model, messages):
        start = cpu_seconds()
        return model.invoke(messages), cpu_seconds() - start

    for turn in range(checkpoints[-1] + 1):
        history.append(HumanMessage(question(rng, 200)))
        messages = [SystemMessage(change(rules, notes)), *history]
        reply, seconds = timed(cached, messages)
        if any(0 <= each - turn < SAMPLE for each in checkpoints):
            ratios.append(seconds / timed(plain, messages)[1])
        if turn in checkpoints:
            figures.append(f"{statistics.median(ratios[-SAMPLE:]):.2f}")
        history.append(reply)
        notes.append(f"Note {turn}: {question(rng)}")
        gc.collect(0)
    records = [
        len(json.dumps(value))
        for message in history
        for name, value in message.response_metadata.items()
        if name.startswith("langcache")
    ]
    return [*figures, f"{sum(records) / (len(history) // 2):,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=500)
    total = parser.parse_args().updates
    logging.getLogger("langcache").setLevel(logging.ERROR)
    gc.disable()
    checkpoints = [each for each in (10, 50, 250) if each < total] + [total]
    rows = [
        [f"{name}, {change}", *measure(CHANGES[change], settings, checkpoints)]
        for name, settings in SETTINGS.items()
        for change in CHANGES
    ]
    print_table(["With ÷ without, by updates", *map(str, checkpoints), "Bytes a reply"], rows)


if __name__ == "__main__":
    main()
