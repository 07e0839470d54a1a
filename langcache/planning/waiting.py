"""When a call should wait for another to write a shared prefix, and for how long."""

from typing import NamedTuple

from langcache.planning.planner import Plan
from langcache.planning.prompt import Place
from langcache.planning.tables import Table

WORTH_WAITING = 2048
"""Cold tokens. Fewer save under a cent on any model of middling price."""
GUESSED_FIRST_TOKEN_S = 2.0
"""Until a route has shown its own. A wait that proves too short doubles it."""
MARGIN = 1.1
"""On an estimate of the time to the first token, within the goal of 1.2."""
PAUSE_S = 600
"""On a route where waiting does not help, calls go without it for so long between trials."""
MISSES_TO_PAUSE = 3
"""In a row, since a cache that promises no hit loses some."""


class RouteTiming(NamedTuple):
    """What waiting on one route has shown."""

    first_token_s: float | None = None
    """How long a cold prompt takes to become readable."""
    misses: int = 0
    paused_until: float = 0.0

    @property
    def estimate(self) -> float:
        return GUESSED_FIRST_TOKEN_S if self.first_token_s is None else self.first_token_s * MARGIN

    def timed(self, seconds: float) -> "RouteTiming":
        """Learn from a first token. The estimate rises at once, as a short wait saves nothing."""
        known = self.first_token_s or seconds
        return self._replace(first_token_s=max(seconds, (seconds + known) / 2))

    def answered(self, seconds: float) -> "RouteTiming":
        """Learn from a whole answer, which its first token cannot have followed."""
        return self._replace(first_token_s=seconds) if seconds * MARGIN < self.estimate else self

    def missed(self, now: float, *, guessed_s: float | None, timed_out: bool) -> "RouteTiming":
        """Learn from a wait in vain. `guessed_s` is the estimate that ended it, if one did."""
        if timed_out or (guessed_s is None and self.misses + 1 >= MISSES_TO_PAUSE):
            return RouteTiming(self.first_token_s, 0, now + PAUSE_S)
        if guessed_s is None:
            return self._replace(misses=self.misses + 1)
        return self._replace(first_token_s=max(self.first_token_s or 0, 2 * guessed_s))


TIMINGS = Table("timing", RouteTiming, capacity=1024, lifetime=6 * PAUSE_S)
ALONE = Table("alone", bool, capacity=2_000, lifetime=6 * PAUSE_S)
"""By call site: whether its latest wait for siblings was in vain."""


def savings(plan: Plan) -> dict[Place, float]:
    """List the prefixes worth waiting for, longest first, with the dollars that each saves."""
    lookup, rates, rules = plan.lookup, plan.quote.rates, plan.lookup.route.rules
    has_no_cache = rules.usual_rates.writes and not rules.max_marks
    if not plan.quote.priced or has_no_cache or lookup.tokens - lookup.warm_tokens < WORTH_WAITING:
        return {}
    found = {}
    for place, ttl in reversed(plan.markers.items()):
        tokens = lookup.tokens_at(place)
        cold = tokens - lookup.warm_tokens
        saving = cold * ((rates.write(ttl) if rules.max_marks else rates.input) - rates.read)
        if cold >= WORTH_WAITING and tokens >= rules.min_tokens and saving > 0:
            found[place] = saving
    return found


def warming_cost(plan: Plan, output_tokens: int) -> float:
    """Price a warming request. The call still follows it, and reads what it wrote."""
    written = plan.lookup.tokens_at(max(plan.markers))
    return plan.expected_cost(written) + output_tokens * plan.quote.rates.output
