"""pydantic-ai and its harness, given messages in OpenAI's chat format."""

import pydantic_ai_harness.compaction as strategies
from anthropic import AsyncAnthropic
from pydantic_ai import (
    Agent,
    CachePoint,
    DeferredToolRequests,
    ExternalToolset,
    ModelRequest,
    ModelResponse,
    TextPart,
    Tool,
    ToolCallPart,
    ToolDefinition,
    ToolReturnPart,
    UsageLimits,
    UserPromptPart,
)
from pydantic_ai.capabilities import CompactionThreshold, ModelFallback, RetryOnModelErrors
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.providers.anthropic import AnthropicProvider


class Client:
    def __init__(self, model, urls, setting, sleep) -> None:
        self.setting, self.sleep, self.capabilities = setting, sleep, []
        self.model, *backups = (_model(model, url, setting["cache"]) for url in urls)
        if "retry" in setting:
            self.capabilities = [RetryOnModelErrors(**setting["retry"]), ModelFallback(*backups)]
        elif backups:
            self.model = FallbackModel(self.model, *backups)
        self.history = []

    async def send(self, messages, tools) -> None:
        external = ExternalToolset(
            [
                ToolDefinition(
                    name=tool["name"],
                    description=tool["description"],
                    parameters_json_schema=tool["parameters"],
                )
                for tool in tools
            ]
        )
        agent = self._agent(messages, toolsets=[external], output_type=[str, DeferredToolRequests])
        with Agent.using_sleep(self.sleep):
            if "changing_line" in self.setting:  # appended changes live in its own history
                result = await agent.run(messages[-1]["content"], message_history=self.history)
                self.history = result.all_messages()
            else:
                await agent.run(message_history=self._marked(_history(messages)))

    async def converse(self, messages, tools, trigger) -> None:
        """Run a whole recorded conversation, in which the agent keeps its own history."""
        results = {m["tool_call_id"]: m["content"] for m in messages if m["role"] == "tool"}

        def answer(context, **_):
            return results[context.tool_call_id]

        name, options = self.setting["compaction"]
        self.capabilities = [
            CompactionThreshold(tokens=trigger),
            getattr(strategies, name)(**options),
        ]
        functions = [
            Tool.from_schema(answer, t["name"], t["description"], t["parameters"], takes_ctx=True)
            for t in tools
        ]
        agent, unlimited = self._agent(messages, tools=functions), UsageLimits(request_limit=None)
        for asked in (m["content"] for m in messages if m["role"] == "user"):
            result = await agent.run(asked, message_history=self.history, usage_limits=unlimited)
            self.history = result.all_messages()

    def _agent(self, messages, **options) -> Agent:
        system = messages[0]["content"] if messages[0]["role"] == "system" else None
        if on_change := self.setting.get("changing_line"):
            system, _, line = system.rpartition("\n")
        agent = Agent(self.model, instructions=system, capabilities=self.capabilities, **options)
        if on_change:
            agent.instructions(name="time", on_change=on_change)(lambda: line)
        return agent

    def _marked(self, history):
        last = history[-1].parts[-1]
        match self.setting.get("cache_point"):
            case "before the last line":
                *lines, line = last.content.splitlines(keepends=True)
                last.content = ["".join(lines), CachePoint(), line]
            case "before the last message" if isinstance(last, UserPromptPart) and history[1:]:
                last.content = [CachePoint(), last.content]
        return history


def _model(name, url, cache) -> AnthropicModel:
    client = AsyncAnthropic(api_key="dummy", base_url=url, max_retries=0)
    settings = {"cache": cache, "max_tokens": 4096}
    return AnthropicModel(
        name, provider=AnthropicProvider(anthropic_client=client), settings=settings
    )


def _history(messages) -> list:
    history, names = [], {}
    for message in messages:
        content = message["content"]
        match message["role"]:
            case "user":
                history.append(ModelRequest([UserPromptPart(content)]))
            case "tool":
                call = message["tool_call_id"]
                history.append(ModelRequest([ToolReturnPart(names[call], content, call)]))
            case "assistant":
                calls = [
                    ToolCallPart(
                        call["function"]["name"], call["function"]["arguments"], call["id"]
                    )
                    for call in message.get("tool_calls", ())
                ]
                names |= {call.tool_call_id: call.tool_name for call in calls}
                history.append(ModelResponse([TextPart(content), *calls] if content else calls))
    return history
