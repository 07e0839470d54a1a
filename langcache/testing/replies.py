"""What the fake model says."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from langcache.testing.exchange import Json
from langcache.testing.prompt import CHARS_PER_TOKEN, Prompt, dumps, tokens

DEFAULT_TEXT = "This is a simulated reply."
DEFAULT_THINKING = "This is simulated reasoning."
DEEPEST = 6
"""From this depth on, an example takes every way out of a recursive schema."""
FORMATS = {
    "date": "2027-01-12",
    "date-time": "2027-01-12T12:00:00Z",
    "duration": "PT1S",
    "email": "user@example.com",
    "time": "12:00:00",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


@dataclass(frozen=True)
class Reply:
    """A model's turn. Each tool call has a `name`, and may have `args` and an `id`.

    A model that thinks adds thinking of its own, unless the reply `skips_thinking`.
    """

    text: str = ""
    tool_calls: Sequence[Json] = ()
    thinking: str | None = None
    truncated: bool = False
    skips_thinking: bool = False

    def __post_init__(self) -> None:
        if not all("name" in call for call in self.tool_calls):
            raise ValueError("Each tool call in a Reply needs a 'name'.")
        # A message's `.text` is a subclass of str, which the JSON encoder refuses.
        object.__setattr__(self, "text", "".join(self.text))

    @property
    def tokens(self) -> int:
        calls = sum(len(call["name"] + dumps(call.get("args", {}))) for call in self.tool_calls)
        return tokens(len(self.text) + len(self.thinking or "") + calls)


def complete(reply: Reply | str | None, prompt: Prompt, id_stem: str) -> Reply:
    """Fill in what a script leaves open, and keep to the request's limit on output."""
    if reply is None:
        reply = _unscripted(prompt)
    elif isinstance(reply, str):
        reply = Reply(reply)
    calls = [
        {
            "name": call["name"],
            "args": call.get("args", {}),
            "id": call.get("id") or f"{id_stem}{n}",
        }
        for n, call in enumerate(reply.tool_calls)
    ]
    adds_thinking = prompt.thinks and reply.thinking is None and not reply.skips_thinking
    thinking = DEFAULT_THINKING if adds_thinking else reply.thinking
    reply = replace(reply, tool_calls=calls, thinking=thinking)
    if prompt.max_tokens is None or (prompt.max_tokens and reply.tokens <= prompt.max_tokens):
        return reply
    return Reply(reply.text[: prompt.max_tokens * CHARS_PER_TOKEN], truncated=True)


def _unscripted(prompt: Prompt) -> Reply:
    if prompt.forced_tool:
        name, schema = prompt.forced_tool
        return Reply(tool_calls=[{"name": name, "args": example(schema, schema)}])
    if prompt.schema is not None:
        return Reply(dumps(example(prompt.schema, prompt.schema)))
    return Reply(DEFAULT_TEXT)


def example(schema: Json, root: Json, depth: int = 0) -> Any:
    """A small value that fits a JSON schema. String patterns are not followed."""
    if "$ref" in schema:
        target = root
        for name in schema["$ref"].split("/")[1:]:
            target = target[name]
        return example(target, root, depth + 1)
    if "const" in schema:
        return schema["const"]
    if schema.get("enum"):
        return schema["enum"][0]
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return example(options[0 if depth < DEEPEST else -1], root, depth + 1)
    return _of_type(schema, root, depth)


def _of_type(schema: Json, root: Json, depth: int) -> Any:
    kind, shallow = schema.get("type", "object"), depth < DEEPEST
    match (kind[0] if isinstance(kind, list) else kind).lower():
        case "object":
            fields = schema.get("properties", {})
            names = fields if shallow else schema.get("required", ())
            return {name: example(fields[name], root, depth + 1) for name in names}
        case "array":
            count = int(schema.get("minItems", shallow and schema.get("maxItems") != 0))
            items = schema.get("prefixItems") or [schema.get("items", {})] * count
            return [example(item, root, depth + 1) for item in items]
        case "string":
            text = "example".ljust(int(schema.get("minLength", 0)), "x")
            return FORMATS.get(schema.get("format", ""), text[: schema.get("maxLength")])
        case "integer" | "number" as numeric:
            return _number(schema, whole=numeric == "integer")
        case "boolean":
            return True
    return None


def _number(schema: Json, *, whole: bool) -> float:
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if low is not None and high is not None:
        value = (low + high) / 2
    else:
        value = low + 1 if low is not None else high - 1 if high is not None else 1
    if step := schema.get("multipleOf"):
        value = math.ceil(value / step) * step
    return int(value) if whole else float(value)
