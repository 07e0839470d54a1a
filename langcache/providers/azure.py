"""Azure: https://learn.microsoft.com/en-us/azure/foundry/openai/how-to/prompt-caching

A request names a deployment, which may be called anything. The first reply names its model.
"""

import re
from dataclasses import replace
from typing import ClassVar

from langcache.planning.rules import Rules
from langcache.providers import openai
from langcache.providers.base import Dialect, Endpoint
from langcache.providers.chat import Chat
from langcache.providers.responses import Responses

IN_MEMORY_S = 300
"""What can be counted on under in-memory retention, the default before GPT-5.5."""


class OnAzure(Dialect):
    """What Azure's dialects share."""

    name: ClassVar[str] = "azure_openai"
    provider = "azure_openai"
    hosts: ClassVar[re.Pattern[str] | None] = re.compile(
        r"\.((openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)|azure-api\.net)$"
    )
    models: ClassVar[re.Pattern[str] | None] = None
    limit = "max_completion_tokens"

    @classmethod
    def serves(cls, endpoint: Endpoint) -> bool:
        return "/openai/deployments/" in endpoint.url

    def stands_for(self, model: str) -> bool:
        return True


class AzureGPT(OnAzure, openai.OpenAIChat):
    """A GPT model on Azure, in the Chat Completions format."""

    @classmethod
    def suits(cls, model: str) -> bool:
        return bool(openai.MODELS.search(model))

    def read_rules(self) -> Rules:
        rules = super().read_rules()
        return replace(rules, ttls=(IN_MEMORY_S,)) if openai.version(self.model) < (5, 5) else rules


class AzureGPTResponses(AzureGPT, openai.OpenAIResponses):
    """A GPT model on Azure, in the Responses format."""

    prewarms = False


class AzureDeployment(OnAzure, Chat):
    """A deployment whose name is not a GPT model's, in the Chat Completions format."""


class AzureDeploymentResponses(OnAzure, Responses):
    """A deployment whose name is not a GPT model's, in the Responses format."""
