"""Reads and checks a request in the format of Gemini's generateContent."""

import base64
from collections.abc import Iterator

from langcache.testing.endpoint import forced_tool
from langcache.testing.exchange import ApiError, Json
from langcache.testing.prompt import Block, Prompt, dumps, media, without
from langcache.testing.rules.gemini import version

SIGNATURE = base64.b64encode(b"gemini-fake-signature").decode()
SKIP = "skip_thought_signature_validator"
ACCEPTED = (SIGNATURE, SKIP, base64.b64encode(SKIP.encode()).decode())
FOREIGN = {"cache_control", "prompt_cache_breakpoint", "prompt_cache_key", "cachePoint", "type"}


def read_contents(body: Json, model: str, scope: str) -> Prompt:
    """Check a request or a cached content, and read its prompt."""
    _check_names(body)
    config = body.get("generationConfig") or {}
    prompt = Prompt(model, scope, list(_blocks(body)), max_tokens=config.get("maxOutputTokens"))
    prompt.settings = {"tools": {"toolConfig": body.get("toolConfig")}}
    prompt.tools = [function["name"] for function in _functions(body)]
    prompt.schema = config.get("responseJsonSchema") or config.get("responseSchema")
    thinking = config.get("thinkingConfig") or {}
    prompt.thinks = bool(thinking.get("includeThoughts") or thinking.get("include_thoughts"))
    calling = (body.get("toolConfig") or {}).get("functionCallingConfig") or {}
    if calling.get("mode") == "ANY":
        schemas = {function["name"]: _parameters(function) for function in _functions(body)}
        prompt.forced_tool = forced_tool(
            schemas, (calling.get("allowedFunctionNames") or [None])[0]
        )
    return prompt


def check_calls(contents: list[Json], model: str, *, any_signature: bool) -> None:
    """Refuse a call with no response next, and from Gemini 3 an unsigned one in this turn."""
    waiting, unsigned = 0, False
    for content in contents:
        parts = content["parts"]
        if (responses := sum("functionResponse" in part for part in parts)) or waiting:
            if not 0 < responses <= waiting:
                raise _unpaired()
            waiting -= responses
            continue
        calls = [part for part in parts if "functionCall" in part]
        waiting = len(calls)
        unsigned = unsigned and content.get("role") == "model"
        unsigned = unsigned or bool(calls and "thoughtSignature" not in calls[0])
        for part in parts:
            if part.get("thoughtSignature", SKIP) not in ACCEPTED and not any_signature:
                raise ApiError("Corrupted thought signature.")
    if waiting:
        raise _unpaired()
    if unsigned and version(model) >= 3:
        raise ApiError("Function call is missing a thought_signature in functionCall parts.")


def _unpaired() -> ApiError:
    return ApiError(
        "Please ensure that the number of function response parts is equal to the number of "
        "function call parts of the function call turn."
    )


def _functions(body: Json) -> list[Json]:
    return [f for tool in body.get("tools") or () for f in tool.get("functionDeclarations") or ()]


def _parameters(function: Json) -> Json:
    names = ("parameters", "parametersJsonSchema", "parameters_json_schema")
    return next((function[name] for name in names if function.get(name)), {})


def _blocks(body: Json) -> Iterator[Block]:
    for part in (body.get("systemInstruction") or {}).get("parts", ()):
        yield _block(part, "system", "")
    for tool in body.get("tools") or ():
        yield Block("system", "", "tool", dumps(tool))
    for content in body.get("contents") or ():
        _check_names(content)
        if not content["parts"]:
            raise ApiError("contents.parts must not be empty.")
        for part in content["parts"]:
            yield _block(part, "messages", content.get("role") or "user")


def _block(part: Json, section: str, role: str) -> Block:
    _check_names(part)
    if "text" in part:
        return Block(section, role, "text", part["text"])
    data = without(part, "thoughtSignature")
    binary = "inlineData" in part or "fileData" in part
    return Block(section, role, "data", media(data) if binary else dumps(data))


def _check_names(value: Json) -> None:
    for name in value.keys() & FOREIGN:
        raise ApiError(f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
