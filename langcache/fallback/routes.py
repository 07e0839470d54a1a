"""The models behind a fallback, and what is bound to each."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableBinding
from pydantic import SecretStr

from langcache.engine.requests import profile_of
from langcache.planning.prompt import Digest

Json = dict[str, Any]

STAMP = "langcache_route"
"""In a reply's `response_metadata`: the name of the route that wrote it."""
BOUND = "langcache_bound"
"""The call argument that carries a `Bound`."""

FAMILIES = {
    "ChatAnthropic": "anthropic",
    "ChatBedrock": "bedrock",
    "ChatBedrockConverse": "bedrock_converse",
    "ChatDeepSeek": "deepseek",
    "ChatGoogleGenerativeAI": "google_genai",
    "ChatOpenRouter": "openrouter",
    "ChatQwen": "dashscope",
    "BaseChatOpenAI": "openai",
}
"""The `model_provider` in the replies of each class, which tells their format."""
_ADDRESS = ("api_key", "url", "base", "endpoint", "region_name", "project", "location")


class Target(NamedTuple):
    """A model with the arguments to call it with."""

    model: BaseChatModel
    kwargs: Json

    @classmethod
    def of(cls, runnable: object) -> "Target":
        if isinstance(runnable, BaseChatModel):
            return cls(runnable, {})
        if isinstance(runnable, RunnableBinding):
            model, kwargs = cls.of(runnable.bound)
            return cls(model, {**kwargs, **runnable.kwargs})
        raise TypeError(
            'A route must be a chat model, the result of its bind(), or a "provider:model" string, '
            f"not {type(runnable).__name__}."
        )


class Route:
    def __init__(self, position: int, name: str, given: object, digest: Digest) -> None:
        self.position, self.name, self.given = position, name, given
        self.target = Target.of(given)
        self.model = model = self.target.model
        classes = (cls.__name__ for cls in type(model).__mro__)
        self.family = next((FAMILIES[name] for name in classes if name in FAMILIES), None)
        if getattr(model, "beta_use_converse_api", False):
            self.family = "bedrock_converse"
        self.window: int | None = profile_of(model).get("max_input_tokens")
        # One customer's spent key must not rest the same model for the others.
        address = [
            value.get_secret_value() if isinstance(value, SecretStr) else value
            for field, value in sorted(vars(model).items())
            if field.endswith(_ADDRESS) and isinstance(value, str | SecretStr)
        ]
        self.key = digest(repr((name, address)).encode())


def routes_of(models: Sequence[object], digest: Digest) -> list[Route]:
    routes: list[Route] = []
    seen: Counter[str] = Counter()
    for given in models:
        if isinstance(given, str):
            from langchain.chat_models import init_chat_model

            given = init_chat_model(given)
        model, kwargs = Target.of(given)
        params = model._get_ls_params(**kwargs)
        name = f"{params.get('ls_provider')}:{params.get('ls_model_name') or type(model).__name__}"
        seen[name] += 1
        name += f"#{seen[name]}" if seen[name] > 1 else ""
        routes.append(Route(len(routes), name, given, digest))
    return routes


class Bound:
    """Tools or a schema. Each route binds them in its own way, when it is first needed."""

    def __init__(self, primary: Route, bind: Callable[[Route], object]) -> None:
        self._bind = bind
        self._targets: dict[str, Target] = {}
        self.shown = self.target(primary).kwargs
        """The primary's arguments, which the run carries for tracers and middleware to see."""

    def target(self, route: Route) -> Target:
        if route.name not in self._targets:
            self._targets[route.name] = Target.of(self._bind(route))
        return self._targets[route.name]


def target_for(route: Route, kwargs: Json) -> Target:
    """The route's own arguments, then what was bound, then those of this call."""
    model, own = route.target
    if (bound := kwargs.get(BOUND)) is None:
        return Target(model, own | kwargs)
    model, its = bound.target(route)
    shown = bound.shown
    given = {k: v for k, v in kwargs.items() if k not in shown or shown[k] is not v}
    merged = own | its | given
    del merged[BOUND]
    merged.pop("ls_structured_output_format", None)
    return Target(model, merged)
