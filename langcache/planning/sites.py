"""Finds a request's call site, and so whose experience applies to it.

A call site is a place in the program: its node, its agent and its line of code. One line may send
unlike prompts, so a site has variants, told apart by their tools and how their instructions begin.
A variant's own evidence comes first, and the site's says how new variants have fared there.
"""

import re
from typing import NamedTuple

from langcache.planning.context import CallContext, Origin
from langcache.planning.prompt import Prompt, Role, Section
from langcache.planning.records import SITES, Site
from langcache.planning.shadow import MEMORY
from langcache.planning.tables import Snapshot

OPENING_CHARS = 256
"""A few sentences tell agents apart, and end before most of what varies in a system prompt."""
_VARIABLE = re.compile(r"[a-fA-F]*\d[0-9a-fA-F-]*")
_NEW = Site()


class CallSite(NamedTuple):
    """A request's site and variant, with what each has shown."""

    key: bytes
    variant_key: bytes
    site: Site
    variant: Site
    learners: tuple[bytes, ...]
    """The keys of the records that learn from this request. The site learns from new variants."""


def label_of(role: Role, section: Section) -> str:
    """Give the tools' names, or how the instructions begin, with times and ids left out."""
    if role == "tools":
        return "\0".join(sorted(block.name or "" for block in section.blocks))
    return _VARIABLE.sub("0", section.blocks[0].text[: 2 * OPENING_CHARS])[:OPENING_CHARS]


def variant_name(prompt: Prompt, origin: Origin) -> bytes:
    """Name the node and the variant, whichever line a conversation's next turn comes from."""
    labels = origin.tenant, origin.path, prompt.system.label, prompt.tools.label
    return prompt.digest("\0".join(labels).encode())


def site_key(prompt: Prompt, context: CallContext) -> bytes:
    """Name a request's call site. Calls for structured output are a site apart."""
    at = context.origin
    name = f"{at.tenant}\0{at.path}\0{at.agent}\0{at.source}\0{context.structured}"
    return prompt.digest(name.encode())


def resolve_call_site(
    prompt: Prompt, context: CallContext, name: bytes, snapshot: Snapshot
) -> CallSite:
    """Read what a request's site and its variant have shown."""
    key = site_key(prompt, context)
    variant_key = key[:8] + name
    site, variant = snapshot.get(SITES, key) or _NEW, snapshot.get(SITES, variant_key) or _NEW
    learners = (variant_key, key) if variant.calls < MEMORY else (variant_key,)
    return CallSite(key, variant_key, site, variant, learners)
