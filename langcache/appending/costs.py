"""What moving a part of a prompt saves or costs on one request, in tokens of plain input."""

from typing import NamedTuple

from langcache.appending.memory import FADING, Past
from langcache.planning.context import Route
from langcache.planning.prompt import Prompt

FRAME_TOKENS = 55
"""About what a pointer and the words around a block come to."""


class Stakes(NamedTuple):
    """The amounts at stake between a request and the one before it."""

    kept: int
    """The tokens that a change in front would lose. 0 if no cache holds them anyway."""
    discount: float
    """The share of the input price that a read saves."""
    age: int

    def lead(self, before: float, tokens: int, *, changed: bool, cost: int) -> float:
        """Add this request to the bill of a part of `tokens`.

        Unchanged, it and `cost` more tokens are sent in full where they could have been read. Of
        several turns that were not seen, only one is taken to have changed it.
        """
        if not self.kept:
            return before * FADING
        gain = max(0, self.kept - tokens) * self.discount if changed else 0.0
        loss = (self.age - changed) * cost * self.discount
        return before * FADING + gain - loss - FRAME_TOKENS


def stakes_of(prompt: Prompt, past: Past, route: Route, now: float, ttl: float) -> Stakes:
    """Weigh a request against its conversation's previous one, whose entry lasts for `ttl`."""
    rates = route.prices(prompt.tokens, now)
    rates = rates if rates and rates.input else route.rules.usual_rates
    kept = prompt.head_tokens + prompt.history.tokens_before(prompt.history.replies[-1])
    is_cached = kept >= route.rules.min_tokens and now - past.sent.at <= ttl * past.age
    return Stakes(kept * is_cached, 1 - rates.read / rates.input, past.age)
