"""Chat Completions as vendors other than OpenAI serve it."""

from langcache.testing.billing import Bill
from langcache.testing.endpoint import Turn
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.prompt import Block, Prompt, without
from langcache.testing.rules.gpt import unknown_parameter
from langcache.testing.wire.chat import Chat
from langcache.testing.wire.messages_request import marker_ttl

CACHE_FIELDS = {
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("cache_salt", "session_id", "diagnostics"),
}


class Compatible(Chat):
    """Takes any field but another vendor's cache controls, and shows its reasoning."""

    cache_fields: tuple[str, ...] = ()
    markable: tuple[str, ...] = ()
    max_call_id = 256

    def check_fields(self, body: Json) -> None:
        for name in (body.keys() & CACHE_FIELDS).difference(self.cache_fields):
            raise unknown_parameter(name)

    def message_blocks(self, message: Json, path: str, body: Json) -> list[Block]:
        return self.reasoning_blocks(message, path) + super().message_blocks(message, path, body)

    def reasoning_blocks(self, message: Json, path: str) -> list[Block]:
        """Turn the reasoning that a message brings back into blocks."""
        text = message.get("reasoning_content")
        return [Block("messages", "assistant", "reasoning", text)] if text else []

    def ephemeral_marker(self, part: Json, path: str) -> str | None:
        """The TTL of a marker in Anthropic's style."""
        self.check_unmarked(without(part, "cache_control"), path)
        ttl = marker_ttl(part.get("cache_control"), f"{path}.cache_control")
        if ttl and not part.get("text", "media").strip():
            raise ApiError(f"{path}: cache_control cannot be set for empty text blocks")
        return ttl

    def adapt(self, request: Exchange, prompt: Prompt) -> None:
        return

    def reasoning(self, turn: Turn) -> Json:
        thinking = turn.reply.thinking
        return {} if thinking is None else {"reasoning_content": thinking}

    def prompt_details(self, turn: Turn) -> Json | None:
        return {"cached_tokens": turn.usage.read}

    def conclude(self, turn: Turn) -> None:
        turn.extras["system_fingerprint"] = None

    def bill(self, turn: Turn) -> Bill:
        return self.list_price(turn)
