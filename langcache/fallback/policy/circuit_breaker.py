"""Decides when a failing route is left alone, and when it is tried again."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from langcache.planning.failures import LONGEST_RETRY_AFTER_S, ErrorKind, Failure
from langcache.planning.rules import HOUR
from langcache.planning.tables import Table

FAILURES_TO_OPEN = 3
"""As many as one call makes with the anthropic and openai SDKs' default of two retries."""
SLOW_FAILURE_S = 10.0
"""A failure that outlasts the default `max_wait` is too dear to wait for a third."""
SHORTEST_OPEN_S, LONGEST_OPEN_S = 5.0, 60.0
"""A blip costs seconds of the preferred route, and the end of an outage is seen within a minute."""
DENIED_OPEN_S = 120.0
"""A key or a quota takes a person to mend."""
PROBE_S = 30.0
"""How long a probe keeps other calls away, unless it ends sooner."""
SLOWEST_DECAY = 0.99
"""At each answer, so that one very slow answer does not hide every later stall."""


class Health(Struct, array_like=True, frozen=True, gc=False):
    """A route's latest run of failures. While its circuit is open, calls go elsewhere."""

    failures: int = 0
    since: float = 0.0
    tried_at: float = 0.0
    took_s: float = 0.0
    """How long the latest failure held its call up."""
    circuit_open_until: float = 0.0
    retry_after_until: float = 0.0
    """By the provider's own word, so that not even a warm cache is a reason to ask."""


class Pending(NamedTuple):
    """This process's calls that have heard nothing from a route, since it last answered any."""

    sent_at: tuple[float, ...] = ()
    slowest_s: float = 0.0
    """The longest recent wait that ended in an answer."""


HEALTHY = Health()
HEALTH = Table("health", Health, capacity=10_000, lifetime=900)
PENDING = Table("pending", Pending, capacity=10_000, lifetime=HOUR)


def after_failure(health: Health, failure: Failure, took_s: float, now: float) -> Health:
    """Add a failure to a route's health. One that is about the request changes nothing."""
    if failure.kind not in (ErrorKind.TRANSIENT, ErrorKind.DENIED):
        return health
    failures, since = health.failures + 1, health.since if health.failures else now
    asked = min(failure.retry_after or 0.0, LONGEST_RETRY_AFTER_S)
    if failure.kind == ErrorKind.DENIED:
        asked = max(asked, DENIED_OPEN_S)
    open_s = 0.0
    if failures >= FAILURES_TO_OPEN or (failures > 1 and took_s >= SLOW_FAILURE_S):
        # The longer an outage has lasted, the longer it is likely to go on.
        open_s = min(max(SHORTEST_OPEN_S, (now - since) / 2, took_s), LONGEST_OPEN_S)
    until = now + max(open_s, asked) if open_s or asked else 0.0
    return Health(failures, since, now, took_s, until, now + asked)


def after_probe(health: Health, now: float) -> Health:
    """Note in a route's health that a call has set out to test it, which keeps others away."""
    return replace(health, tried_at=now, circuit_open_until=now + max(PROBE_S, health.took_s))


def after_answer(pending: Pending, took_s: float) -> Pending:
    """Clear what is pending once an answer has begun, as silent calls are merely slow."""
    return Pending((), max(took_s, pending.slowest_s * SLOWEST_DECAY))


def after_silence(health: Health, pending: Pending, stall_timeout: float, now: float) -> Health:
    """Open the circuit on calls that are stalled, before they time out.

    One silent call may be a long answer, so it gets twice as long as two do. Neither counts until
    it has taken twice as long as the route's slowest answer.
    """
    silences = [now - at for at in pending.sent_at[:2]]
    if health.circuit_open_until or not any(
        silence >= max(stall_timeout / calls, 2 * pending.slowest_s)
        for calls, silence in enumerate(silences, 1)
    ):
        return health
    since = health.since if health.failures else now
    return Health(health.failures + 1, since, now, silences[0], now + silences[0])


def has_just_stalled(health: Health, now: float) -> bool:
    """Whether the latest failure was slow, and ended less long ago than it lasted."""
    return health.took_s >= SLOW_FAILURE_S and now - health.tried_at < health.took_s
