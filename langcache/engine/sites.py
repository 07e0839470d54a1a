"""Decides which call site a request comes from, and so whose experience applies to it."""

import re

from langcache.engine.requests import Origin
from langcache.planning.prompt import Digest, Section
from langcache.state.records import Memory, Site

EDGE_CHARS = 256
STRANGERS = 3
"""Beyond so many sites at one node, a prompt like none before counts as one of a kind."""
_VARIABLE = re.compile(r"[a-fA-F]*\d[0-9a-fA-F-]*")


def site_key(digest: Digest, origin: Origin, tools: Section, system: Section) -> bytes:
    """One place in an application: its node, its tools and how its instructions begin."""
    if tools.label is None:
        tools.label = "\0".join(sorted(block.name or "" for block in tools.blocks))
    if system.label is None:
        opening = system.blocks[0].text[: 2 * EDGE_CHARS] if system.blocks else ""
        system.label = _VARIABLE.sub("0", opening)[:EDGE_CHARS]
    return digest(f"{origin.tenant}\0{origin.place}\0{system.label}\0{tools.label}".encode())


class Arrival:
    """Finds the site for a conversation's first request. It remembers nothing until `commit`."""

    def __init__(
        self,
        memory: Memory,
        digest: Digest,
        origin: Origin,
        own: bytes,
        system: Section,
        now: float,
    ) -> None:
        self._memory, self._own, self._now = memory, own, now
        node = f"{origin.tenant}\0{origin.place}".encode()
        text = system.blocks[-1].text if system.blocks else ""
        ending = _VARIABLE.sub("0", text[-2 * EDGE_CHARS :])[-EDGE_CHARS:]
        # Instructions may begin differently each time, as with a user's name, and end alike.
        self._ending = digest(node + ending.encode()) if len(ending) == EDGE_CHARS else None
        self._others: tuple[bytes, Site] | None = None
        self.key, site = own, memory.sites.get(own)
        if site is None and self._ending and (alike := memory.endings.get(self._ending)):
            self.key, site = alike, memory.sites.get(alike)
        if site is None:
            key = digest(node)
            self._others = key, memory.sites.get(key) or Site(now, motley=True)
            if self._others[1].strangers >= STRANGERS:
                self.key, site = self._others
        self.site = site or Site(now)

    def commit(self) -> None:
        sites, site = self._memory.sites, self.site
        if self._others:
            key, others = self._others
            others.strangers += 1
            sites.put(key, others, others.lifetime)
        own = Site(self._now) if site.motley else site  # for the next prompt like this one
        own_key = self._own if site.motley else self.key
        if not own.calls:
            sites.put(own_key, own, own.lifetime)
        if self._ending:
            self._memory.endings.put(self._ending, own_key, own.lifetime)
