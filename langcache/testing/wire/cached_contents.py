"""Gemini's cachedContents resource: create, get, list, patch and delete."""

from datetime import UTC, datetime
from urllib.parse import urlsplit

from langcache.testing.billing import Usage, list_price
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.prompt import without
from langcache.testing.rules import gemini
from langcache.testing.rules.gemini import CachedContent
from langcache.testing.wire.gemini_request import read_contents

FIXED = ("systemInstruction", "tools", "toolConfig")


def manage(contents: dict[str, CachedContent], request: Exchange) -> Json:
    """Answer a request to create, get, list, patch or delete."""
    path = urlsplit(request.url).path
    if path.endswith("/cachedContents"):
        if request.method == "POST":
            return _resource(_create(contents, request))
        live = (content for content in contents.values() if request.at < content.expires)
        return {"cachedContents": [_resource(content) for content in live]}
    content = find(contents, path, request.at)
    request.model = content.model
    if request.method == "DELETE":
        content.expires, content.body = request.at, {}
        return {}
    if request.method == "PATCH":
        if without(request.body, "ttl", "expireTime", "name"):
            raise ApiError("Only ttl or expireTime of a CachedContent can be updated.")
        content.expires = _expiry(request)
    return _resource(content)


def find(contents: dict[str, CachedContent], name: str, now: float) -> CachedContent:
    """Find a cached content that has not expired, or refuse."""
    content = contents.get(name.rpartition("/")[2])
    if content is None or now >= content.expires:
        raise ApiError("CachedContent not found (or permission denied)", 403)
    return content


def joined(content: CachedContent, request: Exchange) -> Json:
    """A request's body with the cached content that it names put in front."""
    if any(request.body.get(name) for name in FIXED):
        raise ApiError(
            "CachedContent can not be used with GenerateContent request setting "
            "system_instruction, tools or tool_config."
        )
    if content.model != request.model:
        raise ApiError(
            f"Model used by GenerateContent request (models/{request.model}) and CachedContent "
            f"(models/{content.model}) has to be the same."
        )
    history = [*content.body.get("contents", ()), *request.body["contents"]]
    return {**request.body, **content.body, "contents": history}


def _create(contents: dict[str, CachedContent], request: Exchange) -> CachedContent:
    model, body = request.model, request.body
    if not model or gemini.version(model) >= 4:
        raise ApiError(
            f"models/{model} is not found, or is not supported for createCachedContent", 404
        )
    size = read_contents(body, model, "").tokens
    least = 1024 if "2.5-flash" in model else gemini.minimum(model)  # 1,024 is as recorded
    if size < least:
        raise ApiError(
            f"Cached content is too small. total_token_count={size}, min_total_token_count={least}"
        )
    key = f"fake{len(contents):08}"
    kept = {name: body[name] for name in (*FIXED, "contents") if body.get(name)}
    contents[key] = CachedContent(
        f"cachedContents/{key}",
        model,
        size,
        request.at,
        _expiry(request),
        body.get("displayName", ""),
        kept,
    )
    bill = list_price("google", model, Usage(size), 0, request.at)
    request.input_tokens, request.input_units = size, bill.units
    request.cost_usd = request.input_cost_usd = bill.input_usd
    return contents[key]


def _expiry(request: Exchange) -> float:
    if when := request.body.get("expireTime"):
        return max(request.at, datetime.fromisoformat(when).timestamp())
    ttl = request.body.get("ttl", "3600s")
    if not ttl.endswith("s") or float(ttl[:-1]) < 0:
        raise ApiError("Invalid value at 'cached_content.ttl': Illegal duration format.")
    return request.at + float(ttl[:-1])


def _resource(content: CachedContent) -> Json:
    return {
        "name": content.name,
        "model": f"models/{content.model}",
        "displayName": content.display_name,
        "createTime": _timestamp(content.created),
        "updateTime": _timestamp(content.created),
        "expireTime": _timestamp(content.expires),
        "usageMetadata": {"totalTokenCount": content.tokens},
    }


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
