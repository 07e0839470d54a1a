"""One contender's workers in front of a fake provider, for benchmarks that compare bills."""

import logging
import random
import tempfile
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from langchain.agents.middleware import ModelRequest
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage
from langchain_core.tools import StructuredTool

from langcache import LangCache
from langcache.testing import Exchange, FakeProvider, Reply

LATENCY_S = 1.0
# The options of each contender's `LangCache`. "stock" and "bare" have none.
OPTIONS = {
    "langcache": {},
    "append_only": {"append_only": True},
    "file": {},
    "observe": {"mode": "observe"},
}
CONTENDERS = ("bare", "stock", *OPTIONS)
# The middleware marks only `BaseTool` objects, so this one stands in for the last tool.
LAST_TOOL = StructuredTool(name="last", description="", args_schema={})


@dataclass
class Request:
    """One call as an application makes it. Tools are in Anthropic's format."""

    messages: list[BaseMessage]
    reply: Reply
    tools: Sequence[dict] = ()
    thread: str | None = None
    node: str | None = None
    structured: bool = False  # the only tool is an output schema
    settings: dict = field(default_factory=dict)
    accepted: list[Exchange] = field(default_factory=list)  # filled in by the deployment


_current: ContextVar[Request] = ContextVar("request")


class Deployment:
    """Workers that share a provider, and with "file" a store. Each call goes to one of them."""

    def __init__(self, spec, contender, workers=1, *, seed=0, in_turn=False, fake=None, **options):
        self._stock_markers = options.pop("beside_stock", contender == "stock")
        shares_file = options.pop("file", contender == "file")
        if contender not in CONTENDERS:
            raise ValueError(f"contender is one of {', '.join(CONTENDERS)}, not {contender!r}.")
        self.fake = fake or FakeProvider(latency=LATENCY_S, keep_bodies=False)
        self.fake.respond = _respond
        self.model = self.fake.chat_model(spec, max_tokens=16_000, max_retries=0)
        self.claude = spec.startswith("anthropic")
        self.caches: list[LangCache] = []  # in order of starting, stopped ones included
        self._contender, self._options, self._count = contender, options, workers
        self._folder = tempfile.TemporaryDirectory() if shares_file else None
        if self._folder:
            options["store"] = f"sqlite:///{self._folder.name}/state.db"
        self._rng, self._in_turn, self._calls = random.Random(seed), in_turn, 0
        self.restart()

    def restart(self) -> None:
        """Replace every worker. Calls that are under way finish on the old ones."""
        if self._contender in OPTIONS:
            options = {"clock": self.fake.clock, **OPTIONS[self._contender], **self._options}
            self.caches += [LangCache(**options) for _ in range(self._count)]

    def close(self) -> None:
        for cache in self.caches:
            cache.close()
        if self._folder:
            self._folder.cleanup()

    async def call(self, request: Request) -> AIMessage:
        messages, tools, settings = request.messages, request.tools, dict(request.settings)
        if self._stock_markers and self.claude and "cache_control" not in settings:
            messages, tools, settings = self._with_stock_markers(messages, tools, settings)
        if request.structured:
            settings |= self._structured_output(request.tools[0])
        model = self.model.bind_tools(tools, **settings) if tools else self.model.bind(**settings)
        metadata = {"thread_id": request.thread, "langgraph_node": request.node}
        config = {"metadata": {key: value for key, value in metadata.items() if value}}
        if self.caches:
            worker = self._calls if self._in_turn else self._rng.randrange(self._count)
            config["callbacks"] = [self.caches[-1 - worker % self._count].handler]
        self._calls += 1
        _current.set(request)
        return await model.ainvoke(messages, config)

    def _with_stock_markers(self, messages, tools, settings):
        system = messages[0] if isinstance(messages[0], SystemMessage) else None
        rest = messages[1:] if system else messages
        request = ModelRequest(
            model=self.model, system_message=system, messages=rest, tools=[LAST_TOOL]
        )
        marked = AnthropicPromptCachingMiddleware().wrap_model_call(request, lambda each: each)
        return (
            [marked.system_message, *rest] if system else rest,
            [*tools[:-1], *({**tool, **marked.tools[0].extras} for tool in tools[-1:])],
            settings | marked.model_settings,
        )

    def _structured_output(self, tool: dict) -> dict:
        """What `with_structured_output(method="function_calling")` binds, apart from its parser."""
        output = {"kwargs": {"method": "function_calling"}, "schema": tool}
        forced = {} if self.claude else {"tool_choice": tool["name"], "parallel_tool_calls": False}
        return {"ls_structured_output_format": output, **forced}


def log_only_faults() -> None:
    """Keep langcache's warnings about misses out of a table, but not its own failures."""
    logging.getLogger("langcache").addFilter(lambda record: "langcache failed" in str(record.msg))


def _respond(exchange: Exchange) -> Reply | None:
    request = _current.get(None)
    if request is None:
        return None
    request.accepted.append(exchange)
    return request.reply
