"""The cache and thinking rules of Claude's models, whichever API or host serves them."""

import re

from langcache.planning.costs import Rates
from langcache.planning.remedies import DROP_OPTION
from langcache.planning.rules import HOUR, Rules
from langcache.providers.base import (
    Json,
    with_betas,
)

FIVE_MINUTES = 300
MODELS = re.compile(r"(^|[/._-])claude-", re.IGNORECASE)
BEFORE_4_5 = re.compile(r"claude-3|(opus|sonnet)-4(?![-.][5-9]\b)")

# For models that LangChain has no profile of. The first match counts.
MINIMUMS = (
    (r"opus-4[-.][56]|haiku-4", 4096),
    (r"opus-4[-.]7|3[-.]5-haiku|3-haiku", 2048),
    (r"claude-3|[a-z]-4\b|sonnet-5(?![-.][1-9]\b)", 1024),
    (r"", 512),
)
# https://platform.claude.com/docs/en/build-with-claude/preserved-thinking
# A model that is not listed is taken to be newer, and so to bind its thinking and always think.
_OLDER = r"claude-3|[a-z]-4\b|[a-z]-5(?![-.][1-9]\b)"
DROPS_OLD_THINKING = re.compile(rf"{BEFORE_4_5.pattern}|(sonnet|haiku)-4[-.]5")
UNBOUND_THINKING = re.compile(_OLDER)
OPTIONAL_THINKING = re.compile(_OLDER + r"|haiku-5[-.]5")

BINDING_BETA = "thinking-binding-controls-2026-08-01"


def claude_rules(model: str) -> Rules:
    """Work out a Claude model's cache rules from its name."""
    return Rules(
        ttls=(FIVE_MINUTES, HOUR),
        min_tokens=next(tokens for pattern, tokens in MINIMUMS if re.search(pattern, model)),
        usual_rates=Rates(input=1, read=0.1, output=5, writes={FIVE_MINUTES: 1.25, HOUR: 2}),
        max_marks=4,
        lookback=20,
        divides=True,
        settings_reach_head=False,
        drops_old_thinking=bool(DROPS_OLD_THINKING.search(model)),
        binds_thinking=not UNBOUND_THINKING.search(model),
    )


def always_thinks(model: str) -> bool:
    """Whether a Claude model thinks whatever the request says."""
    return not OPTIONAL_THINKING.search(model)


def is_budgeted(thinking: object) -> bool:
    """Whether a `thinking` setting is the older kind, which gives a budget of tokens."""
    return isinstance(thinking, dict) and thinking.get("type") == "enabled"


def dropping_thinking(fields: Json) -> Json | None:
    """Add Claude's drop option to the fields that hold `thinking`, if that setting takes it."""
    thinking = fields.get("thinking") or {"type": "adaptive"}
    if thinking.get("type") not in ("adaptive", "enabled") or DROP_OPTION in thinking:
        return None
    option = {DROP_OPTION: {"prefix_mismatch_behavior": "drop_block"}}
    return with_betas(fields | {"thinking": thinking | option}, BINDING_BETA)


def count_dropped(fields: Json) -> int:
    """Count the blocks of thinking that a response says were dropped for a changed prompt."""
    return sum(
        (each.get("type"), each.get("reason")) == ("thinking_dropped", "prefix_binding_mismatch")
        for each in fields.get("input_transformations") or ()
    )
