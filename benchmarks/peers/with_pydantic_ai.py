"""pydantic-ai: recorded requests through its model, and chats through an agent."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from anthropic import AsyncAnthropic
from pydantic_ai import (
    Agent,
    CachePoint,
    ExternalToolset,
    InstructionPart,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolDefinition,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.capabilities import ModelFallback, RetryOnModelErrors
from pydantic_ai.direct import model_request
from pydantic_ai.messages import ToolAvailabilityDeltaPart
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider


class BackupProvider(AnthropicProvider):
    """`sticky` tells routes apart by their provider's name and their model's."""

    name = "backup"


def _model(name: str, url: str, provider=AnthropicProvider) -> AnthropicModel:
    client = AsyncAnthropic(api_key="dummy", base_url=url, max_retries=0)
    return AnthropicModel(
        name, provider=provider(anthropic_client=client), settings={"max_tokens": 4096}
    )


async def replay(url: str, calls: list[dict]) -> None:
    model, kept = _model(calls[0]["body"]["model"], url), {}
    for call in calls:
        if "on_change" in call["setting"]:
            await _send_rewritten(model, kept, **call)
        else:
            await _send(model, call["body"], call["setting"])


async def _send(model: AnthropicModel, body: dict, setting: dict) -> None:
    """This skips the agent, which would not send a history that ends in a reply."""
    history = list(_history(body))
    ttl = setting.pop("cache_point", None)
    if ttl and history[1:] and isinstance(history[-1], ModelRequest):  # a reply can hold none
        history[-1].parts = [UserPromptPart([CachePoint(ttl=ttl)]), *history[-1].parts]
    if choice := body.get("tool_choice"):
        setting["tool_choice"] = [choice["name"]] if "name" in choice else "required"
    parameters = ModelRequestParameters(
        function_tools=[_tool(tool) for tool in body.get("tools", [])],
        instruction_parts=[InstructionPart(b["text"]) for b in _blocks(body.get("system", []))],
    )
    await model_request(model, history, model_settings=setting, model_request_parameters=parameters)


async def _send_rewritten(
    model, kept, body, setting, conversation, fixed_lines, fixed_tools, all_tools
) -> None:
    """`kept` has the requests as the agent stored them, with its records of what changed."""
    keys = list(accumulate(body["messages"], lambda *pair: hash(str(pair)), initial=conversation))
    *earlier, last = _history(body)
    earlier = [kept.get(key, message) for key, message in zip(keys[1:], earlier, strict=False)]
    offered = {*fixed_tools}.union(
        *(getattr(part, "tools_added", ()) for message in earlier for part in message.parts)
    )
    if added := [tool["name"] for tool in body.get("tools", []) if tool["name"] not in offered]:
        last.parts = [*last.parts, ToolAvailabilityDeltaPart(tools_added=added)]

    fixed, changing = _split(body.get("system", ""), set(fixed_lines))
    tools = [_tool(tool, defer_loading=tool["name"] not in fixed_tools) for tool in all_tools]
    agent = Agent(model, instructions=fixed, toolsets=[ExternalToolset(tools)])
    on_change = setting.pop("on_change")
    for name, text in changing.items():
        agent.instructions(name=name, on_change=on_change)(lambda _, text=text: text)
    result = await agent.run(message_history=[*earlier, last], model_settings=setting)
    kept[keys[-1]] = result.all_messages()[-2]


def _split(system: str, fixed_lines: set[str]) -> tuple[str, dict[str, str]]:
    """A system prompt's fixed text, and each run of other lines, named for its position."""
    fixed, changing = [], defaultdict(list)
    for line in system.splitlines():
        (fixed if line in fixed_lines else changing[f"line_{len(fixed)}"]).append(line)
    return "\n".join(fixed), {name: "\n".join(lines) for name, lines in changing.items()}


def _blocks(content: str | list[dict]) -> list[dict]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _tool(tool: dict, **options) -> ToolDefinition:
    return ToolDefinition(
        name=tool["name"],
        description=tool.get("description"),
        parameters_json_schema=tool["input_schema"],
        **options,
    )


def _history(body: dict) -> Iterator[ModelRequest | ModelResponse]:
    names = {}
    for message in body["messages"]:
        parts, asks = [], message["role"] == "user"
        for block in _blocks(message["content"]):
            if block["type"] == "tool_use":
                names[block["id"]] = block["name"]
                parts.append(ToolCallPart(block["name"], block["input"], block["id"]))
            elif block["type"] == "tool_result":
                call, outcome = block["tool_use_id"], "failed" if block["is_error"] else "success"
                parts.append(ToolReturnPart(names[call], block["content"], call, outcome=outcome))
            else:
                parts.append((UserPromptPart if asks else TextPart)(block["text"]))
        yield ModelRequest(parts) if asks else ModelResponse(parts)


class Chats:
    """Conversations of an agent with a primary and a backup."""

    def __init__(self, model, urls, system, setting, sleep) -> None:
        self.agent = Agent(
            _model(model, urls[0]),
            instructions=system,
            model_settings={"cache": True},
            capabilities=[
                RetryOnModelErrors(max_attempts=setting["attempts"]),
                ModelFallback(_model(model, urls[1], BackupProvider), sticky=setting["sticky"]),
            ],
        )
        self.sleep, self.histories = sleep, defaultdict(list)

    async def turn(self, chat: int, question: str) -> None:
        with Agent.using_sleep(self.sleep):
            result = await self.agent.run(question, message_history=self.histories[chat])
        self.histories[chat] = result.all_messages()
