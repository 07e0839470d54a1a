"""The models behind a fallback, and what is bound to each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from langcache.engine.requests import profile_of
from langcache.engine.stages import for_caller
from langcache.providers.base import Json, without
from langcache.providers.capabilities import ALWAYS_PARALLEL, takes_response_format
from langcache.providers.model_classes import family_of
from langcache.warn_once import WarnOnce

BOUND = "langcache_bound"
"""The call argument that carries a `Bound`."""
SELECTED = "langcache_selected"
"""The call argument that puts the selected route into the key of LangChain's response cache."""
ANSWER_TOOL = "langcache_answer_tool"
"""Among a route's arguments: the tool that stands in for native structured output."""
TRACED = "ls_structured_output_format"
"""An argument for tracers, which no model takes."""
PARALLEL = "parallel_tool_calls"


class Target(NamedTuple):
    """A model with the arguments to call it with."""

    model: BaseChatModel
    arguments: Json


@dataclass(frozen=True, eq=False)
class FallbackRoute:
    """One of the models that a fallback may call."""

    position: int
    name: str
    key: bytes
    """Stands for its model, address and credential, which is what can be healthy or not."""
    given: Any
    target: Target
    needs_finish_signal: bool
    streams: Callable[..., bool]
    """Whether it answers as a stream, given `async_api` and a call's arguments."""

    @property
    def model(self) -> BaseChatModel:
        return self.target.model

    @cached_property
    def family(self) -> str | None:
        return family_of(self.model)

    @cached_property
    def profile(self) -> Mapping[str, Any]:
        return profile_of(self.model)


class Bound:
    """Tools or a schema. Each route binds them in its own way, when it is first needed."""

    def __init__(
        self,
        primary: FallbackRoute,
        bind: Callable[[FallbackRoute], Target],
        *,
        forces_tool: bool = False,
        parse: Callable[[BaseMessage], object] | None = None,
    ) -> None:
        self._bind, self.forces_tool, self._parse = bind, forces_tool, parse
        self._targets = {primary.name: bind(primary)}
        self.shown = self._targets[primary.name].arguments
        """The primary's arguments, which the run carries for tracers and middleware to see."""

    def target(self, route: FallbackRoute) -> Target:
        """Give a route's model and arguments, once it has bound these tools or this schema."""
        if route.name not in self._targets:
            with raising_to_caller():  # the route's own error, as if it had refused the call
                self._targets[route.name] = self._bind(route)
        return self._targets[route.name]

    def check(self, reply: BaseMessage) -> None:
        """Raise if a reply does not parse, which fails an attempt as in `with_fallbacks`."""
        if self._parse:
            with raising_to_caller():
                self._parse(reply)


@contextmanager
def raising_to_caller() -> Iterator[None]:
    """Mark errors as the caller's, around code of the user's or a route's."""
    try:
        yield
    except Exception as error:
        for_caller(error)
        raise


def target_for(route: FallbackRoute, arguments: Mapping[str, Any]) -> Target:
    """Merge a route's own arguments, then what was bound, then those of this call."""
    (model, own), given = route.target, without(dict(arguments), BOUND, SELECTED)
    if (bound := arguments.get(BOUND)) is None:
        return Target(model, own | given)
    (model, its), shown = bound.target(route), bound.shown
    given = {k: v for k, v in given.items() if k not in shown or shown[k] is not v}
    return Target(model, without(own | its | given, TRACED))


def is_forced(tool_choice: object) -> bool:
    """Whether a `tool_choice` makes the model call a tool."""
    free = ("auto", "none", {"type": "auto"}, {"type": "none"})
    return bool(tool_choice) and tool_choice not in free


def bind_tools(
    route: FallbackRoute,
    primary: FallbackRoute,
    tools: Sequence[Any],
    options: Json,
    notices: WarnOnce,
) -> object:
    """Bind options that were chosen for the primary, as nearly as this route can take them."""
    if PARALLEL in options and route.family in ALWAYS_PARALLEL:
        if options[PARALLEL] is False:
            message = "%s cannot be held to one tool call at a time."
            notices.warn((PARALLEL, route.name), message, route.name)
        options = without(options, PARALLEL)
    if route is primary:
        return route.model.bind_tools(tools, **options)
    wanted, added = options.get("response_format"), {}
    if schema := isinstance(wanted, dict) and wanted.get("json_schema"):
        if route.family != primary.family:  # an agent adds it for OpenAI's sake
            options = without(options, "strict")
        if not takes_response_format(route.model, primary.model, bool(tools)):
            about = "Give your final answer by calling this tool."
            answer = {"name": schema["name"], "description": about, "parameters": schema["schema"]}
            tools, added = [*tools, answer], {ANSWER_TOOL: schema["name"]}
            options = without(options, "response_format", "strict") | {"tool_choice": "any"}
    if is_forced(options.get("tool_choice")) and route.profile.get("tool_choice") is False:
        message = "%s cannot be made to call a tool, so it is left to choose."
        notices.warn(("tool_choice", route.name), message, route.name)
        options = without(options, "tool_choice")
    return route.model.bind_tools(tools, **options).bind(**added)
