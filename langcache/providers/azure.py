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


class OnAzure(Dialect):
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
    @classmethod
    def suits(cls, model: str) -> bool:
        return bool(openai.MODELS.search(model))

    def read_rules(self) -> Rules:
        rules = super().read_rules()
        return replace(rules, ttls=(IN_MEMORY_S,)) if openai.version(self.model) < (5, 5) else rules


class AzureGPTResponses(AzureGPT, openai.OpenAIResponses):
    apis: ClassVar[tuple[str, ...]] = ("responses",)
    prewarms = False


class AzureDeployment(OnAzure, Chat):
    pass


class AzureDeploymentResponses(OnAzure, Responses):
    pass


DIALECTS: list[type[Dialect]] = [
    *(AzureGPT, AzureGPTResponses),
    *(AzureDeployment, AzureDeploymentResponses),
]
