"""DeepSeek: https://api-docs.deepseek.com/"""

from dataclasses import replace

from langcache.testing.billing import Usage
from langcache.testing.endpoint import Turn
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.prompt import Prompt
from langcache.testing.rules.prefix import stored_units
from langcache.testing.rules.store import Moment
from langcache.testing.wire.compatible import Compatible
from langcache.testing.wire.openai import add_message


class DeepSeek(Compatible):
    """DeepSeek's endpoint."""

    provider = seller = "deepseek"
    quota_status = 402

    def adapt(self, request: Exchange, prompt: Prompt) -> None:
        body = request.body
        usual = "disabled" if prompt.model == "deepseek-chat" else "enabled"
        prompt.thinks = (body.get("thinking") or {}).get("type", usual) != "disabled"
        prompt.scope += f"/{body.get('user_id')}"
        calls = (message for message in body["messages"] if message.get("tool_calls"))
        if prompt.thinks and any(message.get("reasoning_content") is None for message in calls):
            raise ApiError(
                "The `reasoning_content` in the thinking mode must be passed back to the API."
            )

    def use_cache(self, request: Exchange, prompt: Prompt, at: Moment) -> Usage:
        return Usage(prompt.tokens, stored_units(self.store, prompt, at))

    def conclude(self, turn: Turn) -> None:
        """The end of the output is the end of a unit too."""
        super().conclude(turn)
        reply = self.message_blocks(self.response(turn)["choices"][0]["message"], "", {})
        blocks, ended = list(turn.prompt.blocks), turn.at.ended
        add_message(blocks, reply, len(blocks))
        stored_units(self.store, replace(turn.prompt, blocks=blocks), replace(turn.at, begun=ended))

    def usage(self, turn: Turn) -> Json:
        return {
            **super().usage(turn),
            "prompt_cache_hit_tokens": turn.usage.read,
            "prompt_cache_miss_tokens": turn.usage.plain,
        }

    def window(self, model: str) -> int:
        return 1_048_565

    def overflow(self, size: int, window: int) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {window} tokens. However, you requested "
            f"{size} tokens ({size} in the messages, 0 in the completion). Please reduce the "
            "length of the messages or completion.",
            code="invalid_request_error",
        )
