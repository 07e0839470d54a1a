"""Claude's system messages in mid-conversation, with their changes of tools and effort.

https://platform.claude.com/docs/en/build-with-claude/mid-conversation-system-messages
"""

from collections.abc import Collection
from itertools import groupby

from langcache.testing.exchange import ApiError, Json
from langcache.testing.prompt import without
from langcache.testing.rules.claude import claude

TOOL_CHANGES_BETA = "mid-conversation-tool-changes-2026-07-01"
INLINE_TOOLS_BETA = "inline-tools-2026-09-15"
FIELD_BETAS = {
    "clear_at": "mid-conversation-system-clear-at-2026-08-21",
    "output_config": "mid-conversation-output-config-2026-07-01",
}
TOOL_CHANGES = ("tool_addition", "tool_removal")
EFFORTS = ("low", "medium", "high", "xhigh", "max")


def check_system_messages(body: Json, model: str, platform: str, betas: Collection[str]) -> None:
    """Refuse a system message that this model, platform, position or set of betas does not take."""
    if INLINE_TOOLS_BETA in betas and platform != "anthropic":
        raise ApiError(
            f"Unexpected value(s) `{INLINE_TOOLS_BETA}` for the `anthropic-beta` header."
        )
    messages = body["messages"]
    for number, message in enumerate(messages):
        if message["role"] != "system":
            continue
        path = f"messages.{number}"
        if not claude(model).takes_system_messages:
            raise ApiError("messages: role 'system' is not supported on this model")
        for name in without(message, "role", "content"):
            if FIELD_BETAS.get(name) not in betas:
                raise ApiError(f"{path}.{name}: Extra inputs are not permitted")
        _check_content(message, path, betas)
        if effort := effort_of(message):
            _check_effort(effort, body, model, platform)
    _check_positions(messages)


def effort_of(message: Json) -> str | None:
    """The effort that a system message sets, if any."""
    return (message.get("output_config") or {}).get("effort")


def is_turn_scoped(message: Json) -> bool:
    """Whether a system message is hidden once the user writes again."""
    return message.get("clear_at") == "next_user_message"


def _check_content(message: Json, path: str, betas: Collection[str]) -> None:
    if message.get("clear_at") not in (None, "never", "next_user_message"):
        raise ApiError(f"{path}.clear_at: Input should be 'next_user_message' or 'never'")
    content, scoped = message.get("content"), is_turn_scoped(message)
    if not content and not effort_of(message):
        raise ApiError(f"{path}: a system message needs content or output_config")
    if scoped and "output_config" in message:
        raise ApiError(f"{path}: output_config is not permitted on a turn-scoped system message")
    for index, part in enumerate(content if isinstance(content, list) else ()):
        where, kind = f"{path}.content.{index}", part["type"]
        if scoped and kind != "text":
            raise ApiError(f"{path}: a turn-scoped system message supports text blocks only")
        if scoped and part.get("cache_control"):
            raise ApiError(
                f"{where}: cache_control is not permitted on a turn-scoped system message"
            )
        if kind in TOOL_CHANGES and INLINE_TOOLS_BETA not in betas:
            inline = part["tool"]["type"] == "tool_definition"
            if inline or TOOL_CHANGES_BETA not in betas:
                needed = INLINE_TOOLS_BETA if inline else TOOL_CHANGES_BETA
                raise ApiError(f"{where}: this `{kind}` block requires the beta `{needed}`")
        elif kind not in ("text", *TOOL_CHANGES):
            raise ApiError(f"{where}: Input tag '{kind}' does not match any of the expected tags")


def _check_effort(effort: str, body: Json, model: str, platform: str) -> None:
    if effort not in EFFORTS:
        raise ApiError(f"output_config.effort: Input should be one of {', '.join(EFFORTS)}")
    if not claude(model).takes_effort_messages(platform):
        raise ApiError(
            "output_config.effort requires a model that supports per-turn effort; this model "
            "does not"
        )
    initial = (body.get("output_config") or {}).get("effort") or claude(model).default_effort
    mode = (body.get("thinking") or {}).get("type")
    if effort != initial and (
        mode == "between_tools" or (mode == "disabled" and claude(model).binds_thinking)
    ):
        raise ApiError(f"output_config.effort cannot change while thinking is '{mode}'")


def _check_positions(messages: list[Json]) -> None:
    """Consecutive system messages are judged together. Effort alone may stand anywhere."""
    runs = [(role, list(run)) for role, run in groupby(messages, lambda each: each["role"])]
    roles = [role for role, _ in runs]
    for index, (role, run) in enumerate(runs):
        misplaced = roles[index - 1 : index] != ["user"] or roles[index + 1 : index + 2] == ["user"]
        if role == "system" and misplaced and any(message.get("content") for message in run):
            raise ApiError(
                "messages: role 'system' must follow a 'user' message, and be last or be followed "
                "by an 'assistant' message"
            )


class ToolSet:
    """The tools that are defined, and those that are offered, as a conversation goes on."""

    def __init__(self, tools: list[Json]) -> None:
        self.defined = {_name(tool): without(tool, "cache_control") for tool in tools}
        self.offered = {
            n: tool for n, tool in self.defined.items() if not tool.get("defer_loading")
        }
        if tools and not self.offered:
            raise ApiError("tools: at least one tool must have defer_loading=false")

    def change(self, part: Json, path: str) -> Json:
        """Apply an addition or a removal, and return the block with what the model reads of it."""
        tool, adds = part["tool"], part["type"] == "tool_addition"
        marker = part.get("cache_control")
        if adds and tool["type"] == "tool_definition":
            definition, name = tool["definition"], _name(tool["definition"])
            marker = self._define(name, definition, marker, path)
            adds = not definition.get("defer_loading")
        elif tool["type"].startswith("mcp_"):
            return part  # MCP servers are not simulated
        elif tool["type"] != "tool_reference":
            raise ApiError(f"{path}.tool: Input tag '{tool['type']}' is not expected here")
        elif (name := tool["name"]) not in self.defined:
            message = f"{path}: tool '{name}' is not defined at this point in the conversation"
            raise ApiError(message, code="tool_reference_unresolved")
        if adds:
            self.offered[name] = self.defined[name]
        else:
            self.offered.pop(name, None)
        return {"type": part["type"], "tool": self.offered.get(name, name), "cache_control": marker}

    def load(self, result: Json) -> None:
        """Offer the deferred tools that a search's result refers to."""
        for part in result["content"] if isinstance(result.get("content"), list) else ():
            if part["type"] == "tool_reference" and part["tool_name"] in self.defined:
                self.offered[part["tool_name"]] = self.defined[part["tool_name"]]

    def _define(self, name: str, definition: Json, marker: Json | None, path: str) -> Json | None:
        """Returns the one marker that the block and its definition may have between them."""
        if (inner := definition.get("cache_control")) and marker:
            raise ApiError(f"{path}: cache_control goes on the block or the definition, not both")
        if (inner or marker) and definition.get("defer_loading"):
            raise ApiError(f"{path}: a tool with defer_loading cannot have cache_control")
        if _kind(self.defined.get(name, definition)) != _kind(definition):
            message = f"{path}: '{name}' is the name of another type of tool"
            raise ApiError(message, code="tool_name_conflict")
        self.defined[name] = without(definition, "cache_control")
        return inner or marker


def _name(tool: Json) -> str:
    return str(tool.get("name") or tool.get("mcp_server_name") or tool.get("type", ""))


def _kind(tool: Json) -> str:
    """A tool's type, without the date of its version."""
    return str(tool.get("type") or "custom").rstrip("0123456789")
