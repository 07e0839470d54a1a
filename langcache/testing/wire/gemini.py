"""Gemini's generateContent, with implicit caching and cached contents."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from langcache.testing.billing import Usage
from langcache.testing.endpoint import Endpoint, Turn, pieces, sse
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.prompt import Prompt, tokens
from langcache.testing.rules import gemini
from langcache.testing.rules.store import Moment
from langcache.testing.wire import cached_contents
from langcache.testing.wire.gemini_request import SIGNATURE, check_calls, read_contents

STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def google_error(error: ApiError) -> Json:
    """Make the body of an error, as every Google API does."""
    status = STATUSES.get(error.status, "INTERNAL")
    return {"error": {"code": error.status, "message": error.message, "status": status}}


class Gemini(Endpoint):
    """Gemini's generateContent endpoint."""

    provider = "google_genai"
    seller = "google"
    id_prefix = ""

    def model(self, request: Exchange) -> str:
        found = re.search(r"/models/([^:/]+):", unquote(request.url))
        return found[1] if found else super().model(request).rpartition("/")[2]

    def manage(self, request: Exchange) -> Json | None:
        if "/cachedContents" in request.url:
            return cached_contents.manage(self.backend.cached_contents, request)
        if ":countTokens" in request.url:
            return {"totalTokens": read_contents(request.body, request.model, "").tokens}
        return None

    def read(self, request: Exchange) -> Prompt:
        body, cached = request.body, None
        if not body.get("contents"):
            raise ApiError("contents is not specified")
        if body.get("cachedContent"):
            cached = cached_contents.find(
                self.backend.cached_contents, body["cachedContent"], request.at
            )
            body = cached_contents.joined(cached, request)
        prompt = read_contents(body, request.model, self.provider)
        check_calls(
            body["contents"], prompt.model, any_signature=self.assume.any_signature_is_valid
        )
        prompt.stream = ":streamGenerateContent" in request.url
        prompt.notes["cached"] = cached
        return prompt

    def use_cache(self, request: Exchange, prompt: Prompt, at: Moment) -> Usage:
        if cached := prompt.notes["cached"]:
            return Usage(prompt.tokens, cached.tokens)
        return self.best_effort(gemini.use_implicit(self.store, prompt, at))

    def response(self, turn: Turn) -> Json:
        return _chunk(turn, _parts(turn, [turn.reply.text]), last=True)

    def events(self, turn: Turn) -> Iterator[bytes]:
        parts = _parts(turn, pieces(turn.reply.text))
        for number, part in enumerate(parts, 1):
            yield sse(_chunk(turn, [part], last=number == len(parts)))

    def error(self, error: ApiError) -> Json:
        return google_error(error)

    def error_event(self) -> bytes:
        return sse(google_error(ApiError("The model is overloaded. Please try again later.", 503)))

    def overflow(self, size: int, window: int) -> ApiError:
        return ApiError(
            f"The input token count ({size}) exceeds the maximum number of tokens allowed "
            f"({window})."
        )


def _parts(turn: Turn, texts: list[str]) -> list[Json]:
    reply = turn.reply
    parts: list[Json] = [{"text": reply.thinking, "thought": True}] if reply.thinking else []
    parts += [{"text": text} for text in texts if text]
    for index, call in enumerate(reply.tool_calls):
        signed = index == 0 and gemini.version(turn.prompt.model) >= 2.5
        parts.append({"functionCall": call, **({"thoughtSignature": SIGNATURE} if signed else {})})
    return parts or [{"text": ""}]


def _chunk(turn: Turn, parts: list[Json], *, last: bool) -> Json:
    candidate: Json = {"content": {"role": "model", "parts": parts}, "index": 0}
    usage = {"promptTokenCount": turn.usage.input, "totalTokenCount": turn.usage.input}
    if last:
        candidate["finishReason"] = "MAX_TOKENS" if turn.reply.truncated else "STOP"
        thoughts = tokens(len(turn.reply.thinking or ""))
        counts = {
            "candidatesTokenCount": turn.reply.tokens - thoughts,
            "thoughtsTokenCount": thoughts,
            "cachedContentTokenCount": turn.usage.read,
            "totalTokenCount": turn.usage.input + turn.reply.tokens,
        }
        usage |= {name: count for name, count in counts.items() if count}
    return {
        "candidates": [candidate],
        "usageMetadata": usage,
        "modelVersion": turn.prompt.model,
        "responseId": turn.id,
    }
