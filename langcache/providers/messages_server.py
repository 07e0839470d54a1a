"""Another maker's model behind Claude's Messages format, as llama.cpp and vLLM serve it."""

from typing import ClassVar

from langcache.planning.rules import Rules
from langcache.providers.anthropic import Anthropic
from langcache.providers.base import SELF_HOSTED, Json, without
from langcache.providers.chat import UNKNOWN_CACHE
from langcache.providers.claude import MODELS


class MessagesServer(Anthropic):
    """It adds no field, and leaves others' markers where they are."""

    name: ClassVar[str] = SELF_HOSTED
    provider = SELF_HOSTED
    hosts = None
    default_for = "messages"
    passes_markers = True
    warming_output = 1

    def read_rules(self) -> Rules:
        return UNKNOWN_CACHE

    def stands_for(self, model: str) -> bool:
        return bool(MODELS.search(model))

    def thinks(self, body: Json) -> bool:
        return False

    def warming(self, body: Json) -> Json:
        return without(body, "stream") | {"max_tokens": self.warming_output}
