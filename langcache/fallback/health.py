"""Reads and writes each route's health, which all of a cache's conversations share."""

from collections.abc import Callable

from langcache.engine.engine import Engine
from langcache.fallback.policy import circuit_breaker as breaker
from langcache.fallback.policy.circuit_breaker import HEALTH, HEALTHY, PENDING, Health, Pending
from langcache.fallback.routes import FallbackRoute
from langcache.planning.failures import ErrorKind, Failure
from langcache.planning.tables import PRIVATE
from langcache.warn_once import logger


class HealthRecords:
    """Applies the circuit breaker's decisions to the store, and logs what changes."""

    def __init__(self, engine: Engine, stall_timeout: float) -> None:
        self._store, self._now, self._notices = engine.store, engine.clock.now, engine.notices
        self._stall_timeout = stall_timeout

    def of(self, route: FallbackRoute) -> Health:
        """Give a route's health, after opening its circuit if calls to it have stalled."""
        health = self._store.get(HEALTH, route.key) or HEALTHY
        pending = self._store.get(PENDING, PRIVATE + route.key)
        if pending and pending.sent_at:
            stalled = breaker.after_silence(health, pending, self._stall_timeout, self._now())
            if stalled is not health and self._swap(route, health, stalled):
                logger.warning(
                    "%s has been silent for %.0f s, and rests.", route.name, stalled.took_s
                )
                self._pending(route, lambda old: old._replace(sent_at=()))
            return stalled
        return health

    def is_out_of_date(self, route: FallbackRoute) -> bool:
        """Whether no recent call of this process has refreshed what other workers know."""
        return self._store.get(PENDING, PRIVATE + route.key) is None

    def claim_probe(self, route: FallbackRoute, seen: Health) -> bool:
        """Take the turn to test a resting route. False if its health has changed since `seen`."""
        if not seen.circuit_open_until:
            return True
        return self._swap(route, seen, breaker.after_probe(seen, self._now()))

    def sent(self, route: FallbackRoute, at: float) -> None:
        """Note that a call is waiting for the route."""
        self._pending(route, lambda old: Pending((*old.sent_at, at), old.slowest_s))

    def heard(self, route: FallbackRoute, sent_at: float) -> None:
        """Note that the route has begun to answer."""
        self._pending(route, lambda old: breaker.after_answer(old, self._now() - sent_at))

    def answered(self, route: FallbackRoute) -> None:
        """Note a whole answer, which ends the route's run of failures."""
        if (health := self._store.get(HEALTH, route.key)) and health.failures:
            self._store.commit([HEALTH.put(route.key, HEALTHY)])  # a deletion would go unnoticed
            if health.circuit_open_until:
                logger.info("%s answers again.", route.name)

    def failed(
        self, route: FallbackRoute, error: BaseException, failure: Failure, sent_at: float
    ) -> None:
        """Note a failed attempt, and log it if that changes how the route is treated."""

        def without_this(old: Pending) -> Pending:
            waiting = list(old.sent_at)
            if sent_at in waiting:
                waiting.remove(sent_at)
            return old._replace(sent_at=tuple(waiting))

        self._pending(route, without_this)
        while True:
            before, now = self._store.get(HEALTH, route.key) or HEALTHY, self._now()
            health = breaker.after_failure(before, failure, now - sent_at, now)
            if health is before or self._swap(route, before, health):
                break
        # The error's own message may quote the prompt or the key.
        what = type(error).__name__ + (f", status {failure.status}" if failure.status else "")
        if failure.kind == ErrorKind.UNKNOWN:
            message = "%s did not answer a request (%s), so any other route gets a try."
            self._notices.warn((route.key, what), message, route.name, what)
        elif failure.kind == ErrorKind.DENIED and before.retry_after_until <= now:
            logger.error(
                "%s refuses all requests (%s). Check its key, quota and model name. Other routes "
                "take its calls, and it is tried again in %.0f s.",
                route.name,
                what,
                health.circuit_open_until - now,
            )
        elif health.circuit_open_until and not before.circuit_open_until:
            logger.warning("%s is failing (%s), and rests.", route.name, what)

    def _pending(self, route: FallbackRoute, change: Callable[[Pending], Pending]) -> None:
        update = PENDING.change(PRIVATE + route.key, lambda old: change(old or Pending()))
        self._store.commit([update])

    def _swap(self, route: FallbackRoute, seen: Health, new: Health) -> bool:
        """Store `new`, unless the record is no longer the one that it was made from."""
        swapped = False

        def change(old: Health | None) -> Health | None:
            nonlocal swapped
            swapped = (old or HEALTHY) == seen
            return new if swapped else old

        lifetime = max(0.0, new.circuit_open_until - self._now()) + HEALTH.lifetime
        self._store.commit([HEALTH.change(route.key, change, lifetime)])
        return swapped
