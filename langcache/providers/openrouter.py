"""OpenRouter: https://openrouter.ai/docs/guides/best-practices/prompt-caching

The rules are those of the model's maker. A session keeps a prefix with one upstream host, and
each reply states its charge.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from langcache.planning.prompt import Role
from langcache.planning.rules import Rules
from langcache.providers import deepseek, openai
from langcache.providers.anthropic import MARKER
from langcache.providers.base import (
    Controls,
    Edit,
    Endpoint,
    Json,
    Part,
    marker_ttl,
)
from langcache.providers.chat import Chat
from langcache.providers.claude import FIVE_MINUTES
from langcache.providers.claude_gateway import ClaudeChat
from langcache.providers.gemini import GeminiChat
from langcache.providers.qwen import Qwen

SESSION = "session_id"
ROUTERS = re.compile(r"^~?openrouter/|@preset/|router\b")
"""These choose a model for each prompt, and a session would pin their first choice."""


class OpenRouter(Chat):
    """The dialect for any model on OpenRouter. Its subclasses add each maker's rules."""

    name: ClassVar[str] = "openrouter"
    apis: ClassVar[tuple[str, ...]] = ("chat", "openrouter-chat")
    default_for = "openrouter-chat"
    provider = "openrouter"
    hosts: ClassVar[re.Pattern[str] | None] = re.compile(r"(^|\.)openrouter\.ai$")
    models: ClassVar[re.Pattern[str] | None] = None
    maker = ""
    foreign_fields: tuple[str, ...] = (MARKER, openai.RETENTION)
    limit = "max_tokens"

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.keyed = not ROUTERS.search(self.model)

    @classmethod
    def suits(cls, model: str) -> bool:
        return model.lstrip("~").startswith(cls.maker)

    def request_fields(self, body: Json, controls: Controls) -> Json:
        fields = super().request_fields(body, controls)
        fields.pop("stream_options", None)  # usage always comes
        # Left to itself it goes by the first two messages, so each conversation would start
        # cold, and so would each compaction.
        if controls.cache_key and SESSION not in body and not body.get("models"):
            fields[SESSION] = controls.cache_key
        return fields


class OpenRouterClaude(OpenRouter, ClaudeChat):
    """Claude on OpenRouter."""

    maker = "anthropic/"

    def parts(self, role: Role, item: Any) -> Iterator[Part]:
        for part in super().parts(role, item):
            if role == "tools" and "function" in item:
                ttl = marker_ttl(item, MARKER, FIVE_MINUTES)
                part.markable, part.marker = True, self.rules.offered(ttl)
            yield part

    def edit(self, role: Role, item: Any, edits: Mapping[int, Edit]) -> Any:
        item = super().edit(role, item, edits)
        return edits[0].apply(item, self.mark)[0] if role == "tools" and edits else item


class OpenRouterGPT(OpenRouter, openai.OpenAIChat):
    """A GPT model on OpenRouter."""

    maker = "openai/"

    @classmethod
    def suits(cls, model: str) -> bool:
        return super().suits(model) and bool(openai.MODELS.search(model))


class OpenRouterQwen(OpenRouter, Qwen):
    """Qwen on OpenRouter."""

    maker = "qwen/"


class OpenRouterGemini(OpenRouter, GeminiChat):
    """A marker here makes a cache object, which is billed for storage, so none is added."""

    maker = "google/gemini"
    passes_markers = True


class OpenRouterDeepSeek(OpenRouter):
    """DeepSeek on OpenRouter."""

    maker = "deepseek/"

    def read_rules(self) -> Rules:
        return deepseek.RULES
