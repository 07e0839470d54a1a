"""Turns the body that an SDK was given into the prompt that is to be planned."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from langcache.appending.appender import Appended, Appender
from langcache.engine.engine import Engine
from langcache.engine.forecasts import is_simulated
from langcache.engine.io import IO
from langcache.engine.requests import SdkRequest
from langcache.engine.stages import ModelCall
from langcache.planning.context import CallContext, Quote, Route
from langcache.planning.lookup import look_up, quote
from langcache.planning.planner import keys_for, keys_for_new_cuts
from langcache.planning.prompt import Prompt
from langcache.providers.base import Dialect, Json
from langcache.records.keys import reply_key


class Prepared(NamedTuple):
    """A request that is ready for its markers."""

    body: Json
    prompt: Prompt
    context: CallContext
    appended: Appended | None = None


class Preparer(NamedTuple):
    """What stays the same across the attempts of one request."""

    engine: Engine
    dialect: Dialect
    route: Route
    account: str
    messages: Sequence[Any]
    """LangChain's, for the records in their replies."""
    io: IO

    async def load(
        self, prompt: Prompt, context: CallContext, lease: bytes | None = None, seconds: float = 0.0
    ) -> bool:
        """Fetch what planning may read from a shared store. False if another worker has `lease`.

        A second trip is needed only to follow cuts that this worker has just learned of.
        """
        store, simulated = self.engine.store, self.engine.forecasts.simulated
        keys, written = (
            keys_for(prompt, context, self.route, store),
            context.original_prompt or prompt,
        )
        simulates = is_simulated(context, self.route.rules)
        others = keys_for(written, context, self.route, simulated) if simulates else []
        first = keys + simulated.stored(others)
        leads = await self.io.call(store.load, store.aload, first, lease, seconds)
        second = keys_for_new_cuts(prompt, keys, store)
        if simulates:
            second += simulated.stored(keys_for_new_cuts(written, others, simulated))
        await self.io.call(store.load, store.aload, second)
        return leads

    async def prepare(self, body: Json, context: CallContext) -> Prepared | None:
        """Parse a body, rearranged if `append_only` is on. `None` if we cannot see its prompt."""
        engine, dialect, route, _, _, io = self
        try:
            prompt = await engine.parser.parse(dialect, route, context.origin, body, io)
        except UnicodeEncodeError:  # a lone surrogate, for the SDK or the provider to judge
            return None
        if prompt is None:
            return None
        if context.origin.held_out:  # it has stock's markers by now
            context = replace(context, mode="observe")
        prepared = Prepared(body, prompt, context)
        if engine.settings.append_only and context.mode == "optimize":
            return await self._appended(prepared)
        return prepared

    async def _appended(self, given: Prepared) -> Prepared:
        engine, store, io = self.engine, self.engine.store, self.io
        body, prompt, context, _ = given
        key = reply_key(await engine.key_material(self.account, io))
        appender = Appender(self.dialect, self.route, body, prompt, context, key)
        if store.shared:
            await io.call(store.load, store.aload, appender.keys())
        now = engine.clock.now()
        choices = appender.choose(self.messages, store.at(now), engine.settings, now)
        appended = appender.write(choices)
        if appended.body is body:
            return given._replace(appended=appended)
        sent = await engine.parser.parse(
            self.dialect, self.route, context.origin, appended.body, io
        )
        assert sent
        context = replace(
            context,
            original_prompt=prompt,
            kept_head=appended.kept_head,
            unwritten_end=any(appended.tail),
        )
        sent = sent.changed(open_turn=True) if appended.tail.text else sent
        return Prepared(appended.body, sent, context, appended)


async def quote_request(
    engine: Engine, request: SdkRequest, call: ModelCall, io: IO
) -> Quote | None:
    """Estimate a request's cost. It raises `CannotWarmError` for an illegal prewarm."""
    dialect, route = engine.route(request, call.model)
    if call.context.kind == "prewarm":
        dialect.warming(request.body)
    preparer = Preparer(engine, dialect, route, request.account, call.messages, io)
    if (prepared := await preparer.prepare(request.body, call.context)) is None:
        return None
    store, (_, prompt, context, _) = engine.store, prepared
    if store.shared:
        await preparer.load(prompt, context)
    now = engine.clock.now()
    lookup = look_up(prompt, context, route, engine.settings, store.at(now), now)
    return quote(lookup, engine.settings)
