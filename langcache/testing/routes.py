"""Which simulated API a URL belongs to."""

import re

from langcache.testing.endpoint import Endpoint
from langcache.testing.vendors.azure import AzureChat, AzureResponses
from langcache.testing.vendors.dashscope import DashScope
from langcache.testing.vendors.deepseek import DeepSeek
from langcache.testing.vendors.openrouter import OpenRouter
from langcache.testing.vendors.self_hosted import SelfHosted
from langcache.testing.vendors.vertex import VertexClaude
from langcache.testing.wire.chat import Chat
from langcache.testing.wire.converse import Converse
from langcache.testing.wire.gemini import Gemini
from langcache.testing.wire.invoke_model import InvokeModel
from langcache.testing.wire.messages import Messages
from langcache.testing.wire.responses import Responses

# The first match wins. A vendor's host may also stand in the path, for use on a loopback port.
ROUTES: dict[str, type[Endpoint]] = {
    r"/model/.+/converse(-stream)?$": Converse,
    r"/model/.+/invoke(-with-response-stream)?$": InvokeModel,
    r"/publishers/anthropic/models/": VertexClaude,
    r":(generateContent|streamGenerateContent|countTokens)$|/cachedContents": Gemini,
    r"/messages(/count_tokens)?$": Messages,
    r"(\.azure\.com/|/openai/deployments/).*chat/completions$": AzureChat,
    r"\.azure\.com/.*responses$": AzureResponses,
    r"api\.deepseek\.com/.*chat/completions$": DeepSeek,
    r"\.aliyuncs\.com/.*chat/completions$": DashScope,
    r"openrouter\.ai/.*chat/completions$": OpenRouter,
    r"api\.openai\.com/.*chat/completions$": Chat,
    r"/chat/completions$": SelfHosted,
    r"/responses$": Responses,
}
PROVIDERS = sorted({endpoint.provider for endpoint in ROUTES.values()})
OPENAI_MODEL = re.compile(r"gpt-(?!oss)|o\d")


def route(url: str, model: str) -> type[Endpoint] | None:
    """Find a URL's API. An OpenAI model on an unknown host is taken to be behind a gateway."""
    address = url.partition("?")[0]
    found = next((kind for pattern, kind in ROUTES.items() if re.search(pattern, address)), None)
    return Chat if found is SelfHosted and OPENAI_MODEL.match(model) else found
