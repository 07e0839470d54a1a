"""OpenAI's ways to change tools and effort that leave the cached prefix alone."""

from collections.abc import Container, Iterable

import msgspec

from langcache.testing.exchange import ApiError, Json
from langcache.testing.prompt import Block, dumps, without
from langcache.testing.rules import gpt

UPDATES = ("additional_tools", "configuration_update")


def update_block(item: Json, path: str, body: Json) -> Block:
    """Check one of `UPDATES`. Its block keeps the item as JSON, so a stored history has it too."""
    kind, model = item["type"], body["model"]
    if kind == "configuration_update" and gpt.version(model) < (6, 0):
        raise ApiError(f"'{kind}' is not supported on this model.", param=path)
    if kind == "additional_tools" and item["role"] != "developer":
        raise ApiError(f"Invalid '{path}.role': only 'developer' is supported.", param=path)
    if kind == "configuration_update":
        for name in without(item, "type", "id", "reasoning", "text", "tools"):
            raise gpt.unknown_parameter(f"{path}.{name}")
        if not any(map(item.get, ("reasoning", "text", "tools"))):
            raise ApiError(f"'{path}' needs one of reasoning, text and tools.", param=path)
        pro = "-pro" in model or (body.get("reasoning") or {}).get("mode") == "pro"
        if pro or body.get("truncation") == "auto" or body.get("context_management"):
            raise ApiError(
                f"'{kind}' cannot be used in pro mode, or with automatic truncation or compaction.",
                param=path,
            )
    return Block("messages", "developer", kind, dumps(without(item, "id")), path)


class Configuration:
    """The tools and the effort that are in force at the end of a prompt."""

    def __init__(self, body: Json, blocks: list[Block], effort: str | None = None) -> None:
        self.effort = effort
        self.offered: dict[str, Json] = {}
        self._defined: dict[str, Json] = {}
        self._define(body.get("tools") or ())
        declared = set(self._defined)
        for index, block in enumerate(blocks):
            if block.kind == "additional_tools":
                self._define(msgspec.json.decode(block.text)["tools"])
            elif block.kind == "tool_search_output":
                found = msgspec.json.decode(block.text)["tools"]
                self._define(without(tool, "defer_loading") for tool in found)
            elif block.kind == "configuration_update":
                if index and blocks[index - 1].kind == block.kind:
                    message = "Two 'configuration_update' items cannot be adjacent."
                    raise ApiError(message, param=block.path)
                self._update(msgspec.json.decode(block.text), block.path)
        if isinstance(choice := body.get("tool_choice"), dict):
            # Before GPT-5.6, a choice cannot name a tool that was appended.
            self._choose(
                choice, self._defined if gpt.version(body["model"]) >= (5, 6) else declared
            )

    def _choose(self, choice: Json, names: Container[str]) -> None:
        tools = {name: tool for name, tool in self.offered.items() if name in names}
        if choice.get("type") == "allowed_tools":
            allowed = map(_name, choice.get("allowed_tools", choice)["tools"])
            self.offered = {name: _find(tools, name, "tool_choice") for name in allowed}
        elif choice.get("type") == "function":
            _find(tools, _name(choice), "tool_choice")

    def _define(self, tools: Iterable[Json]) -> None:
        for tool in tools:
            self._defined[_name(tool)] = tool
            if not tool.get("defer_loading"):
                self.offered[_name(tool)] = tool

    def _update(self, item: Json, path: str) -> None:
        self.effort = (item.get("reasoning") or {}).get("effort") or self.effort
        tools = item.get("tools") or {}
        for name in without(tools, "add", "remove", "replace"):
            raise gpt.unknown_parameter(f"{path}.tools.{name}")
        if "replace" in tools:
            if len(tools) > 1:
                raise ApiError("'replace' cannot be used with 'add' or 'remove'.", param=path)
            self.offered = {}
        removed = {_name(reference) for reference in tools.get("remove", ())}
        for name in removed:
            _find(self._defined, name, path)
            self.offered.pop(name, None)
        for entry in tools.get("replace") or tools.get("add") or ():
            name = _name(entry.get("definition") or entry["reference"])
            if name in removed:
                raise ApiError(f"Tool '{name}' cannot be both added and removed.", param=path)
            if "definition" in entry:
                self._define([entry["definition"]])
            else:
                self.offered[name] = _find(self._defined, name, path)


def _name(tool: Json) -> str:
    inner = tool.get(tool.get("type", "")) or tool  # Chat Completions nests it under its type
    return str(inner.get("name") or tool.get("server_label") or tool["type"])


def _find(tools: dict[str, Json], name: str, path: str) -> Json:
    if name not in tools:
        raise ApiError(f"Tool '{name}' not found in the tools that are available.", param=path)
    return tools[name]
