"""What the next call would cost on each route."""

from typing import NamedTuple

from langcache.fallback.standing import Standing
from langcache.planning import routing


class RouteEstimate(NamedTuple):
    """`None` means unknown."""

    route: str
    chosen: bool
    """The call would go here first."""
    resting: bool
    tokens: int | None = None
    warm_tokens: int | None = None
    warm_until: float | None = None
    input_cost_usd: float | None = None
    switch_cost_usd: float | None = None
    """The cold miss: the part of that cost that is for what the warmest route would have read."""


def estimates(standing: Standing) -> list[RouteEstimate]:
    router = standing.router
    store, now = router.engine.store, router.engine.clock.now()
    store.pull(
        {(router.healths, route.key): None for route in router.routes}
        | {(router.affinities, key): None for key in standing.trail.shared_keys}
    )
    standing.recall()
    for route in router.routes:
        standing.ask(route)
    chosen = standing.choose(standing.ranked)[0]
    prospects = {route: standing.prospect(route) for route in router.routes}
    warmest = max(filter(None, prospects.values()), key=lambda p: p.warm_share, default=None)
    found = []
    for route, prospect in prospects.items():
        estimate = RouteEstimate(route.name, route is chosen, not standing.is_open(route, now))
        if (quote := standing.fresh[route.name]) and prospect and warmest:
            estimate = estimate._replace(
                tokens=quote.tokens,
                warm_tokens=quote.warm_tokens,
                warm_until=quote.warm_until,
                input_cost_usd=quote.input_cost if quote.priced else None,
                switch_cost_usd=routing.switch_cost(warmest, prospect) if quote.priced else None,
            )
        found.append(estimate)
    return found
