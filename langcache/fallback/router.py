"""What all calls through one fallback model share."""

import logging
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from langcache.engine.engine import Engine
from langcache.fallback.affinity import Affinity
from langcache.fallback.health import HEALTHY, REMEMBERED_S, Health
from langcache.fallback.options import Options
from langcache.fallback.routes import Route
from langcache.fallback.travel import Issuers
from langcache.hooks.handler import Handler
from langcache.planning.rules import HOUR
from langcache.providers.failures import Failure, Trouble
from langcache.state.store import Table

logger = logging.getLogger("langcache")

_TABLES: WeakKeyDictionary[Engine, tuple[Table[Health], Table[Affinity]]] = WeakKeyDictionary()
"""They outlive a fallback model, which an application may build for each request."""


class Router:
    def __init__(self, handler: Handler, routes: Sequence[Route], options: Options) -> None:
        self.handler, self.routes, self.options = handler, routes, options
        self.engine = engine = handler.engine
        self.by_name = {route.name: route for route in routes}
        self.scope = " ".join(self.by_name)
        self.issuers = Issuers(routes)
        self.on = engine.settings.mode != "off"
        self.reached = {r for r in routes if self.on and _is_reached(r)}
        """The routes whose requests pass through the engine, which can quote them unsent."""
        store = engine.store
        with store.lock:
            if engine not in _TABLES:
                _TABLES[engine] = (
                    store.table("health", Health, capacity=10_000, lifetime=REMEMBERED_S),
                    store.table("affinity", Affinity, capacity=40_000, lifetime=2 * HOUR),
                )
            self.healths, self.affinities = _TABLES[engine]

    def __deepcopy__(self, memo: object) -> "Router":
        return self

    def __repr__(self) -> str:
        return f"<{self.scope}>"

    def health(self, route: Route) -> Health:
        return self.healths.get(route.key) or HEALTHY

    def claim_probe(self, route: Route) -> bool:
        """Whether this call is the one that tests a route after its rest. Hold the store's lock."""
        if not (health := self.health(route)).rests_until:
            return False
        now = self.engine.clock.now()
        health = health.probed(now)
        self.healths.put(route.key, health, health.lifetime(now))
        return True

    def failed(self, route: Route, error: Exception, failure: Failure, took_s: float) -> None:
        now = self.engine.clock.now()
        with self.engine.store.lock:
            before = self.health(route)
            health = before.failed(failure, took_s, now)
            self.healths.put(route.key, health, health.lifetime(now))
        # The error's own message may quote the prompt or the key.
        what = type(error).__name__ + (f", status {failure.status}" if failure.status else "")
        if failure.trouble == Trouble.DENIED and before.barred_until <= now:
            logger.error(
                "%s refuses all requests (%s). Check its key, quota and model name. Other routes "
                "take its calls, and it is tried again in %.0f s.",
                route.name,
                what,
                health.rests_until - now,
            )
        elif health.rests_until and not before.rests_until:
            logger.warning("%s is failing (%s), and rests.", route.name, what)

    def answered(self, route: Route) -> None:
        if (health := self.health(route)).failures:
            self.healths.put(route.key, HEALTHY)  # other workers would not notice a deletion
            if health.rests_until:
                logger.info("%s answers again.", route.name)


def _is_reached(route: Route) -> bool:
    """Of the formats that ChatBedrock speaks, the engine reads only Claude's."""
    known_format = route.family != "bedrock" or "claude" in route.name
    return known_format and hasattr(route.model._generate, "langcache_shim")
