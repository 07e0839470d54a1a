"""The stage that sends a call to one of several routes, and tries again where that fails."""

from collections.abc import Sequence

from msgspec.structs import replace

from langcache.engine.engine import Engine
from langcache.engine.stages import FOR_CALLER, E, ModelCall, Next, Response, for_caller
from langcache.errors import AllRoutesFailedError, FailedAttempt
from langcache.fallback.options import Options
from langcache.fallback.policy import retries
from langcache.fallback.policy.retries import Failed, Step
from langcache.fallback.replies import ReplyChecker, answer_as_text, empty_failure, shows_something
from langcache.fallback.routes import ANSWER_TOOL, BOUND, FallbackRoute
from langcache.fallback.selector import RouteSelector
from langcache.planning.context import Quote
from langcache.planning.failures import ErrorKind, Failure
from langcache.providers.failures import classify
from langcache.providers.output_limits import limit_of

SLOWEST_TOKENS_PER_S = 10
"""An answer that is not streamed gets the time to write its limit at this speed."""
_FINAL = (ErrorKind.MALFORMED, ErrorKind.INTERRUPT)


class Router:
    """The stage behind one fallback model."""

    def __init__(self, engine: Engine, routes: Sequence[FallbackRoute], options: Options) -> None:
        self.engine, self.routes, self.options = engine, routes, options

    def __deepcopy__(self, memo: object) -> "Router":
        return self

    def selector(self, call: ModelCall, next: Next) -> RouteSelector:
        """Make one call's view of the routes."""
        return RouteSelector(self.engine, self.routes, self.options, call, next)

    async def send(self, call: ModelCall, next: Next) -> Response:
        """Answer the call from the first route that can."""
        return await RetryState(self, self.selector(call, next), next).run()

    async def quote(self, call: ModelCall, next: Next) -> Quote | None:
        """Price the call on the route that it would try first."""
        selector = self.selector(call, next)
        await selector.recall()
        route = selector.ranked[0]
        if not selector.is_settled():
            route = selector.routes[retries.first_step(await selector.situation()).route]
        return await next.quote(selector.outgoing(route))


