"""A model of each class, by a short name."""

from langchain_core.messages import HumanMessage, SystemMessage

from tests.helpers import text

ORPHAN = "messages.2: `tool_use` ids were found without `tool_result` blocks immediately after"
STREAMS = {"disable_streaming": False}  # older releases stream only the models that they know
SPECS = {
    "claude": ("anthropic:claude-sonnet-5-5", {}),
    "converse": ("bedrock_converse:us.anthropic.claude-sonnet-5-5", STREAMS),
    "invoke_model": ("bedrock:us.anthropic.claude-sonnet-5-5", STREAMS),
    "anthropic_bedrock": ("anthropic_bedrock:us.anthropic.claude-sonnet-5-5", {}),
    "vertex": ("vertex:claude-sonnet-5-5", {}),
    "chat": ("openai:gpt-5.6-sol", {"use_responses_api": False}),
    "responses": ("openai:gpt-5.6-sol", {"use_responses_api": True}),
    "azure": ("azure_openai:gpt-5.6-sol", {"use_responses_api": True}),
    "gemini": ("google_genai:gemini-3.5-flash", {}),
    "deepseek": ("deepseek:deepseek-v4-flash", {}),
    "qwen": ("qwen:qwen4-max", {}),
    "openrouter": ("openrouter:anthropic/claude-sonnet-5.5", {}),
}


def route(fake, name, model=None, **options):
    spec, usual = SPECS[name]
    spec = f"{spec.partition(':')[0]}:{model}" if model else spec
    return fake.chat_model(spec, **usual | options)


async def call(model, style, prompt="Hello.", config=None):
    if style == "invoke":
        return model.invoke(prompt, config)
    if style == "ainvoke":
        return await model.ainvoke(prompt, config)
    if style == "events":
        return model.stream_events(prompt, config, version="v3").output
    if style == "stream":
        first, *rest = model.stream(prompt, config)
    else:
        first, *rest = [chunk async for chunk in model.astream(prompt, config)]
    return sum(rest, first)


class Chat:
    """A conversation, which tells where each turn's requests went."""

    def __init__(self, fake, model, tokens=100_000, seed=0, config=None):
        self.fake, self.model, self.seed, self.config = fake, model, seed, config
        self.history = [SystemMessage(text(100, "system")), HumanMessage(text(tokens, seed))]

    def turn(self, after=60):
        self.fake.clock.advance(after)
        sent = len(self.fake.requests)
        self.history.append(self.model.invoke(self.history, self.config))
        self.history.append(HumanMessage(text(50, f"{self.seed} {len(self.history)}")))
        return trace(self.fake, sent)


def trace(fake, start=0):
    return [r.provider + "!" * (r.status != 200) for r in fake.requests[start:]]
