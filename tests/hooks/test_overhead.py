"""A short call runs few of our functions. Unlike a time, that count is the same on any machine."""

import subprocess
import sys
from pathlib import Path

MOST_CALLS = 450


def test_a_short_call_runs_few_of_our_functions():
    """In a new process, since the tracers that other tests have installed add calls."""
    command, root = [sys.executable, "-m", "benchmarks.calls"], Path(__file__).parents[2]
    totals = subprocess.check_output(command, cwd=root, text=True).strip().splitlines()[-1]
    name, handler, middleware, _ = totals.strip("| ").split(" | ")
    assert name == "All" and max(int(handler), int(middleware)) <= MOST_CALLS
