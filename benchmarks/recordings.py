"""Reads the recorded requests of an application, and rebuilds its LangChain messages.

A recording is XZ-compressed JSON lines: `t` (seconds), `thread`, `node`, `body` (a request to
Anthropic's Messages API), `reply` (`text`, `tool_calls`) and `structured`. It may also have `conv`,
which numbers the conversation, and `bare`, where the application keeps only each reply's text and
tool calls.
"""

import lzma
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import msgspec
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

SUFFIX = ".jsonl.xz"


def name(path: Path) -> str:
    return path.name.removesuffix(SUFFIX)


@lru_cache(maxsize=1)
def load(path: Path) -> list[dict]:
    with lzma.open(path, "rt", encoding="utf-8-sig") as lines:
        return [msgspec.json.decode(line) for line in lines if line.strip()]


def conversation(record: dict) -> object:
    """An application may give several conversations one thread."""
    return record.get("conv", record["thread"])


def unmarked(blocks):
    if isinstance(blocks, str):
        return blocks
    return [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]


def reply_key(text: str, tool_calls: list[dict]) -> bytes:
    """The same for a reply and for its copy in a later request, unless that was edited."""
    calls = [(call["id"], call["name"], call["args"]) for call in tool_calls]
    return msgspec.json.encode([text, calls])


def messages(body: dict, *, keep_markers: bool) -> Iterator[BaseMessage]:
    clean = (lambda blocks: blocks) if keep_markers else unmarked
    if body.get("system"):
        yield SystemMessage(clean(body["system"]))
    for message in body["messages"]:
        content = clean(message["content"])
        if message["role"] == "assistant":
            yield _assistant(content)
        elif message["role"] == "system":
            yield SystemMessage(content)
        elif isinstance(content, str):
            yield HumanMessage(content)
        else:
            for is_result, run in groupby(content, lambda block: block["type"] == "tool_result"):
                blocks = list(run)
                yield from map(_result, blocks) if is_result else [HumanMessage(blocks)]


def _assistant(content: str | list[dict]) -> AIMessage:
    if isinstance(content, str):
        return AIMessage(content)
    calls = [
        {"id": block["id"], "name": block["name"], "args": block["input"]}
        for block in content
        if block["type"] == "tool_use"
    ]
    return AIMessage("".join(block.get("text", "") for block in content), tool_calls=calls)


def _result(block: dict) -> ToolMessage:
    status = "error" if block.get("is_error") else "success"
    return ToolMessage(block["content"], tool_call_id=block["tool_use_id"], status=status)
