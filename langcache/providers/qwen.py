"""Qwen on DashScope: https://www.alibabacloud.com/help/en/model-studio/context-cache

It has two caches. A request with a marker uses the explicit one, and any other the implicit one.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from langcache.planning.costs import Rates
from langcache.planning.prompt import Role
from langcache.planning.rules import HOUR, Rules
from langcache.planning.usage import Usage
from langcache.providers.base import Edit, Endpoint, Items, Json, Part, Reply
from langcache.providers.chat import FEWEST_OUTPUT_TOKENS, ChatReply
from langcache.providers.claude import FIVE_MINUTES
from langcache.providers.claude_gateway import EphemeralChat
from langcache.providers.prices import IMPLICIT, qwen_reads, qwen_version

SINGAPORE = re.compile(r"^dashscope-intl\.|\.ap-southeast-1\.")
TAKES_MARKERS = re.compile(r"qwen(-(plus|flash)|[3-9][\d.]*-(coder-|vl-)?(max|plus|flash))")


class Qwen(EphemeralChat):
    """The dialect of DashScope, which has an explicit cache and an implicit one."""

    name: ClassVar[str] = "qwen"
    provider = "qwen"
    hosts: ClassVar[re.Pattern[str] | None] = re.compile(r"(dashscope.*|\.maas)\.aliyuncs\.com$")
    # The API's names. Open weights, on a server of the user's own, go by others.
    models: ClassVar[re.Pattern[str] | None] = re.compile(
        r"^(\w+/)?qwen[\d.]*-(coder-|vl-)?(max|plus|flash|turbo)\b"
    )
    setting_names = (*EphemeralChat.setting_names, "enable_thinking")
    warming_output = 2 * FEWEST_OUTPUT_TOKENS

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.passes_markers = not self.rules.max_marks
        self.by_message = qwen_version(self.model) >= 3.5
        if self.provider == "qwen" and not self.assumed and not SINGAPORE.search(endpoint.host):
            self.price_list += "@elsewhere"  # each region has its own prices

    def read_rules(self) -> Rules:
        version, (marked, unmarked) = qwen_version(self.model), qwen_reads(self.model)
        implicit = Rules(
            ttls=(FIVE_MINUTES,),
            min_tokens=1024,
            usual_rates=Rates(1, unmarked, 4),
            rounding=128,
            best_effort=True,
        )
        if not TAKES_MARKERS.search(self.model):
            return implicit
        return replace(
            implicit,
            ttls=(FIVE_MINUTES, HOUR) if version >= 4 else (FIVE_MINUTES,),
            usual_rates=Rates(1, marked, 4, {FIVE_MINUTES: 1.25, HOUR: 2}),
            best_effort=False,
            max_marks=4,
            lookback=20,
            divides=version < 3.5,
            readable_when_finished=True,
            unmarked_read=unmarked,
        )

    def split(self, body: Json) -> Items | None:
        """Split a body. Where a marker stands for a message's end, all system ones are one item."""
        items = super().split(body)
        if items and items["system"] and self.by_message:
            items["system"] = [items["system"]]
        return items

    def parts(self, role: Role, item: Any) -> Iterator[Part]:
        if not self.by_message:
            yield from super().parts(role, item)
            return
        parts: list[Part] = []
        for message in item if role == "system" else [item]:
            parts += super().parts(role, message)
        for part in parts[:-1]:
            part.markable = False
            if part.marker and not parts[-1].marker:
                parts[-1].marker = part.marker
            part.marker = part.marker and 0
        yield from parts

    def edit(self, role: Role, item: Any, edits: Mapping[int, Edit]) -> Any:
        edit = super().edit
        if role == "system" and self.by_message:
            return [*(edit(role, each, {}) for each in item[:-1]), edit(role, item[-1], edits)]
        return edit(role, item, edits)

    def assemble(self, body: Json, items: Items) -> Json:
        if items["system"] and self.by_message:
            items = items | {"system": items["system"][0]}
        return super().assemble(body, items)

    def reply(self) -> Reply:
        return QwenReply(self)

    def warming(self, body: Json) -> Json:
        thinks = body.get("enable_thinking", self.by_message)  # the limit leaves thinking out
        budget = {"thinking_budget": FEWEST_OUTPUT_TOKENS} if thinks else {}
        return super().warming(body) | budget


class QwenReply(ChatReply):
    """The reader of a Qwen response, which also tells which cache served it."""

    def usage(self) -> Usage | None:
        usage = super().usage()
        if usage and usage.written is None:
            usage.tier = IMPLICIT
        return usage
