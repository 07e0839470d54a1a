"""A decision reads from a shared store only what its one round trip has loaded."""

import pytest

from benchmarks import scenarios, search
from langcache.engine import sender
from langcache.planning.planner import keys_for, plan_request
from langcache.planning.tables import PRIVATE, TEXTS


class Strict:
    """A snapshot that notes each read of a shared record that was not loaded."""

    def __init__(self, store, loaded):
        self.store, self.loaded, self.unloaded = store, set(loaded), []

    def get(self, table, key):
        record = self.store.get(table, key)
        is_shared = table is not TEXTS and not key.startswith(PRIVATE)
        if is_shared and record is not None and (table, key) not in self.loaded:
            self.unloaded.append((table.name, key))
        return record


@pytest.mark.parametrize("seed", [2, 6, 7, 9])
def test_the_planner_reads_only_what_was_loaded(seed, monkeypatch):
    unloaded, plans = [], []

    def plan(prompt, context, route, settings, store, *rest):
        strict = Strict(store, keys_for(prompt, context, route, store))
        plans.append(plan_request(prompt, context, route, settings, strict, *rest))
        # A conversation's record brings its own longest entry along.
        match = plans[-1].lookup.match
        carried = [each.key for each in match.previous.entries.values()] if match else []
        unloaded.extend(name for name, key in strict.unloaded if key not in carried)
        return plans[-1]

    monkeypatch.setattr(sender, "plan_request", plan)
    search.run(scenarios.generate(seed), "langcache")
    assert plans and not unloaded
