"""DeepSeek: https://api-docs.deepseek.com/guides/kv_cache

The cache is automatic. A hit must match a whole stored unit, so a shared prefix misses twice.
"""

import re
from typing import ClassVar

from langcache.planning.context import CallContext
from langcache.planning.costs import Rates
from langcache.planning.rules import HOUR, Rules
from langcache.providers.base import Json
from langcache.providers.chat import Chat
from langcache.providers.responses import Responses

RULES = Rules(
    ttls=(HOUR,),  # "hours to days"
    min_tokens=128,
    usual_rates=Rates(input=1, read=0.02, output=4),
    rounding=128,
    best_effort=True,
)
NO_REASONING = " "
"""Kimi, and by some reports DeepSeek's pro model, take an empty string for a missing field."""


class DeepSeek(Chat):
    """DeepSeek's automatic cache, in the Chat Completions format."""

    name: ClassVar[str] = "deepseek"
    provider = "deepseek"
    hosts = re.compile(r"^api\.deepseek\.com$")
    # The API's names. Open weights, on a server of the user's own, go by others.
    models = re.compile(r"^(deepseek/)?deepseek-(chat|reasoner|(v\d+-)?(flash|pro))$")
    passes_markers = False
    setting_names: tuple[str, ...] = (*Chat.setting_names, "thinking", "user_id")

    def read_rules(self) -> Rules:
        return RULES

    def conform(self, body: Json, context: CallContext) -> tuple[Json, str | None]:
        if self.provider != DeepSeek.provider:  # another seller runs the model, by its own rules
            return body, None
        return with_reasoning(body, context, thinks=not self.model.endswith("deepseek-chat"))


class DeepSeekResponses(DeepSeek, Responses):
    """DeepSeek's automatic cache, in the Responses format."""

    setting_names = Responses.setting_names


def with_reasoning(body: Json, context: CallContext, *, thinks: bool) -> tuple[Json, str | None]:
    """Supply `reasoning_content`, which thinking mode demands once a tool has been called.

    `thinks` is the model's default. Replies before the first call stay as they were first sent.
    """
    mode = (body.get("thinking") or {}).get("type", "enabled" if thinks else "disabled")
    if mode == "disabled" or body.get("reasoning_effort") == "none":
        return body, None
    messages, called, change = list(body.get("messages", ())), False, None
    for index, message in enumerate(messages):
        calls = message.get("tool_calls")
        called = called or bool(calls)
        if called and message["role"] == "assistant" and message.get("reasoning_content") is None:
            stored = calls and context.reasoning.get(calls[0].get("id"))
            messages[index] = message | {"reasoning_content": stored or NO_REASONING}
            change = "added the reasoning_content that thinking mode demands after a tool call"
    return body | {"messages": messages} if change else body, change
