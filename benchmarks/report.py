"""Times `langcache report` on a large log, and what metrics and alerts add to a call."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from langcache.diagnosis.misses import Cause, Miss
from langcache.ledger.alerts import Alerts
from langcache.ledger.log import as_line
from langcache.ledger.metrics import Metrics
from langcache.ledger.records import Call

REPORT = [sys.executable, "-c", "from langcache.cli import main; main()", "report"]
CONCURRENT_THREADS = 200
MODELS = "claude-sonnet-5-5", "claude-sonnet-4-6", "claude-haiku-4-5"
"""They have prices, so that keep-alive and compaction are forecast."""


def traffic(count: int, seed: int, holdout: float | None = None) -> Iterator[Call]:
    """Interleaved conversations of about five turns. One call in ten is a miss."""
    rng, causes = random.Random(seed), list(Cause)
    for number in range(count):
        thread = number // 5 + rng.randrange(CONCURRENT_THREADS)
        tokens = rng.randrange(2000, 80_000)
        read, miss = tokens - 1000, None
        if rng.random() < 0.1:
            place = f"messages[{rng.randrange(50)}]"
            miss = Miss(cause=rng.choice(causes), place=place, lost_tokens=read, lost_usd=0.1)
            read = 0
        spent = read * 0.1e-6 + (tokens - read) * 2.5e-6
        trial = {"trial_unit": f"{thread:016x}", "held_out": thread % 100 < 100 * (holdout or 0)}
        yield Call(
            at=1.8e9 + number / 2,
            provider="anthropic",
            model=MODELS[thread % 3],
            thread=f"thread-{thread}",
            node=f"node-{thread % 7}",
            mode="optimize",
            labels={"customer": f"customer-{thread % 1000}"},
            conversation=f"{thread:032x}",
            input_tokens=tokens,
            read_tokens=read,
            write_tokens=tokens - read,
            output_tokens=300,
            cost_usd=spent + 0.003,
            input_cost_usd=spent,
            uncached_input_cost_usd=tokens * 2e-6,
            stock_input_cost_usd=spent,
            optimize_input_cost_usd=spent,
            append_only_input_cost_usd=spent,
            miss=miss,
            duration_s=rng.random(),
            holdout=holdout,
            **(trial if holdout else {}),
        )


def measure(*arguments: str | Path) -> tuple[float, float]:
    """The seconds of CPU and the peak megabytes of one command."""
    child = subprocess.Popen([*REPORT, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("The report failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def write_log(path: Path, calls: Iterator[Call]) -> None:
    with path.open("wb") as file:
        file.writelines(map(as_line, calls))


def report_rows(lines: int, seed: int, folder: Path) -> Iterator[str]:
    path = folder / f"{lines}.jsonl"
    write_log(path, traffic(lines, seed))
    start = time.process_time()
    with path.open("rb") as file:
        for line in file:
            json.loads(line)
    parsing = time.process_time() - start
    trial = folder / "trial.jsonl"
    write_log(trial, traffic(lines, seed, holdout=0.1))
    for name, arguments in {
        "terminal": [path],
        "terminal, with a holdout": [trial],
        "--by": [path, "--by", "customer"],
        "--html": [path, "--html", f"{path}.html"],
    }.items():
        seconds, megabytes = measure(*arguments)
        yield f"| {lines:,} | {name} | {seconds:.1f} | {seconds / parsing:.2f} | {megabytes:.0f} |"


def sink_rows(seed: int) -> Iterator[str]:
    calls = list(traffic(100_000, seed))
    for sink in Metrics(), Alerts(None):
        start = time.process_time()
        for call in calls:
            sink(call)
        yield f"| {type(sink).__name__} | {(time.process_time() - start) / len(calls) * 1e6:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Lines | Output | CPU seconds | Times `json.loads` alone | Peak MB |")
    print("|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for lines in options.lines // 100, options.lines:
            print(*report_rows(lines, options.seed, Path(folder)), sep="\n", flush=True)
    print("\n| Sink | Microseconds for a call |\n|---|--:|", *sink_rows(options.seed), sep="\n")


if __name__ == "__main__":
    main()
