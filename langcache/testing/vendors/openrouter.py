"""OpenRouter: https://openrouter.ai/docs/guides/best-practices/prompt-caching

The rules and prices are those of the model's maker. OpenRouter adds routing and its `cost`.
"""

import itertools
from dataclasses import replace
from functools import cached_property

from cachetools import LRUCache

from langcache.testing.billing import Bill, Usage, list_price, listing
from langcache.testing.endpoint import Turn, sse
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.prompt import Block, Prompt, fingerprint, without
from langcache.testing.rules import claude, gemini, gpt, prefix, qwen, thinking
from langcache.testing.rules.store import SECONDS, Moment
from langcache.testing.wire.chat import Chat
from langcache.testing.wire.compatible import Compatible
from langcache.testing.wire.messages_request import mark_last, marker_ttl

CLAUDE_FORMAT = "anthropic-claude-v1"


def _maker(model: str) -> str:
    return model.partition("/")[0]


class OpenRouter(Compatible):
    """OpenRouter's endpoint, which applies the rules of each model's maker."""

    provider = seller = "openrouter"
    id_prefix = "gen-"
    quota_status = 402
    cache_fields = ("cache_control", "prompt_cache_key", "prompt_cache_options", "session_id")
    markable = Chat.markable

    @cached_property
    def upstreams(self) -> LRUCache[str, int]:
        """The upstream that each conversation sticks to."""
        return LRUCache(100_000)

    @cached_property
    def arrivals(self) -> "itertools.count[int]":
        return itertools.count()

    def honoured(self, body: Json) -> Json:
        choice = body.get("tool_choice")
        narrows = isinstance(choice, dict) and choice.get("type") == "allowed_tools"
        return without(body, "tool_choice") if narrows else body

    def marker(self, part: Json, path: str, body: Json) -> str | None:
        model = body["model"]
        if "prompt_cache_breakpoint" in part:
            ttl = super().marker(part, path, body)
            return ttl if _maker(model) == "openai" else "5m"
        ttl = self.ephemeral_marker(part, path)
        if ttl and _maker(model) == "openai":
            return "30m" if gpt.takes_breakpoints(model) else None
        return ttl

    def tool_blocks(self, body: Json) -> list[Block]:
        tools = body.get("tools") or []
        blocks = super().tool_blocks({"tools": [without(tool, "cache_control") for tool in tools]})
        if _maker(body["model"]) == "anthropic":
            for index, (block, tool) in enumerate(zip(blocks, tools, strict=False)):
                block.path = f"tools.{index}"
                block.ttl = marker_ttl(tool.get("cache_control"), f"{block.path}.cache_control")
        return blocks

    def check_unmarked(self, item: Json, path: str) -> None:
        """Recorded: a marker on a message or a call is accepted. None is known to take effect."""
        super().check_unmarked(without(item, "cache_control"), path)

    def reasoning_blocks(self, message: Json, path: str) -> list[Block]:
        return [
            Block(
                "messages", "assistant", "thinking", d.get("text") or "", path, label=d["signature"]
            )
            for d in message.get("reasoning_details") or ()
            if d.get("format") == CLAUDE_FORMAT and d.get("signature")
        ]

    def adapt(self, request: Exchange, prompt: Prompt) -> None:
        body = request.body
        if len(_session(request) or "") > 256:
            raise ApiError("session_id: Too big: expected string to have <=256 characters")
        reasoning = body.get("reasoning") or {}
        thinks = bool(reasoning) or claude.claude(prompt.model).binds_thinking
        prompt.thinks = thinks and reasoning.get("effort") != "none"
        prompt.settings["tools"]["reasoning"] = reasoning
        if _maker(prompt.model) != "anthropic":
            prompt.blocks = [block for block in prompt.blocks if block.kind != "thinking"]
        else:
            mark_last(prompt.blocks, body.get("cache_control"))
            if not self.assume.any_signature_is_valid:
                thinking.verify(prompt, "allow")  # OpenRouter does not enforce the prefix check
            thinking.strip_old(prompt)
            prompt.settings["messages"] = {"tool_choice": body.get("tool_choice") or "auto"}
        if _maker(prompt.model) == "openai":
            gpt.check_controls(body, prompt, responses=False)

    def use_cache(self, request: Exchange, prompt: Prompt, at: Moment) -> Usage:
        match _maker(prompt.model):
            case "anthropic":
                routed = replace(prompt, scope=f"{prompt.scope}/{self._upstream(request, prompt)}")
                minimum = claude.claude(prompt.model).minimum
                return claude.use_cache(
                    self.store, routed, at, self.assume, minimum=minimum, merge_runs=False
                )
            case "openai":
                return super().use_cache(request, prompt, at)
            case "google":
                return self._use_gemini(prompt, at)
            case "qwen":
                return qwen.use_cache(self.store, prompt, at)
            case "deepseek":
                return Usage(prompt.tokens, prefix.stored_units(self.store, prompt, at))
        return Usage(prompt.tokens)

    def _upstream(self, request: Exchange, prompt: Prompt) -> object:
        """Claude has several hosts, each with its own cache. New conversations take turns."""
        if order := (request.body.get("provider") or {}).get("order"):
            return order[0]
        if request.body.get("cache_control"):
            return 0  # only Anthropic's own endpoint takes the top-level marker
        first = [
            next((block.message for block in prompt.blocks if block.section == section), None)
            for section in ("system", "messages")
        ]
        opening = "".join(block.text for block in prompt.blocks if block.message in first)
        conversation = fingerprint([prompt.model, _session(request) or opening])
        if conversation not in self.upstreams:
            self.upstreams[conversation] = next(self.arrivals) % self.assume.openrouter_upstreams
        return self.upstreams[conversation]

    def _use_gemini(self, prompt: Prompt, at: Moment) -> Usage:
        """The last marker makes an explicit cache for five minutes, which is read at once."""
        if not prompt.markers or prompt.ends[prompt.markers[-1]] < gemini.minimum(prompt.model):
            return self.best_effort(gemini.use_implicit(self.store, prompt, at))
        digest, size = prompt.digests[prompt.markers[-1]], prompt.ends[prompt.markers[-1]]
        if not self.store.get(digest, at.start):
            self.store.put(digest, at.start, at.begun, SECONDS["5m"])
            prompt.notes["created"] = size
        return Usage(prompt.tokens, size)

    def bill(self, turn: Turn) -> Bill:
        maker, _, name = turn.prompt.model.partition("/")
        if maker == "qwen":
            return qwen.price(turn.prompt, turn.usage, turn.reply.tokens)
        name = name.replace(".", "-") if maker == "anthropic" else name
        if not listing(maker, name):
            return super().bill(turn)
        bill = list_price(maker, name, turn.usage, turn.reply.tokens, turn.at.start)
        if created := turn.prompt.notes.get("created"):
            bill += list_price(maker, name, Usage(created), 0, turn.at.start)
            bill += gemini.storage(name, created, SECONDS["5m"], turn.at.start)
        return bill

    def window(self, model: str) -> int:
        return claude.claude(model).window if "claude" in model else super().window(model)

    def reasoning(self, turn: Turn) -> Json:
        text = turn.reply.thinking
        if text is None:
            return {}
        detail = {"type": "reasoning.text", "text": text, "format": "unknown", "index": 0}
        if _maker(turn.prompt.model) == "anthropic":
            detail |= {"format": CLAUDE_FORMAT, "signature": thinking.sign(turn.prompt, text)}
        return {"reasoning": text, "reasoning_details": [detail]}

    def streams_usage(self, body: Json) -> bool:
        return True

    def prompt_details(self, turn: Turn) -> Json:
        write = turn.prompt.notes.get("created", turn.usage.write)
        return {"cached_tokens": turn.usage.read, "cache_write_tokens": write}

    def usage(self, turn: Turn) -> Json:
        cost = turn.bill.input_usd + turn.bill.output_usd
        details = {
            "upstream_inference_cost": cost,
            "upstream_inference_prompt_cost": turn.bill.input_usd,
            "upstream_inference_completions_cost": turn.bill.output_usd,
        }
        return {**super().usage(turn), "cost": cost, "cost_details": details, "is_byok": False}

    def error(self, error: ApiError) -> Json:
        return {"error": {"code": error.status, "message": error.message}}

    def error_event(self) -> bytes:
        choice = {"index": 0, "delta": {"content": ""}, "finish_reason": "error"}
        chunk = {"id": "gen-error", "object": "chat.completion.chunk", "created": 0, "model": ""}
        error = self.error(ApiError("Provider returned error", 502))
        return sse({**chunk, "choices": [choice], **error})

    def overflow(self, size: int, window: int) -> ApiError:
        return ApiError(
            f"This endpoint's maximum context length is {window} tokens. However, you requested "
            f"about {size} tokens ({size} of text input). Please reduce the length of either one."
        )


def _session(request: Exchange) -> str | None:
    return request.body.get("session_id") or request.headers.get("x-session-id")
