"""Amazon Bedrock, in the formats of the models' makers. Converse has a file of its own.

https://docs.aws.amazon.com/bedrock/latest/userguide/prompt-caching.html
"""

import re
from dataclasses import replace
from typing import ClassVar

from langcache.planning.rules import Rules
from langcache.providers import openai
from langcache.providers.anthropic import Anthropic
from langcache.providers.base import Dialect, Endpoint
from langcache.providers.claude import BEFORE_4_5, FIVE_MINUTES, claude_rules

HOSTS = re.compile(r"(^|\.)bedrock-(runtime|mantle)\b.*\.(amazonaws\.com|api\.aws)$")
# These refuse a marker as a lack of access, in an error that does not name it.
WITHOUT_CACHE = re.compile(r"claude-(v2|instant|3-(haiku|sonnet|opus)|3-5-sonnet)")


def bedrock_claude_rules(endpoint: Endpoint) -> Rules:
    """Work out Claude's cache rules on Bedrock, which offers older models less."""
    model, rules = endpoint.model, claude_rules(endpoint.model)
    if WITHOUT_CACHE.search(model) or endpoint.profile.get("cache") is False:
        return replace(rules, max_marks=0, divides=False, best_effort=True)
    return replace(
        rules,
        ttls=(FIVE_MINUTES,) if BEFORE_4_5.search(model) else rules.ttls,
        min_tokens=4096 if "opus-4-7" in model else rules.min_tokens,
    )


class OnBedrock(Dialect):
    """What Bedrock's dialects share."""

    name: ClassVar[str] = "bedrock"
    provider = "bedrock"
    hosts: ClassVar[re.Pattern[str] | None] = HOSTS
    models: ClassVar[re.Pattern[str] | None] = None


class BedrockClaude(OnBedrock, Anthropic):
    """Claude on Bedrock, in the Messages format."""

    apis: ClassVar[tuple[str, ...]] = ("bedrock-messages", "messages")
    default_for = "bedrock-messages"
    warming_output = 1  # only Anthropic's own API is documented to take a request for none

    def read_rules(self) -> Rules:
        return self.with_profile(bedrock_claude_rules(self.endpoint))

    def stands_for(self, model: str) -> bool:
        return "claude" not in self.model


class BedrockGPT(OnBedrock, openai.OpenAIChat):
    """A GPT model on Bedrock, in the Chat Completions format."""

    @classmethod
    def suits(cls, model: str) -> bool:
        return bool(openai.MODELS.search(model))


class BedrockGPTResponses(BedrockGPT, openai.OpenAIResponses):
    """A GPT model on Bedrock, in the Responses format."""

    ttls = (openai.HALF_HOUR,)
    prewarms = False
