"""The charge that some hosts put in a reply's usage, which outranks list prices."""

import re

from langcache.providers.base import Dialect, Json

TICKS_IN_A_DOLLAR = 10**10  # https://docs.x.ai/developers/cost-tracking
_GATEWAYS = re.compile(r"(^|\.)(openrouter\.ai|ai-gateway\.vercel\.sh)$")


def reported_charge(dialect: Dialect, counts: Json) -> float | None:
    """Read the charge, from a host whose unit is known: another's may be credits or yuan."""
    host = dialect.endpoint.host
    # OpenRouter may be behind a proxy that the user has named so.
    if dialect.provider == "openrouter" or _GATEWAYS.search(host):
        return _gateway(counts)
    if f".{host}".endswith(".api.x.ai"):
        ticks = _number(counts, "cost_in_usd_ticks")
        return None if ticks is None else ticks / TICKS_IN_A_DOLLAR
    return _number(counts.get("cost"), "total_cost") if host == "api.perplexity.ai" else None


def _number(counts: object, name: str) -> float | None:
    value = counts.get(name) if isinstance(counts, dict) else None
    return float(value) if isinstance(value, int | float) else None


def _gateway(counts: Json) -> float | None:
    """With the user's own key, `cost` is the gateway's fee, and the upstream bills the rest."""
    cost = _number(counts, "cost")
    if cost is None or not counts.get("is_byok"):
        return cost
    upstream = _number(counts.get("cost_details"), "upstream_inference_cost")
    return None if upstream is None else cost + upstream
