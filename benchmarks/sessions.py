"""Simulated input bills of long recorded sessions, with keep-alive and `Compaction(early="auto")`.

python -m benchmarks.sessions TRACE... [--live 20]
"""

import argparse
from itertools import pairwise
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from benchmarks.lifetime import Traffic, load, rescheduled
from benchmarks.traffic import print_table
from langcache.replay import Conversation
from langcache.replay.baselines import fixed_cost
from langcache.replay.cuts import Cuts
from langcache.replay.worker import PolicyCost, planned_costs

READ_PRICE = 0.05
TURN_TOKENS = 2_000  # of a history that a session already has when its recording begins
STOCK_TRIGGER = 100_000
SETTINGS = {
    "The defaults": (False, False),
    "Keep-alive": (True, False),
    "Compaction": (False, True),
    "Both": (True, True),
}


def growing(session: Conversation) -> Conversation:
    """Undo the agent's own compactions and edits, so that its history only grows."""
    first = session.requests[0]
    requests = [first]
    for before, request in pairwise(session.requests):
        added = max(0, request.tokens - before.tokens)
        size = requests[-1].tokens
        requests.append(replace(request, tokens=size + added, shared=size))
    return replace(session, requests=requests, first_turn=resumed_turns(session))


def resumed_turns(session: Conversation) -> int:
    first = session.requests[0]
    return (first.tokens - first.head_tokens) // TURN_TOKENS


def stock_with_summaries(session: Conversation) -> PolicyCost:
    """The 1-hour TTL, and a summary from a transcript whenever the prompt reaches the trigger."""
    cuts, requests, summaries = Cuts(session), [], 0.0
    for recorded in session.requests:
        request = cuts.view(recorded)
        if request.tokens >= STOCK_TRIGGER and (cut := cuts.estimate(request)):
            # A transcript has no tools or system prompt.
            summaries += cuts.make(cut, 0) - cut.head * session.rates.input
            request = cuts.view(recorded)
        cuts.answered(request)
        requests.append(request)
    cost = fixed_cost(replace(session, requests=requests), 3600)
    return PolicyCost(new_tokens=cost, summaries=summaries, tokens=sum(r.tokens for r in requests))


def bills(sessions: Traffic) -> dict[str, list[PolicyCost]]:
    found = {name: planned_costs(sessions, *setting) for name, setting in SETTINGS.items()}
    return found | {"Stock, 1 hour, summaries at 100,000": [*map(stock_with_summaries, sessions)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    options = parser.parse_args()
    sessions = [growing(each) for path in options.traces for each in load(path, READ_PRICE)]
    sessions = rescheduled(sessions, seed=0)
    stock, calls = (
        [fixed_cost(each, 300) for each in sessions],
        sum(len(s.requests) for s in sessions),
    )
    rows = []
    for name, costs in bills(sessions).items():
        whole, ratios = (
            PolicyCost.sum(costs),
            [s / c.total for s, c in zip(stock, costs, strict=True)],
        )
        shares = (sum(stock) / whole.total, median(ratios), min(ratios))
        rows.append([name, *(f"{each:.2f}" for each in shares), f"{whole.tokens // calls:,}"])
    header = ["Stock ÷ it", "Median session", "Worst session", "Mean prompt"]
    print_table([f"{len(sessions):,} sessions", *header], rows)


if __name__ == "__main__":
    main()
