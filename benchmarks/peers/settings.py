"""The settings that are tried for each peer, from its installed source and documentation."""

from itertools import product
from typing import NamedTuple

PYDANTIC_AI, LITELLM = "pydantic-ai", "LiteLLM"
MODULES = {PYDANTIC_AI: "with_pydantic_ai", LITELLM: "with_litellm"}


class Markers(NamedTuple):
    """The TTL of the marker on each part of a prompt, in order. Both peers can place any."""

    tools: str | None = None
    system: str | None = None
    previous: str | None = None  # the message before the last
    last: str | None = None

    def __str__(self) -> str:
        marked = (f"{part} {ttl}" for part, ttl in self._asdict().items() if ttl)
        return ", ".join(marked) or "no caching"

    def setting(self, peer: str) -> dict:
        if peer == PYDANTIC_AI:
            return {
                "anthropic_cache_tool_definitions": self.tools or False,
                "anthropic_cache_instructions": self.system or False,
                "cache_point": self.previous,
                "anthropic_cache": self.last or False,
            }
        places = (
            {"location": "tool_config"},
            {"location": "message", "role": "system"},
            {"location": "message", "index": -2},
            {"location": "message", "index": -1},
        )
        points = [
            {**place, "control": {"type": "ephemeral", "ttl": ttl}}
            for place, ttl in zip(places, self, strict=True)
            if ttl
        ]
        return {"cache_control_injection_points": points}


def _is_allowed(markers: Markers) -> bool:
    """Anthropic refuses an hour after five minutes."""
    ttls = [ttl for ttl in markers if ttl]
    return ttls == sorted(ttls, key=["1h", "5m"].index)


MARKERS = list(filter(_is_allowed, map(Markers._make, product([None, "5m", "1h"], repeat=4))))
AUTOMATIC = {"cache": "5m"}
"""Caching simply turned on: `cache=True`, or LiteLLM's `enable_anthropic_prompt_caching`."""

# These are no settings: the application is rewritten, and the model reads another prompt. The lines
# that change become instructions of their own, and tools that come and go are deferred.
CHANGING = ("bigtool", "home_agent", "rag_research", "react_agent")
REWRITTEN = [
    {"on_change": "append", **AUTOMATIC},
    {"on_change": "append", **Markers("1h", "1h", last="5m").setting(PYDANTIC_AI)},
    {"on_change": "rewrite", **Markers("5m", "5m").setting(PYDANTIC_AI)},
]


def _retrying(**options) -> dict:
    return {"num_retries": 4, "allowed_fails": 4, **options}


FALLBACK = {
    PYDANTIC_AI: {
        "`ModelFallback`": {"attempts": 1, "sticky": False},
        "`sticky=True`": {"attempts": 1, "sticky": True},
        "`sticky=True`, 5 attempts": {"attempts": 5, "sticky": True},
    },
    LITELLM: {
        "4 retries": _retrying(),
        "4 retries, 30 min cooldown": _retrying(cooldown_time=1800),
        "4 retries, 1 day cooldown": _retrying(cooldown_time=86_400),
        "4 retries, cache pin": _retrying(optional_pre_call_checks=["prompt_caching"]),
    },
}
