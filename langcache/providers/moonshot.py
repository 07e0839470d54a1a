"""Moonshot's Kimi models: https://platform.moonshot.ai/docs/guide/use-kimi-k2-thinking-model"""

import re
from typing import ClassVar

from langcache.planning.context import CallContext
from langcache.providers.base import Json
from langcache.providers.chat import Chat
from langcache.providers.deepseek import with_reasoning

_THINKS = re.compile(r"thinking|kimi-k(2\.|[3-9])")


class Moonshot(Chat):
    """Moonshot's own API, which wants reasoning back as DeepSeek's does."""

    name: ClassVar[str] = "moonshotai"
    provider = "moonshotai"
    hosts = re.compile(r"^api\.moonshot\.(ai|cn)$")

    def conform(self, body: Json, context: CallContext) -> tuple[Json, str | None]:
        return with_reasoning(body, context, thinks=bool(_THINKS.search(self.model)))
