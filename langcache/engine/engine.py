"""What all calls through one LangCache share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from langcache.clock import Clock
from langcache.engine.fan_out import FanOut
from langcache.engine.forecasts import Forecasts
from langcache.engine.holdout import Holdout
from langcache.engine.io import IO
from langcache.engine.keep_alive import KeepAlive
from langcache.engine.parser import Parser
from langcache.engine.requests import SdkRequest, profile_of
from langcache.engine.spending import Spending
from langcache.ledger.ledger import Ledger
from langcache.planning.context import Mode, Route, Settings
from langcache.planning.prompt import Digest
from langcache.providers import Stated, dialect_for
from langcache.providers.base import Dialect, Endpoint, Json
from langcache.providers.prices import Prices
from langcache.records.keys import Secret, is_credential
from langcache.records.replies import binds_to_our_changes
from langcache.records.summary_keys import SummaryKeys
from langcache.state.store import Store
from langcache.warn_once import WarnOnce

MAX_ROUTES = 4096
"""An application with a key for each customer has a route for each."""


class Engine:
    """The settings, state and services of one LangCache."""

    def __init__(
        self,
        settings: Settings,
        *,
        mode: Mode,
        forced_mode: Mode | None,
        labels: tuple[str, ...],
        dialects: Stated,
        clock: Clock,
        digest: Digest,
        store: Store,
        prices: Prices,
        ledger: Ledger,
        notices: WarnOnce,
        secrets: Sequence[bytes] = (),
        on_request: Callable[[Json], object] | None = None,
        spending: Spending | None = None,
        holdout: float = 0.0,
    ) -> None:
        self.settings, self.labels = settings, labels
        self.mode, self.forced_mode = forced_mode or mode, forced_mode
        self.clock, self.digest, self.store = clock, digest, store
        self.prices, self.ledger, self.notices = prices, ledger, notices
        self.blocking, self.asynchronous = IO(clock, True), IO(clock, False)
        self.parser = Parser(digest)
        self.secrets, self.on_request = secrets, on_request
        self.spending, self.holdout = spending, Holdout(holdout, digest) if holdout else None
        self.summary_keys = SummaryKeys(secrets)
        self.fan_out = FanOut(settings.fan_out_wait, store, notices)
        self.forecasts = Forecasts(settings, prices, store)
        self.keep_alive = None
        if settings.keep_alive:
            self.keep_alive = KeepAlive(settings, store, ledger, digest, notices, spending)
        self.on_close: list[Callable[[], object]] = []
        self._dialects = dialects
        self._routes: dict[tuple[str, ...], tuple[Dialect, Route]] = {}

    def route(self, request: SdkRequest, model: Any) -> tuple[Dialect, Route]:
        """Choose a request's dialect and route. Both are kept for the next request."""
        profile = profile_of(model)
        identity = request.api, request.url, request.model, request.account
        known_as = *identity, repr(profile.get("cache"))
        if (found := self._routes.get(known_as)) is None:
            host = urlsplit(request.url).hostname or ""
            endpoint = Endpoint(request.api, request.url, host, request.model, profile)
            dialect: Dialect | None = dialect_for(endpoint, self._dialects)
            if len(self._routes) >= MAX_ROUTES:
                self._routes = {}
        elif (dialect := found[0].successor) is None:
            return found
        assert dialect
        route = Route(
            key=self.digest(repr(identity).encode()),
            rules=dialect.rules,
            prices=partial(self.prices.rates, dialect.price_list, dialect.model),
            provider=dialect.provider,
            model=dialect.model,
            price_list=dialect.price_list,
            keyed=dialect.keyed,
        )
        self._routes[known_as] = dialect, route
        return dialect, route

    async def key_material(self, account: str, io: IO) -> Secret | None:
        """Find what workers share and clients lack: `secret`, the API key or the store's key."""
        if self.secrets:
            return self.secrets[0]
        if is_credential(account):
            return account
        return await io.call(self.store.shared_secret, self.store.ashared_secret)

    def must_repair(self, messages: Sequence[Any]) -> bool:
        """Whether a refusal of this history's thinking could be our doing, in whatever mode."""
        return binds_to_our_changes(messages, self.settings.append_only)

    def close(self) -> None:
        """Stop all work in the background, and forget all text."""
        if self.keep_alive:
            self.keep_alive.close()
        for close in self.on_close:
            close()
        self.forecasts.store.close()
        self.store.close()
