"""Claude behind a gateway that speaks Chat Completions and hands `cache_control` on."""

import re
from dataclasses import replace
from typing import ClassVar

from langcache.planning.rules import HOUR, Rules
from langcache.providers.anthropic import MARKER, cache_control
from langcache.providers.base import CannotWarmError, Controls, Items, Json, Written, marker_ttl
from langcache.providers.chat import Chat
from langcache.providers.claude import FIVE_MINUTES, MODELS, always_thinks, claude_rules

_REASONING = ("thinking", "reasoning", "reasoning_effort")


class EphemeralChat(Chat):
    """Chat Completions with Claude's style of marker on content parts."""

    passes_markers = False
    marker = MARKER

    def mark(self, part: Json, ttl: int) -> Json:
        return cache_control(part, ttl)

    def request_ttl(self, body: Json) -> int | None:
        return marker_ttl(body, MARKER, FIVE_MINUTES)

    def join(self, body: Json, items: Items, controls: Controls) -> Written:
        body, added = super().join(body, items, controls)
        return Written(body, ["ttl"] * (HOUR in controls.ttls) + [*added])


class ClaudeChat(EphemeralChat):
    """Claude's cache rules, in the Chat Completions format."""

    name: ClassVar[str] = "anthropic"
    provider = "anthropic"
    models: ClassVar[re.Pattern[str] | None] = MODELS
    setting_names = ("tool_choice", "parallel_tool_calls", "response_format", *_REASONING)

    def read_rules(self) -> Rules:
        rules = claude_rules(self.model)
        if self.endpoint.host == "api.anthropic.com":  # its own compatible endpoint has no cache
            return replace(rules, max_marks=0, divides=False, best_effort=True)
        return rules

    def settings(self, body: Json, has_media: bool) -> Json:
        return super().settings(body, has_media) | ({"images": True} if has_media else {})

    def thinks(self, body: Json) -> bool:
        return always_thinks(self.model) or _asks_to_reason(body)

    def sets_thinking(self, body: Json) -> bool:
        return _asks_to_reason(body)

    def warming(self, body: Json) -> Json:
        if _asks_to_reason(body):
            raise CannotWarmError("a gateway may derive the thinking budget from the output limit")
        return super().warming(body)


def _asks_to_reason(body: Json) -> bool:
    off = ("none", {"type": "disabled"}, {"effort": "none"}, {"enabled": False})
    return any(body.get(name) and body[name] not in off for name in _REASONING)
