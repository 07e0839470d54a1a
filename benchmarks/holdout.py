"""How often a holdout's 95% interval holds the true ratio, in simulated trials.

python -m benchmarks.holdout [TRACE...] [--trials 100]

Traces of the same name make one set of costs. Without any, the costs are made up. The cheaper
group's costs are lowered by a chosen ratio, or else are the same sessions' at the 1-hour TTL.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.lifetime import load
from benchmarks.traffic import print_table
from langcache.ledger.records import Call
from langcache.ledger.totals import Breakdown, CallTotals
from langcache.ledger.trial import MIN_CONVERSATIONS, Trial, compare
from langcache.replay.baselines import fixed_cost

SHAPES: dict[str, Callable[[random.Random], float]] = {
    "exponential": lambda rng: rng.expovariate(1),
    "lognormal, sigma 1": lambda rng: rng.lognormvariate(0, 1),
    "lognormal, sigma 1.5": lambda rng: rng.lognormvariate(0, 1.5),
    "Pareto, alpha 2": lambda rng: rng.paretovariate(2),
    "one in 20 costs 30 times more": lambda rng: (
        rng.uniform(0.5, 1.5) * (30 if rng.random() < 0.05 else 1)
    ),
}
SHARES, RATIOS, HELD_OUT = (0.1, 0.5), (1, 2), (25, 50, 200)

Costs = Sequence[tuple[float, float]]  # of each conversation, with stock caching and with ours


def made_up(shape: str) -> list[float]:
    rng = random.Random(0)
    return [SHAPES[shape](rng) for _ in range(5000)]


def with_gain(stock: Sequence[float], ratio: float) -> Costs:
    """Lower the bill by `ratio`. The dearer a conversation, the larger the share that it saves."""
    low, high = 0.0, 1000.0
    for _ in range(50):
        gain = (low + high) / 2
        ours = [usd / (1 + gain * usd**0.5) for usd in stock]
        low, high = (gain, high) if sum(stock) / sum(ours) < ratio else (low, gain)
    return list(zip(stock, ours, strict=True))


def run_trial(costs: Costs, share: float, conversations: int, seed: int) -> Trial:
    """Draw conversations, hold some out, and pass their records through the ledger's sums."""
    rng, breakdown = random.Random(seed), Breakdown(("provider", "model"), conversations)
    for number, (stock, ours) in enumerate(rng.choices(costs, k=conversations)):
        held_out = rng.random() < share
        group = {"trial_unit": str(number), "held_out": held_out, "holdout": share}
        usd = stock if held_out else ours
        breakdown.add(Call(at=0, provider="", model="", cost_usd=usd, **group))
    totals = CallTotals.sum(breakdown.cells.values())
    return compare(totals.held_out, totals.others, share)


def coverage(costs: Costs, share: float, held_out: int, trials: int) -> tuple[float, float]:
    """Of the trials that give an interval: the share that hold the truth, and a usual margin."""
    truth = sum(stock for stock, _ in costs) / sum(ours for _, ours in costs)
    results = (run_trial(costs, share, round(held_out / share), seed) for seed in range(trials))
    intervals = [(each.low, each.high) for each in results if each.ratio]
    held = sum(low <= truth <= high for low, high in intervals) / len(intervals)
    return held, median((high / low) ** 0.5 for low, high in intervals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--trials", type=int, default=100)
    options = parser.parse_args()
    recorded = defaultdict(list)
    for path in options.traces:
        recorded[path.name.partition(".")[0]] += load(path, 0.05)
    stock = {name: [fixed_cost(c, 300) for c in each] for name, each in recorded.items()}
    rows = []
    for name, bills in (stock or {shape: made_up(shape) for shape in SHAPES}).items():
        cases = {str(ratio): with_gain(bills, ratio) for ratio in RATIOS}
        if hourly := [fixed_cost(c, 3600) for c in recorded[name]]:
            cases[f"{sum(bills) / sum(hourly):.2f}, by TTL"] = list(zip(bills, hourly, strict=True))
        for ratio, costs in cases.items():
            found = [coverage(costs, s, n, options.trials) for s in SHARES for n in HELD_OUT]
            label = f"{name} ({len(bills):,})"
            rows.append([label, ratio, *(f"{held:.0%} ({by:.2f})" for held, by in found)])
    print(
        f"Coverage, and the factor to each side. A ratio needs {MIN_CONVERSATIONS} in each group."
    )
    header = [f"share {share}, {count} held out" for share in SHARES for count in HELD_OUT]
    print_table(["Costs", "True ratio", *header], rows)


if __name__ == "__main__":
    main()
