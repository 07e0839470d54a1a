"""Every route, as its usual class reaches the fake provider."""

from dataclasses import dataclass, field

SONNET = "us.anthropic.claude-sonnet-5-5"
DASHSCOPE = "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"
OPENROUTER = "https://openrouter.ai/api/v1"
# The fake picks the API by a host in the path too; langcache sees only an unknown host.
GATEWAY = "https://gateway.test/openrouter.ai/api/v1"
VLLM = "http://vllm.test/v1"
NO_THINKING = {"extra_body": {"thinking": {"type": "disabled"}}}
CHAT, RESPONSES = {"use_responses_api": False}, {"use_responses_api": True}


@dataclass
class Route:
    spec: str
    provider: str
    options: dict = field(default_factory=dict)
    marks: bool = True
    priced: bool = True
    assumed: bool = False
    slack: int = 0
    """How many tokens a healthy read may fall short by."""

    def model(self, fake, **options):
        return fake.chat_model(self.spec, **{"max_retries": 0, **self.options, **options})


def automatic(spec, provider, options=None, slack=128, **more):
    return Route(spec, provider, options or {}, marks=False, slack=slack, **more)


ROUTES = {
    "anthropic": Route("anthropic:claude-sonnet-5-5", "anthropic"),
    "openai-chat": Route("openai:gpt-5.6-sol", "openai", CHAT),
    "openai-responses": Route("openai:gpt-5.6-sol", "openai", RESPONSES),
    "openai-older": automatic("openai:gpt-5.2", "openai"),
    "azure-chat": Route("azure_openai:gpt-5.6-sol", "azure_openai", CHAT),
    "azure-responses": Route("azure_openai:gpt-5.6-sol", "azure_openai", RESPONSES),
    "converse": Route(f"bedrock_converse:{SONNET}", "bedrock"),
    "invoke-model": Route(f"bedrock:{SONNET}", "bedrock"),
    "bedrock-as-converse": Route(f"bedrock:{SONNET}", "bedrock", {"beta_use_converse_api": True}),
    "anthropic-bedrock": Route(f"anthropic_bedrock:{SONNET}", "bedrock"),
    "vertex": Route("vertex:claude-sonnet-5-5", "vertex"),
    "vertex-regional": Route("vertex:claude-sonnet-5-5", "vertex", {"region": "us-east5"}),
    "gemini": automatic("google_genai:gemini-3.8-flash", "google_genai", slack=1024),
    "gemini-4": automatic("google_genai:gemini-4-neon", "google_genai", slack=2050),
    "deepseek": automatic("deepseek:deepseek-v4-flash", "deepseek", NO_THINKING),
    "qwen": Route("qwen:qwen3-max", "qwen", priced=False, slack=128),
    "qwen-by-message": Route(
        "openai:qwen3.5-plus", "qwen", {"base_url": DASHSCOPE}, priced=False, slack=128
    ),
    "qwen-4": automatic("qwen:qwen4-max", "qwen"),
    "openrouter-claude": Route("openrouter:anthropic/claude-sonnet-5.5", "openrouter"),
    "openrouter-gpt": Route("openrouter:openai/gpt-5.6-sol", "openrouter"),
    "openrouter-gemini": automatic("openrouter:google/gemini-3.8-flash", "openrouter", slack=1024),
    "openrouter-as-openai": Route(
        "openai:anthropic/claude-sonnet-5.5", "openrouter", {"base_url": OPENROUTER}
    ),
    "claude-gateway": Route(
        "openai:anthropic/claude-sonnet-5.5",
        "anthropic",
        {"base_url": GATEWAY, "extra_body": {"provider": {"order": ["anthropic"]}}},
        assumed=True,
    ),
    "self-hosted": automatic(
        "openai:llama-3.3-70b", "self_hosted", {"base_url": VLLM}, priced=False
    ),
}