class RetryState:
    """One call's attempts: the step that it is on, and the failures so far."""

    def __init__(self, router: Router, selector: RouteSelector, next: Next) -> None:
        self._engine, self._options = router.engine, router.options
        self._selector, self._next, self._now = selector, next, router.engine.clock.now
        self._began = self._now()
        self._failed: list[Failed] = []
        self._errors: list[FailedAttempt] = []
        self._empty: dict[int, Response] = {}
        """Each route's first empty reply, by its position."""
        self._step = Step(selector.ranked[0].name)

    async def run(self) -> Response:
        """Make attempts until one is answered, or none is left to make."""
        selector = self._selector
        await self._start()
        try:
            while (response := await self._attempt()) is None:
                last = self._errors[-1]
                if last.kind not in _FINAL:
                    await selector.quote(selector.routes[last.route])
                    if await self._plan():
                        continue
                if self._empty:  # as `with_fallbacks` would have answered
                    return self._empty[min(self._empty)]
                raise await self._final_error()
            return response
        finally:  # their tracebacks lead back here, and the cycle would keep the prompt in memory
            self._errors.clear()

    async def _start(self) -> None:
        selector = self._selector
        await selector.recall()
        if selector.call.context.kind == "prewarm":  # elsewhere it would be a paid answer
            quoted = [route for route in selector.ranked if await selector.quote(route)]
            selector.ranked = quoted or selector.ranked
            self._step = Step(selector.ranked[0].name)
        if not selector.is_settled():
            await self._plan()

    async def _attempt(self) -> Response | None:
        """Take the current step. `None` means that the route failed, which has been noted."""
        selector = self._selector
        route, sent_at = selector.routes[self._step.route], self._now()
        stamp = selector.stamp(route)
        selector.health.sent(route, sent_at)
        try:
            response = await self._ask(route, ReplyChecker(route, stamp), sent_at)
        except BaseException as error:
            if self._note_error(route, error, sent_at) != ErrorKind.INTERRUPT:
                return None
            self._add_notes(error)
            raise
        if selector.call.context.kind == "call" and (empty := empty_failure(response)):
            failure = self._reclassified(empty[0], Failure(empty[1]))
            if self._empty or failure.kind not in _FINAL:
                self._empty.setdefault(route.position, response)
                self._note_failure(route, empty[0], failure, sent_at)
                return None

        def conclude(error: BaseException | None) -> None:
            if error and not isinstance(error, GeneratorExit):
                self._note_error(route, error, sent_at)
            else:
                selector.health.answered(route)
                selector.remember(stamp, self._home(route), response.after)

        response.on_end(conclude)
        return response

    async def _ask(self, route: FallbackRoute, checker: ReplyChecker, sent_at: float) -> Response:
        """Returns once there is something to show, after which no other route can take over."""
        selector = self._selector
        call = self._limited(route, selector.outgoing(route))
        response = await self._next.send(call)
        try:
            selector.health.heard(route, sent_at)
            response.on_output(checker.see)
            response.on_end(checker.end)
            if call.streams and response.result is None:
                shown = any(map(shows_something, response.pending))
                while not shown and (chunk := await response.read()):
                    shown = shows_something(chunk)
            else:
                result = await response.whole()
                response.stream = None
                response.pending.clear()
                if tool := call.metadata.get(ANSWER_TOOL):
                    answer_as_text(result.generations[0], tool)
                if bound := selector.call.arguments.get(BOUND):
                    bound.check(result.generations[0].message)
        except BaseException as error:
            response.end(error)
            raise
        return response

    async def _plan(self) -> bool:
        """Choose the next step, and wait until it is due. False if none is left."""
        selector, failed = self._selector, self._failed
        while True:  # again if another call has just claimed the probe of the chosen route
            situation = await selector.situation()
            if (step := retries.next_step(situation, failed, self._began)) is None:
                return False
            chosen, again = situation.route(step.route), any(f.route == step.route for f in failed)
            if again or selector.health.claim_probe(selector.routes[step.route], chosen.health):
                self._step = step
                await self._next.io.sleep(step.pause)
                return True

    def _limited(self, route: FallbackRoute, call: ModelCall) -> ModelCall:
        """With the ledger's account of this attempt, and without the SDK's own retries."""
        context, step = call.context, self._step
        left = self._selector.current or (self._failed[0].route if self._failed else None)
        context = replace(
            context,
            reason="; ".join(filter(None, [context.reason, step.reason])) or None,
            switched_from=None if left == route.name else left,
            waited_s=context.waited_s + step.pause,
            max_retries=0,
            timeout=context.timeout or self._timeout(route, call),
            also_load=context.also_load + self._selector.shared_keys,
        )
        return replace(call, context=context)

    def _timeout(self, route: FallbackRoute, call: ModelCall) -> float:
        """An answer that is not streamed is silent for as long as it takes to write."""
        options = self._options
        if self._step.last_resort and options.persists:
            return max(options.answer_timeout, options.stall_s if call.streams else 0)
        arguments = {**call.arguments, "stream": True} if call.streams else call.arguments
        if route.streams(async_api=not self._next.io.blocking, **arguments):
            return options.stall_s
        if not isinstance(most := limit_of(call.model, call.arguments), int):
            return options.answer_timeout
        return min(options.answer_timeout, options.stall_s + most / SLOWEST_TOKENS_PER_S)

    def _home(self, answered: FallbackRoute) -> FallbackRoute:
        """An unknown error is about one request, and so does not move its conversation."""
        first = self._failed[0] if self._failed else None
        if first and first.failure.kind == ErrorKind.UNKNOWN:
            return self._selector.routes[first.route]
        return answered

    def _note_error(self, route: FallbackRoute, error: BaseException, sent_at: float) -> ErrorKind:
        """A fault of ours counts as an interrupt, since it says nothing of the route."""
        if isinstance(error, Exception) and FOR_CALLER in vars(error):
            failure = self._reclassified(error, classify(error, self._now()))
            self._note_failure(route, error, failure, sent_at)
            return failure.kind
        self._selector.health.failed(route, error, Failure(ErrorKind.INTERRUPT), sent_at)
        return ErrorKind.INTERRUPT

    def _note_failure(
        self, route: FallbackRoute, error: Exception, failure: Failure, sent_at: float
    ) -> None:
        self._failed.append(Failed(route.name, failure, self._now(), self._step.final))
        self._errors.append(FailedAttempt(route.name, error, failure.kind))
        self._selector.health.failed(route, error, failure, sent_at)

    def _reclassified(self, error: Exception, failure: Failure) -> Failure:
        """With the kind that the user's `classify` gives it, if any."""
        theirs = self._options.classify
        if theirs is None or failure.kind == ErrorKind.INTERRUPT:
            return failure
        try:
            return failure._replace(kind=ErrorKind(theirs(error) or failure.kind))
        except Exception as mistake:
            message = "classify raised %s, and is ignored. It must return None or one of %s."
            kinds = ", ".join(repr(kind.value) for kind in ErrorKind)
            self._engine.notices.warn(message, message, type(mistake).__name__, kinds)
            return failure

    async def _final_error(self) -> Exception:
        if (last := self._errors[-1]).kind in _FINAL:
            return self._add_notes(last.error)
        routes = self._selector.routes
        window = retries.outgrown_window(await self._selector.situation(), self._failed)
        attempts = sorted(self._errors, key=lambda attempt: routes[attempt.route].position)
        first, kinds = attempts[0].error, {attempt.kind for attempt in attempts}
        # The request is at fault, so the caller, or a compaction, gets the error that it knows.
        if kinds == {ErrorKind.OVERFLOW} or (kinds == {ErrorKind.UNKNOWN} and not window):
            return self._add_notes(first)
        error = for_caller(AllRoutesFailedError(attempts, window))
        error.__cause__ = first
        return error

    def _add_notes(self, error: E) -> E:
        for other in self._errors:
            if other.error is not error:
                error.add_note(f"Also tried: {other}")
        return error
