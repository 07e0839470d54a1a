"""OpenAI's caches: https://developers.openai.com/api/docs/guides/prompt-caching"""

import re
from collections import deque
from dataclasses import replace

from cachetools import LRUCache

from langcache.testing.billing import Usage
from langcache.testing.exchange import ApiError, Json
from langcache.testing.prompt import Block, Prompt, fingerprint
from langcache.testing.rules.prefix import common_prefix
from langcache.testing.rules.store import SECONDS, Assumptions, Moment, Store, longest_lasting

MINIMUM = 1024
MAX_WRITES = 4
REQUESTS_PER_MINUTE = 15
RETENTION = {"in_memory": 300.0, "24h": 1800.0}  # the low end of what each typically lasts


def version(model: str) -> tuple[int, int]:
    """Read a model's version from its name. Models outside the GPT line have (0, 0)."""
    found = re.search(r"gpt-(\d)(?:\.(\d+))?", model)
    if found:
        return int(found[1]), int(found[2] or 0)
    return (6, 0) if "gpt-daybreak" in model else (0, 0)


def takes_breakpoints(model: str) -> bool:
    """Whether a model caches at markers, and charges for writes."""
    return version(model) >= (5, 6)


def renders_instructions_last(model: str) -> bool:
    """Whether top-level `instructions` follow `input`, and so are never cached."""
    return version(model) >= (6, 2)


def check_controls(body: Json, prompt: Prompt, *, responses: bool) -> None:
    """Refuse the cache fields that this model, on this API, does not take."""
    options, retention = body.get("prompt_cache_options"), body.get("prompt_cache_retention")
    if len(body.get("prompt_cache_key") or "") > 64:
        raise _invalid("prompt_cache_key", "string too long. Expected a maximum length of 64")
    if retention and retention not in _retentions(prompt.model):
        raise _unsupported("prompt_cache_retention")
    if not takes_breakpoints(prompt.model):
        if prompt.markers or options is not None:
            raise _unsupported(
                "prompt_cache_breakpoint" if prompt.markers else "prompt_cache_options"
            )
        return
    if retention and options:
        raise _invalid("prompt_cache_retention", "it cannot be sent with prompt_cache_options")
    _check_options(options or {}, prompt, responses=responses)


def _check_options(options: Json, prompt: Prompt, *, responses: bool) -> None:
    known = {"mode", "ttl", *(("prewarm", "comparison_response_id") if responses else ())}
    for name in options.keys() - known:
        raise unknown_parameter(f"prompt_cache_options.{name}")
    if options.get("mode", "implicit") not in ("implicit", "explicit"):
        raise _invalid("prompt_cache_options.mode", "supported values are implicit and explicit")
    ttls = ("30m", "12h") if responses else ("30m",)
    asked = {"prompt_cache_options.ttl": options.get("ttl") or "30m"}
    for block in (prompt.blocks[index] for index in prompt.markers):
        asked[f"{block.path}.prompt_cache_breakpoint.ttl"] = block.ttl
    for param, ttl in asked.items():
        if ttl not in ttls:
            raise _invalid(param, f"supported values are {' and '.join(ttls)}")


def unknown_parameter(param: str) -> ApiError:
    """Make the error for a field that the API does not have."""
    return ApiError(f"Unknown parameter: '{param}'.", code="unknown_parameter", param=param)


def use_breakpoints(
    store: Store, prompt: Prompt, at: Moment, assume: Assumptions, options: Json
) -> Usage:
    """Read and write at the request's own boundaries only, as models do from GPT-5.6."""
    lookups = {*prompt.markers[:2], *prompt.markers[-50:]}
    implicit = options.get("mode") != "explicit"
    writes = {
        i: SECONDS[prompt.blocks[i].ttl or ""] for i in prompt.markers[implicit - MAX_WRITES :]
    }
    if implicit and (ends := _eligible_ends(prompt.blocks)):
        lookups.update(ends[-21:], ends[:1] if prompt.blocks[ends[0]].section == "system" else ())
        writes[ends[-1]] = max(writes.get(ends[-1], 0), SECONDS[options.get("ttl") or "30m"])
    writes = {index: ttl for index, ttl in writes.items() if prompt.ends[index] >= MINIMUM}
    live = store.find(prompt.digests, lookups, at.start)
    last_long = max((i for i, ttl in writes.items() if ttl == SECONDS["12h"]), default=-1)
    long_hit = longest_lasting(live, SECONDS["12h"])
    hit = long_hit if last_long > long_hit else max(live, default=-1)
    if hit >= 0:
        live[hit].expires = max(live[hit].expires, at.start + SECONDS["30m"])
    for index, ttl in writes.items():
        if index > hit:
            life = SECONDS["12h"] if index < last_long else ttl
            store.put(prompt.digests[index], at.start, at.begun, life)
        elif index < hit and assume.markers_behind_hit_are_kept:
            store.put(prompt.digests[index], at.start, at.begun, SECONDS["30m"])
    return prompt.usage(hit, last_long, max(writes, default=-1), "12h")


class Machines:
    """Before GPT-5.6: a key and a prompt's opening choose a machine, and a busy one spills."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._arrivals: LRUCache[str, list[deque[float]]] = LRUCache(100_000)

    def use_cache(self, prompt: Prompt, at: Moment, retention: str | None) -> Usage:
        """Read and write on the machine that the request reaches."""
        if prompt.tokens < MINIMUM or "-pro" in prompt.model:
            return Usage(prompt.tokens)
        routed = replace(prompt, scope=f"{prompt.scope}/{self._machine(prompt, at.start)}")
        step = 2048 if version(prompt.model) == (5, 5) else 128
        ttl = RETENTION[retention or _retentions(prompt.model)[0]]
        read = common_prefix(self._store, routed, at, step=step, ttl=ttl)
        return Usage(prompt.tokens, read if read >= MINIMUM else 0)

    def _machine(self, prompt: Prompt, now: float) -> int:
        opening = "".join(block.text[:1024] for block in prompt.blocks[:64])[:1024]
        route = fingerprint([prompt.scope, prompt.model, prompt.settings["tools"], opening])
        machines = self._arrivals.setdefault(route, [])
        for number, arrivals in enumerate(machines):
            if len(arrivals) < REQUESTS_PER_MINUTE or arrivals[0] <= now - 60:
                arrivals.append(now)
                return number
        machines.append(deque([now], REQUESTS_PER_MINUTE))
        return len(machines) - 1


def _eligible_ends(blocks: list[Block]) -> list[int]:
    """The ends of user messages, of runs of tool results, and of the opening instructions."""
    ends = []
    for index, (block, after) in enumerate(zip(blocks, [*blocks[1:], None], strict=True)):
        if block.section == "system":
            eligible = not after or after.section != "system"
        elif block.role == "tool":
            eligible = not after or after.role != "tool"
        else:
            eligible = block.role == "user" and (not after or after.message != block.message)
        if eligible:
            ends.append(index)
    return ends


def _retentions(model: str) -> tuple[str, ...]:
    """The values that a model takes, its default first."""
    if version(model) >= (5, 5):
        return ("24h",)
    extended = re.search(r"gpt-(5\.[1-4]|(5|5-codex|4\.1)(-\d{4}|$))", model)
    return ("24h", "in_memory") if extended else ("in_memory",)


def _unsupported(param: str) -> ApiError:
    message = f"{param} is not supported on this model"
    return ApiError(message, code="invalid_parameter", param=param)


def _invalid(param: str, reason: str) -> ApiError:
    return ApiError(f"Invalid '{param}': {reason}.", code="invalid_value", param=param)
