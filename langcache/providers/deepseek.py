"""DeepSeek: https://api-docs.deepseek.com/guides/kv_cache

The cache is automatic. A hit must match a whole stored unit, so a shared prefix misses twice.
"""

import re
from typing import ClassVar

from langcache.planning.costs import Rates
from langcache.planning.rules import HOUR, Rules
from langcache.providers.base import Controls, Items, Json, Written
from langcache.providers.chat import Chat
from langcache.providers.responses import Responses

RULES = Rules(
    ttls=(HOUR,),  # "hours to days"
    min_tokens=128,
    usual_rates=Rates(input=1, read=0.02, output=4),
    rounding=128,
    best_effort=True,
)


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

    def join(self, body: Json, items: Items, controls: Controls) -> Written:
        usual = "disabled" if self.model.endswith("deepseek-chat") else "enabled"
        thinks = (body.get("thinking") or {}).get("type", usual) != "disabled"
        if thinks:
            items = items | {"messages": list(map(_with_reasoning, items["messages"]))}
        return super().join(body, items, controls)


class DeepSeekResponses(DeepSeek, Responses):
    """DeepSeek's automatic cache, in the Responses format."""

    apis: ClassVar[tuple[str, ...]] = ("responses",)
    setting_names = Responses.setting_names


def _with_reasoning(message: Json) -> Json:
    """In thinking mode, a tool call is refused without this field."""
    lacks = message.get("tool_calls") and message.get("reasoning_content") is None
    return {**message, "reasoning_content": ""} if lacks else message
