"""Simulated input bills of recorded applications on pydantic-ai and LiteLLM, beside langcache's.

python -m benchmarks.peers FOLDER... --python PYTHON [--app react]
"""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import apps, recordings
from benchmarks.peers import settings
from benchmarks.peers.process import PYTHON_HELP, Peer
from benchmarks.peers.replays import Recording
from benchmarks.peers.settings import AUTOMATIC, MARKERS, PYDANTIC_AI, Markers
from benchmarks.traffic import print_table


class Bills(NamedTuple):
    """What one application costs on one peer, in dollars. Each is at most the one before."""

    automatic: float
    best: float
    by_node: float
    rewritten: float


def cheapest(tried: dict[Markers, Counter], nodes: set) -> Markers:
    """The markers that cost these nodes least. A tie goes to the earlier, which has fewer."""
    return min(tried, key=lambda markers: round(sum(tried[markers][node] for node in nodes), 9))


def peer_bills(name: str, peer: Peer, recording: Recording, tried: dict, rewrite: bool) -> Bills:
    nodes, runs = recording.nodes, []

    def run(chosen: dict) -> float:
        """The least bill so far, after a run with these settings for the nodes."""
        if all(chosen != earlier for earlier, _ in runs):
            runs.append((chosen, recording.bills_through(peer, chosen)))
        return min(bills.total() for _, bills in runs)

    def run_best_of_each_node() -> float:
        return run({node: min(runs, key=lambda each: each[1][node])[0][node] for node in nodes})

    automatic = run(dict.fromkeys(nodes, AUTOMATIC))
    best = run(dict.fromkeys(nodes, cheapest(tried, nodes).setting(name)))
    run({node: cheapest(tried, {node}).setting(name) for node in nodes})
    by_node = run_best_of_each_node()
    for setting in settings.REWRITTEN if rewrite and name == PYDANTIC_AI else ():
        run(dict.fromkeys(nodes, setting))
    return Bills(automatic, best, by_node, run_best_of_each_node())


def compare(peers: dict[str, Peer], app: Path) -> tuple[dict[str, float], Markers]:
    """Stock's bill divided by each contender's, and the best markers for the whole application."""
    stock, defaults, append_only = (
        apps.run(app, apps.CLAUDE, who).totals.usd for who in ("stock", "langcache", "append_only")
    )
    recording, rewrite = Recording(recordings.load(app)), recordings.name(app) in settings.CHANGING
    tried = {markers: recording.bills_with(markers) for markers in MARKERS}
    with ThreadPoolExecutor() as threads:
        found = threads.map(
            lambda peer: peer_bills(*peer, recording, tried, rewrite), peers.items()
        )
    theirs = dict(zip(peers, found, strict=True))
    bills = {
        "Defaults": defaults,
        "`append_only`": append_only,
        **{f"{name}, turned on": each.automatic for name, each in theirs.items()},
        **{f"{name}, best setting": each.best for name, each in theirs.items()},
        "Either, best for each node": min(each.by_node for each in theirs.values()),
        "Either, and rewritten": min(each.rewritten for each in theirs.values()),
    }
    return {name: stock / bill for name, bill in bills.items()}, cheapest(tried, recording.nodes)


def main() -> None:
    arguments = apps.parser(__doc__)
    arguments.add_argument("--python", required=True, type=Path, help=PYTHON_HELP)
    arguments.set_defaults(model=["claude"], workers=[1])
    options, found, specs = apps.parse(arguments)
    if specs != [apps.CLAUDE] or options.workers != [1]:
        arguments.error("The peers are compared on Claude, with one worker.")
    if not options.python.is_file():
        arguments.error(f"There is no interpreter at {options.python}.")
    with contextlib.ExitStack() as stack:
        peers = {
            name: stack.enter_context(Peer.running(options.python, module))
            for name, module in settings.MODULES.items()
        }
        ratios, markers = zip(*(compare(peers, app) for app in found), strict=True)
    rows = [
        [recordings.name(app), *(f"{ratio:.3f}" for ratio in row.values()), best]
        for app, row, best in zip(found, ratios, markers, strict=True)
    ]
    means = [f"{geometric_mean(row[name] for row in ratios):.3f}" for name in ratios[0]]
    header = ["Stock ÷ each", *ratios[0], "Best fixed markers"]
    print_table(header, [*rows, ["Geometric mean", *means, ""]])


if __name__ == "__main__":
    main()
