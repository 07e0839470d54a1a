"""Bills against stock caching, on kinds of traffic that a policy could lose on."""

import pytest

from benchmarks.scenarios import SPECS, Phase, Scenario
from benchmarks.search import ratio

CLAUDE, GPT, OLDER_GPT = SPECS


def phase(pattern, tasks, steps, *, head=1500, body=600, stagger=30, pause=10):
    return Phase(pattern, tasks, steps, head, body, stagger, pause, restart=False)


def scenario(*phases, spec=CLAUDE, workers=1, in_turn=False, keeps_metadata=True):
    return Scenario(1, spec, workers, in_turn, False, keeps_metadata, False, phases)


NO_WORSE = {
    "a burst of new chats": scenario(phase("chat", 20, 2, stagger=1, pause=60)),
    "a second pass over documents": scenario(phase("passes", 20, 2, stagger=5)),
    "small steps on four workers": scenario(phase("tool loop", 30, 3), workers=4),
    "samples taken in turn": scenario(phase("repeats", 25, 3), workers=4, in_turn=True),
    "replies stored as text": scenario(
        phase("own system", 16, 2, stagger=1, pause=60), workers=4, keeps_metadata=False
    ),
    "chats after extraction": scenario(
        phase("extraction", 20, 1), phase("chat", 12, 2, body=5000, stagger=5), workers=4
    ),
    "a burst where no hit is promised": scenario(
        phase("few-shot", 40, 1, head=4000, stagger=0), spec=OLDER_GPT, workers=6, in_turn=True
    ),
    "simultaneous chats after one-offs": scenario(
        phase("one-offs", 20, 1, body=2000, stagger=400), phase("chat", 20, 2, stagger=0)
    ),
    "a short, changing system prompt under a key": scenario(
        phase("changing system", 6, 12, head=30), spec=OLDER_GPT, workers=3
    ),
    "one document under a key": scenario(
        phase("passes", 8, 4, body=2000, stagger=0), spec=OLDER_GPT
    ),
}
BETTER = {
    "one-offs": (scenario(phase("one-offs", 40, 1, head=30, body=2000, stagger=120)), 1.18),
    "extraction": (scenario(phase("extraction", 40, 1, head=30, body=2000, stagger=90)), 1.15),
    "a growing string": (scenario(phase("growing string", 3, 10, head=30, body=2000)), 2.5),
    "the same on GPT": (scenario(phase("growing string", 3, 10, body=2000), spec=GPT), 2.5),
}


@pytest.mark.parametrize("name", NO_WORSE)
def test_the_bill_is_within_two_percent_of_stocks(name):
    assert ratio(NO_WORSE[name]) >= 0.98


@pytest.mark.parametrize("name", BETTER)
def test_the_bill_is_lower_where_stock_wastes_its_writes(name):
    traffic, least = BETTER[name]
    assert ratio(traffic) >= least
