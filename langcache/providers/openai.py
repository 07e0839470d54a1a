"""OpenAI: https://developers.openai.com/api/docs/guides/prompt-caching

Before gpt-5.6 the cache is automatic, and a key steers a request to the machine that holds its
prefix. From 5.6 on there are markers, and a key only partitions the cache.
"""

import re
from typing import ClassVar

from langcache.planning.costs import Rates
from langcache.planning.rules import HOUR, TTL_NAMES, TTL_SECONDS, Rules
from langcache.providers.base import MARKER_KEYS, Controls, Endpoint, Items, Json, Written, without
from langcache.providers.chat import OPENAI_FIELDS, Chat
from langcache.providers.prices import REGIONAL
from langcache.providers.responses import Responses

HALF_HOUR, TWELVE_HOURS = 1800, 12 * HOUR
KEY, OPTIONS, RETENTION = OPENAI_FIELDS
MODELS = re.compile(r"(^|^ft:|openai[/.]|azure/)(gpt-(?!oss|j|neo)|chatgpt-|codex-|o\d)")
_KNOWN = re.compile(r"gpt-\d|codex-|\bo\d")
LONG_RETENTION = re.compile(r"gpt-(5|4\.1)(?!.*-(mini|nano))")
WRITES_BESIDE_IMPLICIT = 3
"""A request may make four writes, and the implicit mode takes one."""


def version(model: str) -> tuple[int, int]:
    """Read a GPT model's major and minor version from its name, or else give (0, 0)."""
    found = re.search(r"gpt-(\d)(?:\.(\d+))?(?!\d)", model)
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def has_breakpoints(endpoint: Endpoint) -> bool:
    """Whether a model takes markers, by its version or else by LangChain's profile."""
    explicit = (endpoint.profile.get("cache") or {}).get("explicit")
    return bool(explicit) or version(endpoint.model) >= (5, 6)


def gpt_rules(endpoint: Endpoint, ttls: tuple[int, ...]) -> Rules:
    """Work out a GPT model's cache rules. `ttls` are those that its API offers for a marker."""
    model = endpoint.model
    if has_breakpoints(endpoint):
        return Rules(
            ttls=ttls,
            min_tokens=1024,
            usual_rates=Rates(1, 0.1, 5, {HALF_HOUR: 1.25, TWELVE_HOURS: 2.5}),
            max_marks=4,
            divides=True,
            writes_unasked=True,
        )
    return Rules(
        ttls=(HALF_HOUR if LONG_RETENTION.search(model) else 300,),
        min_tokens=1024,
        usual_rates=Rates(1, 0.1, 5),
        rounding=2048 if "gpt-5.5" in model else 128,
        best_effort=True,
    )


class OpenAIChat(Chat):
    """OpenAI's cache, in the Chat Completions format."""

    name: ClassVar[str] = "openai"
    provider = "openai"
    hosts: ClassVar[re.Pattern[str] | None] = re.compile(r"(^|\.)api\.openai\.com$")
    models: ClassVar[re.Pattern[str] | None] = MODELS
    passes_markers = False
    foreign_fields: tuple[str, ...] = MARKER_KEYS
    limit = "max_completion_tokens"
    option_names: tuple[str, ...] = ("mode", "ttl")
    setting_names = (*Chat.setting_names, "verbosity", "service_tier", KEY)
    ttls: tuple[int, ...] = (HALF_HOUR,)

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        unknown = not (self.rules.max_marks or endpoint.profile or _KNOWN.search(self.model))
        self.passes_markers = unknown
        self.keyed = not (self.rules.max_marks or unknown)
        # For models released since 5 March 2026.
        # https://developers.openai.com/api/docs/guides/data-residency
        if endpoint.host.endswith(".api.openai.com") and version(self.model) >= (5, 4):
            self.price_list += REGIONAL
        if self.rules.max_marks:
            self.marker = "prompt_cache_breakpoint"

    def read_rules(self) -> Rules:
        return self.with_profile(gpt_rules(self.endpoint, self.ttls))

    def mark(self, part: Json, ttl: int) -> Json:
        lifetime = {} if ttl == HALF_HOUR else {"ttl": TTL_NAMES[ttl]}
        return {**part, self.marker: {"mode": "explicit", **lifetime}}

    def request_ttl(self, body: Json) -> int | None:
        return TTL_SECONDS.get((body.get(OPTIONS) or {}).get("ttl", ""))

    def join(self, body: Json, items: Items, controls: Controls) -> Written:
        # The caller's options may be meant for another model, or for the other API.
        if OPTIONS in body and not self.passes_markers:
            options = {k: v for k, v in (body[OPTIONS] or {}).items() if k in self.option_names}
            if self.request_ttl(body) not in self.rules.ttls:
                options.pop("ttl", None)
            body = body | {OPTIONS: options} if options and self.marker else without(body, OPTIONS)
        return super().join(body, items, controls)

    def request_fields(self, body: Json, controls: Controls) -> Json:
        fields = super().request_fields(body, controls)
        key = controls.tenant_key if self.marker else controls.cache_key or controls.tenant_key
        if key and KEY not in body:
            fields[KEY] = key
        if RETENTION in body:  # the caller's choice, which may be refused beside any options
            return fields
        if self.takes_marks(controls.refused):
            if options := self.options(controls):
                fields[OPTIONS] = options | (body.get(OPTIONS) or {})
        elif (controls.wanted_ttl or 0) > HOUR and self._takes_retention():
            fields[RETENTION] = "24h"
        return fields

    def _takes_retention(self) -> bool:
        listed = LONG_RETENTION.search(self.model) and RETENTION not in self.foreign_fields
        return bool(listed) and not self.marker

    def options(self, controls: Controls) -> Json:
        """Choose the request's `prompt_cache_options`."""
        # The default mode also looks at earlier turns' ends, which helps after a restart. But it
        # always pays to write the last message, and that takes one of the four writes.
        if controls.writes_to_end and len(controls.ttls) <= WRITES_BESIDE_IMPLICIT:
            return {}
        return {"mode": "explicit"}


class OpenAIResponses(OpenAIChat, Responses):
    """OpenAI's cache, in the Responses format."""

    setting_names = (*Responses.setting_names, "service_tier", KEY)
    ttls: tuple[int, ...] = (HALF_HOUR, TWELVE_HOURS)
    option_names = ("mode", "ttl", "prewarm", "comparison_response_id")
    prewarms = True
    """It is documented to take a request for no output."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.prewarms = self.prewarms and bool(self.marker)
        self.instructions_last = version(self.model) >= (6, 2)
        if self.prewarms:  # with no output, no search can be asked for
            self.warming_output = 0
            self.harmless_tools |= {"web_search", "file_search", "image_generation"}

    def options(self, controls: Controls) -> Json:
        options = super().options(controls)
        if controls.ask_why and controls.previous_id and OpenAIChat.at_home(self.endpoint):
            options["comparison_response_id"] = controls.previous_id
        return options

    def warming(self, body: Json) -> Json:
        if not self.prewarms:
            return super().warming(body)
        options = without(body.get(OPTIONS) or {}, "comparison_response_id") | {"prewarm": True}
        return without(body, "stream", "stream_options", "background") | {OPTIONS: options}
