"""What the next call would cost on each route."""

from typing import NamedTuple

from langcache.engine.stages import ModelCall, Next, Response
from langcache.fallback.policy import retries, route_selection, switching
from langcache.fallback.router import Router
from langcache.planning.context import Quote


class RouteEstimate(NamedTuple):
    """A call's expected cost on one route. `None` means unknown."""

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


class Estimator:
    """A stage in the router's place, which quotes a call on every route and sends nothing."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self.estimates: list[RouteEstimate] = []

    async def send(self, call: ModelCall, next: Next) -> Response:
        raise RuntimeError("An estimate sends nothing.")

    async def quote(self, call: ModelCall, next: Next) -> Quote | None:
        """Fill in `estimates`, and return the quote of the route that would be tried first."""
        selector = self._router.selector(call, next)
        await selector.recall()
        quotes = {name: await selector.quote(route) for name, route in selector.routes.items()}
        situation = await selector.situation()
        chosen = retries.first_step(situation).route
        warmest = route_selection.warmest(situation.routes).quote
        self.estimates = []
        for name, quote in quotes.items():
            route = situation.route(name)
            resting = not route_selection.is_available(situation, route)
            estimate = RouteEstimate(name, name == chosen, resting)
            if quote and route.quote:
                miss = switching.switch_cost(warmest or route.quote, route.quote)
                estimate = estimate._replace(
                    tokens=quote.tokens,
                    warm_tokens=quote.warm_tokens,
                    warm_until=quote.warm_until,
                    input_cost_usd=quote.input_cost if quote.priced else None,
                    switch_cost_usd=miss if quote.priced else None,
                )
            self.estimates.append(estimate)
        return quotes[chosen]
