"""A request's sections as they came. Nothing here depends on what has been learned."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from langcache.engine.hashing import encode
from langcache.engine.lineage import Lineage
from langcache.engine.requests import Origin
from langcache.engine.routes import Route
from langcache.engine.sites import site_key
from langcache.providers.base import Json

if TYPE_CHECKING:
    from langcache.engine.engine import Engine


class Reading:
    def __init__(self, engine: "Engine", route: Route, origin: Origin, body: Json) -> None:
        self._engine, self.route, self.origin, self.body = engine, route, origin, body
        self._readable: bool | None = None

    def finish(self) -> bool:
        """Read all of it. False if the provider holds the history, and we cannot see it."""
        if self._readable is None:
            for _ in self.slices():
                pass
        return bool(self._readable)

    def slices(self) -> Iterator[None]:
        """Read it, yielding after every millisecond or so."""
        route, origin, dialect = self.route, self.origin, self.route.dialect
        reader, digest = self._engine.reader, self._engine.digest
        items, self._readable = dialect.split(self.body), False
        if not items or not items["messages"]:
            return
        self.items = items
        self.root = root = digest(origin.tenant.encode())
        self.tools, _ = yield from reader.read(dialect, root, "tools", items["tools"])
        self.system, _ = yield from reader.read(dialect, root, "system", items["system"])
        history = yield from reader.read(dialect, root, "messages", items["messages"])
        self.history, self.seen_before = history
        self.site = site_key(digest, origin, self.tools, self.system)
        self.lineage = Lineage(digest, origin, self.site, self.system.digest, self.history)
        settings = dialect.settings(self.body, "media" in self.history.first)
        self.settings = {name: digest(route.key + encode(each)) for name, each in settings.items()}
        scope = route.key + root
        full_scope = scope + encode(self.settings) if settings else scope
        self.scopes = full_scope if route.rules.settings_reach_head else scope, full_scope
        self._readable = True
