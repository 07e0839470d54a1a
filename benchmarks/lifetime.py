"""Simulated input cost of the lifetime policy, on timing traces or else on synthetic traffic.

python -m benchmarks.lifetime [TRACE...] [--read-price 0.05]
"""

import argparse
import random
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path

from msgspec.structs import replace

from benchmarks.traffic import print_table
from langcache.replay import Conversation, Request, claude_rates
from langcache.replay.baselines import fixed_cost, floor_cost
from langcache.replay.files import read_recording
from langcache.replay.pricing import at_read_price
from langcache.replay.worker import Simulation

SAMPLE = 120  # conversations in a cold start
Traffic = Sequence[Conversation]


def conversation(
    gaps: Iterable[float],
    start: float = 0.0,
    *,
    size: int = 10_000,
    growth: int = 1_000,
    tools: bool = False,
    read: float = 0.05,
) -> Conversation:
    """A prompt that grows by `growth` a turn. With `tools`, all replies but the last call one."""
    times = list(accumulate(gaps, initial=start))
    requests = [
        Request(
            at,
            size + turn * growth,
            size + (turn - 1) * growth if turn else 0,
            "tool" if tools and turn < len(times) - 1 else None,
        )
        for turn, at in enumerate(times)
    ]
    return Conversation(requests, claude_rates(read))


def repeat(rng: random.Random, more: float, gap: Callable[[], float]) -> list[float]:
    """Gaps, for as long as a coin that shows `more` keeps coming up."""
    gaps = []
    while rng.random() < more:
        gaps.append(gap())
    return gaps


def one_long(rng: random.Random, turns: int, where: int | None = None) -> list[float]:
    where = rng.randrange(turns) if where is None else where
    return [900 if turn == where else 20 for turn in range(turns)]


SHAPES: dict[str, Callable[[random.Random], list[float]]] = {
    "quick turns": lambda rng: repeat(rng, 0.9, lambda: rng.expovariate(1 / 15)),
    "one-off requests": lambda rng: [],
    "a third go on": lambda rng: repeat(rng, 0.33, lambda: rng.uniform(10, 200)),
    "always two turns": lambda rng: [5],
    "chat with a long tail": lambda rng: repeat(rng, 0.8, lambda: rng.lognormvariate(4.5, 1.5)),
    "slow chat": lambda rng: repeat(rng, 0.85, lambda: rng.lognormvariate(6, 1)),
    "every 7 minutes": lambda rng: [420] * 12,
    "every 50 minutes": lambda rng: [3000] * 8,
    "every 3 hours": lambda rng: [10_800] * 5,
    "one long pause": lambda rng: one_long(rng, 20),
    "long pause first": lambda rng: one_long(rng, 30, 0),
    "long pause last": lambda rng: one_long(rng, 20, 19),
    "a tenth are slow": lambda rng: [600 if rng.random() < 0.1 else 10] * 15,
}


def synthetic(
    shape: str, count: int, spacing: float, seed: int = 0, read: float = 0.05
) -> list[Conversation]:
    """`count` conversations of varied sizes that start `spacing` seconds apart on average."""
    rng = random.Random(seed)
    starts = accumulate(rng.expovariate(1 / spacing) for _ in range(count))
    return [
        conversation(
            SHAPES[shape](rng),
            start,
            size=int(rng.lognormvariate(9, 0.7)),
            growth=int(rng.lognormvariate(7, 0.7)),
            read=read,
        )
        for start in starts
    ]


def scheduled(traffic: Traffic, spacing: float | None = None) -> Traffic:
    """Start the conversations `spacing` seconds apart, or each after the one before."""
    moved, clock = [], 0.0
    for each in traffic:
        shift = clock - each.requests[0].at
        moved.append(replace(each, requests=[replace(r, at=r.at + shift) for r in each.requests]))
        clock = moved[-1].requests[-1].at if spacing is None else clock + spacing
    return moved


def fixed(traffic: Traffic, ttl: int, pings: int = 0) -> float:
    return sum(fixed_cost(each, ttl, pings) for each in traffic)


def best_timer(traffic: Traffic) -> float:
    """The short TTL with the number of pings, up to 16, that turns out best."""
    return min(fixed(traffic, 300, pings) for pings in range(1, 17))


def load(path: Path, read: float) -> Traffic:
    return at_read_price(read_recording(path).conversations, read).conversations


def against_the_floor(traffic: Traffic) -> list[str]:
    simulation, floor = Simulation(traffic), sum(map(floor_cost, traffic))
    stock = fixed(traffic, 300), fixed(traffic, 3600), best_timer(traffic)
    ours = (simulation.cost(keep_alive).total for keep_alive in (False, True))
    return [f"{cost / floor:.3f}" for cost in (*stock, *ours)]


def cold_starts(traffic: Traffic, spacing: float | None) -> list[str]:
    """The trace's first three runs of conversations, each on a worker that has learned nothing."""
    runs = [scheduled(traffic[n * SAMPLE : (n + 1) * SAMPLE], spacing) for n in range(3)]
    default = (Simulation(run).cost(keep_alive=False).total / fixed(run, 300) for run in runs)
    pinged = (Simulation(run).cost(keep_alive=True).total / best_timer(run) for run in runs)
    return [", ".join(f"{ratio:.3f}" for ratio in ratios) for ratios in (default, pinged)]


def against_stock(shape: str, read: float) -> list[str]:
    runs = [synthetic(shape, 300, gap, seed, read) for seed, gap in enumerate((5, 120, 3600))]
    stock = [fixed(run, 300) for run in runs]
    row = [shape, f"{sum(fixed(run, 3600) for run in runs) / sum(stock):.3f}"]
    for keep_alive in (False, True):
        ours = [Simulation(run).cost(keep_alive=keep_alive).total for run in runs]
        ratios = [cost / base for cost, base in zip(ours, stock, strict=True)]
        row.append(f"{min(ratios):.3f} to {max(ratios):.3f}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--read-price", type=float, default=0.05, help="as a share of input's")
    options = parser.parse_args()
    if not options.traces:
        rows = [against_stock(shape, options.read_price) for shape in SHAPES]
        return print_table(["÷ stock 5m", "Stock 1h", "langcache", "Keep-alive"], rows)

    traces = [(p.name.partition(".")[0], load(p, options.read_price)) for p in options.traces]
    print_table(
        ["÷ the floor", "Stock 5m", "Stock 1h", "Best timer", "langcache", "Keep-alive"],
        [[name, *against_the_floor(traffic)] for name, traffic in traces],
    )
    return print_table(
        [f"Cold starts on {SAMPLE}", "langcache ÷ stock 5m", "Keep-alive ÷ best timer"],
        [
            [f"{name}, {title}", *cold_starts(traffic, spacing)]
            for name, traffic in traces
            if len(traffic) > 2 * SAMPLE
            for title, spacing in (("in turn", None), ("30 seconds apart", 30))
        ],
    )


if __name__ == "__main__":
    main()
