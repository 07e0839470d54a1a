"""OpenAI: https://developers.openai.com/api/docs/guides/prompt-caching

Before gpt-5.6 the cache is automatic, and a key steers a request to the machine that holds its
prefix. From 5.6 on there are markers, and a key only partitions the cache.
"""

import re
from typing import ClassVar

from langcache.planning.costs import Rates
from langcache.planning.rules import HOUR, TTL_NAMES, TTL_SECONDS, Rules
from langcache.providers.base import Controls, Endpoint, Items, Json, Written, without
from langcache.providers.chat import Chat
from langcache.providers.responses import Responses

HALF_HOUR, TWELVE_HOURS = 1800, 12 * HOUR
OPTIONS, KEY, RETENTION = "prompt_cache_options", "prompt_cache_key", "prompt_cache_retention"
MODELS = re.compile(r"(ft:)?(gpt-(?!oss)|chatgpt-|codex-|o\d)")
LONG_RETENTION = re.compile(r"gpt-(5|4\.1)(?!.*-(mini|nano))")
WRITES_BESIDE_IMPLICIT = 3


def has_breakpoints(model: str) -> bool:
    version = re.search(r"gpt-(\d)(?:\.(\d+))?(?!\d)", model)
    return version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 6)


def gpt_rules(model: str, ttls: tuple[int, ...] = (HALF_HOUR,)) -> Rules:
    if has_breakpoints(model):
        return Rules(
            ttls=ttls,
            min_tokens=1024,
            usual_rates=Rates(1, 0.1, 5, {HALF_HOUR: 1.25, TWELVE_HOURS: 2.5}),
            max_marks=4,
            divides=True,
        )
    return Rules(
        ttls=(HALF_HOUR if LONG_RETENTION.search(model) else 300,),
        min_tokens=1024,
        usual_rates=Rates(1, 0.1, 5),
        rounding=2048 if "gpt-5.5" in model else 128,
        best_effort=True,
    )


class OpenAIChat(Chat):
    name: ClassVar[str] = "openai"
    provider = price_list = "openai"
    passes_markers = False
    setting_names = (*Chat.setting_names, "verbosity", "service_tier", KEY)
    ttls: tuple[int, ...] = (HALF_HOUR,)

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.assumed = not endpoint.host.endswith("api.openai.com")
        self.keyed = not self.rules.max_marks
        if self.rules.max_marks:
            self.marker = "prompt_cache_breakpoint"

    @classmethod
    def serves(cls, endpoint: Endpoint) -> bool:
        return endpoint.host.endswith("api.openai.com") or bool(MODELS.match(endpoint.model))

    def read_rules(self) -> Rules:
        return self.with_profile(gpt_rules(self.model, self.ttls))

    def mark(self, part: Json, ttl: int) -> Json:
        lifetime = {} if ttl == HALF_HOUR else {"ttl": TTL_NAMES[ttl]}
        return {**part, self.marker: {"mode": "explicit", **lifetime}}

    def request_ttl(self, body: Json) -> int | None:
        return TTL_SECONDS.get((body.get(OPTIONS) or {}).get("ttl", ""))

    def join(self, body: Json, items: Items, controls: Controls) -> Written:
        return super().join(body if self.marker else without(body, OPTIONS), items, controls)

    def request_fields(self, body: Json, controls: Controls) -> Json:
        fields = super().request_fields(body, controls)
        if KEY not in body and (key := controls.cache_key or controls.tenant_key):
            fields[KEY] = key
        if self.takes_marks(controls.refused):
            if options := self.options(controls):
                fields[OPTIONS] = options | (body.get(OPTIONS) or {})
        elif self.keyed and (controls.wanted_ttl or 0) > HOUR and LONG_RETENTION.search(self.model):
            fields[RETENTION] = body.get(RETENTION) or "24h"
        return fields

    def options(self, controls: Controls) -> Json:
        # The default mode also looks at earlier turns' ends, which helps after a restart. But it
        # always pays to write the last message, and that takes one of the four writes.
        if controls.writes_to_end and len(controls.ttls) <= WRITES_BESIDE_IMPLICIT:
            return {}
        return {"mode": "explicit"}


class OpenAIResponses(OpenAIChat, Responses):
    apis: ClassVar[tuple[str, ...]] = ("responses",)
    setting_names = (*Responses.setting_names, "service_tier", KEY)
    ttls = (HALF_HOUR, TWELVE_HOURS)

    def options(self, controls: Controls) -> Json:
        options = super().options(controls)
        if controls.ask_why and controls.previous_id:
            options["comparison_response_id"] = controls.previous_id
        return options

    def warming(self, body: Json) -> Json:
        if not self.rules.max_marks:
            return super().warming(body)
        options = without(body.get(OPTIONS) or {}, "comparison_response_id") | {"prewarm": True}
        return without(body, "stream", "stream_options", "background") | {OPTIONS: options}
