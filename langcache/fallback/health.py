"""Which routes are failing. All conversations share it."""

from msgspec import Struct
from msgspec.structs import replace

from langcache.providers.failures import Failure, Trouble

FAILURES_TO_REST = 3
SHORTEST_REST_S = 5.0
LONGEST_REST_S = 60.0
DENIED_REST_S = 120.0
LONGEST_RETRY_AFTER_S = 3600.0
SLOW_FAILURE_S = 10.0
"""Failures that take this long are too dear to wait for a third."""
PROBE_S = 30.0
"""How long a probe keeps other calls away, unless it ends sooner."""
REMEMBERED_S = 900.0


class Health(Struct, array_like=True, frozen=True, gc=False):
    failures: int = 0
    """In a row."""
    since: float = 0.0
    tried_at: float = 0.0
    took_s: float = 0.0
    """How long the latest failure held its call up."""
    rests_until: float = 0.0
    barred_until: float = 0.0
    """By the provider's own word, so that not even a warm cache is a reason to ask."""

    def failed(self, failure: Failure, took_s: float, now: float) -> "Health":
        failures, since = self.failures + 1, self.since if self.failures else now
        barred = min(failure.retry_after or 0.0, LONGEST_RETRY_AFTER_S)
        if failure.trouble == Trouble.DENIED:
            barred = max(barred, DENIED_REST_S)
        rest = 0.0
        if failures >= FAILURES_TO_REST or (failures > 1 and took_s >= SLOW_FAILURE_S):
            # The longer an outage has lasted, the longer it is likely to go on.
            rest = min(max(SHORTEST_REST_S, (now - since) / 2, took_s), LONGEST_REST_S)
        until = now + max(rest, barred) if rest or barred else 0.0
        return Health(failures, since, now, took_s, until, now + barred)

    def has_just_stalled(self, now: float) -> bool:
        return self.took_s >= SLOW_FAILURE_S and now - self.tried_at < self.took_s

    def probed(self, now: float) -> "Health":
        return replace(self, tried_at=now, rests_until=now + max(PROBE_S, self.took_s))

    def lifetime(self, now: float) -> float:
        return max(0.0, self.rests_until - now) + REMEMBERED_S


HEALTHY = Health()
