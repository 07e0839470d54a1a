"""wrap() and middleware() attach the handler, and change nothing else."""

import inspect
from dataclasses import dataclass
from functools import partial

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool
from langchain_core.tracers.context import collect_runs
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from langcache import LangCache
from langcache.testing import Fault, Reply
from tests.helpers import LOOKUP, SYSTEM, markers

PROMPT = [SYSTEM, HumanMessage("Hello")]
THREAD = {"configurable": {"thread_id": "t1"}}


@pytest.fixture
def model(fake):
    return fake.chat_model("anthropic:claude-sonnet-5-5", max_retries=0)


def graph_of(node, **options):
    return (
        StateGraph(MessagesState)
        .add_node("agent", node)
        .add_edge(START, "agent")
        .compile(**options)
    )


def all_marked(fake):
    return fake.requests and all(markers(request.body) for request in fake.requests)


@pytest.mark.parametrize(
    "kind", ["sync", "async", "generator", "async generator", "object", "partial"]
)
async def test_a_wrapped_node_keeps_its_injected_arguments(kind, model, fake, cache):
    @dataclass
    class Context:
        user: str

    def answer(state, config, runtime, store):
        seen = config["configurable"]["thread_id"], runtime.context.user, type(store)
        assert seen == ("t1", "u1", InMemoryStore)
        return {"messages": [model.invoke(state["messages"], {"callbacks": []})]}

    def node(state, config: RunnableConfig, runtime: Runtime, store: BaseStore):
        return answer(state, config, runtime, store)

    async def anode(state, config: RunnableConfig, runtime: Runtime, store: BaseStore):
        return answer(state, config, runtime, store)

    def generator(state, config: RunnableConfig, runtime: Runtime, store: BaseStore):
        yield answer(state, config, runtime, store)

    async def agenerator(state, config: RunnableConfig, runtime: Runtime, store: BaseStore):
        yield answer(state, config, runtime, store)

    class Node:
        async def __call__(self, state, config: RunnableConfig, runtime: Runtime, store: BaseStore):
            return answer(state, config, runtime, store)

    nodes = {"sync": node, "async": anode, "generator": generator, "async generator": agenerator}
    target = (nodes | {"object": Node(), "partial": partial(anode)})[kind]
    wrapped = cache.wrap(target)
    if "generator" in kind:  # LangGraph runs these through its functional API or a RunnableLambda
        assert inspect.isgeneratorfunction(wrapped) == inspect.isgeneratorfunction(target)
        runtime = Runtime(context=Context("u1"))
        steps = wrapped({"messages": PROMPT}, THREAD, runtime, InMemoryStore())
        result = await anext(steps) if "async" in kind else next(steps)
        model.invoke(PROMPT)
        assert not markers(fake.requests.pop().body), "the consumer is outside the node"
    else:
        graph = graph_of(wrapped, store=InMemoryStore())
        result = await graph.ainvoke({"messages": PROMPT}, THREAD, context=Context("u1"))
    assert isinstance(result["messages"][-1], AIMessage)
    assert all_marked(fake)


def test_a_wrapped_graph_interrupts_and_checkpoints_without_markers(model, fake, cache):
    def node(state):
        interrupt("go on?")
        return {"messages": [model.invoke(state["messages"])]}

    plain = graph_of(node, checkpointer=InMemorySaver())
    graph = cache.wrap(plain)
    assert type(graph) is type(plain)
    for turn in range(6):
        new = PROMPT if turn == 0 else [HumanMessage(f"Question {turn}")]
        assert "__interrupt__" in graph.invoke({"messages": new}, THREAD)
        graph.invoke(Command(resume=True), THREAD)
    assert all(
        later.read_tokens == r.input_tokens
        for r, later in zip(fake.requests, fake.requests[1:], strict=False)
    )
    assert not markers([m.model_dump() for m in graph.get_state(THREAD).values["messages"]])
    assert len(cache.report(thread="t1", node="agent").calls) == 6


def test_a_call_with_callbacks_of_its_own_is_still_reached(model, fake, cache):
    def node(state):
        return {
            "messages": [model.invoke(state["messages"], {"callbacks": [BaseCallbackHandler()]})]
        }

    cache.wrap(graph_of(node)).invoke({"messages": PROMPT})
    assert all_marked(fake)
    assert cache.report().calls[0].node == "agent"


@pytest.mark.parametrize("as_chain", [False, True])
def test_wrapping_keeps_the_token_stream_and_the_trace(as_chain, model, fake, cache):
    def tokens_and_runs(wrap):
        inner = wrap(model | StrOutputParser() if as_chain else model)
        graph = graph_of(lambda state: inner.invoke(state["messages"]) and {})
        with collect_runs() as traced:
            chunks = [
                c.content for c, _ in graph.stream({"messages": PROMPT}, stream_mode="messages")
            ]

        def names(run):
            return [run.name, *map(names, run.child_runs)]

        return chunks, names(traced.traced_runs[0])

    cached = tokens_and_runs(cache.wrap)
    assert all_marked(fake)
    assert cached == tokens_and_runs(lambda target: target)
    assert len(cached[0]) > 1


def test_a_wrapped_model_keeps_its_class_and_its_handler(model, fake, cache):
    wrapped = cache.wrap(model)
    assert type(wrapped) is type(model)
    assert not model.callbacks
    wrapped.bind_tools([LOOKUP]).invoke(PROMPT)
    cache.wrap(model.bind_tools([LOOKUP])).invoke(PROMPT)
    cache.wrap(wrapped).invoke(PROMPT, {"callbacks": [cache.handler]})
    assert all_marked(fake)
    assert len(cache.report().calls) == 3


@pytest.mark.parametrize("position", range(3))
def test_the_middlewares_place_in_the_list_does_not_matter(position, model, fake, cache):
    primary = fake.chat_model("openai:gpt-5.6-sol", max_retries=0)
    fake.fail(Fault(500), provider="openai")
    stock = AnthropicPromptCachingMiddleware(unsupported_model_behavior="ignore")
    middleware = [stock, ModelFallbackMiddleware(model)]
    middleware.insert(position, cache.middleware())
    agent = create_agent(primary, system_prompt=SYSTEM.content, middleware=middleware)
    agent.invoke({"messages": [HumanMessage("Hello")]})
    assert set(markers(fake.requests[-1].body)) == {"system.0", "messages.0.content.0"}
    assert [call.error is None for call in cache.report().calls] == [False, True]


def test_an_agent_whose_caller_runs_its_tools_still_ends_at_a_tool_call(model, fake, cache):
    fake.script(Reply(tool_calls=[{"name": "lookup", "args": {}}]))
    agent = create_agent(model, [LOOKUP], middleware=[cache.middleware()])
    assert agent.invoke({"messages": PROMPT})["messages"][-1].tool_calls
    assert agent.nodes.keys() == create_agent(model, [LOOKUP]).nodes.keys()


async def test_the_middleware_covers_a_tools_chain_that_has_its_own_callbacks(model, fake, cache):
    def lookup():
        return (model | StrOutputParser()).invoke(PROMPT, {"callbacks": [BaseCallbackHandler()]})

    fake.script(*[Reply(tool_calls=[{"name": "lookup", "args": {}}]), "Found.", "Done."] * 2)
    tools = [StructuredTool.from_function(lookup, description="Look.")]
    agent = create_agent(model, tools, middleware=[cache.middleware()])
    agent.invoke({"messages": "Hi"}), await agent.ainvoke({"messages": "Hi"})
    assert len(cache.report().calls) == 6


def test_a_wrapped_runnable_keeps_the_handler_on_what_it_makes(model, fake, cache):
    wrapped = cache.wrap(model.with_fallbacks([model])).bind_tools([LOOKUP])
    wrapped.with_retry().invoke(PROMPT, {"metadata": {"thread_id": 7}})
    assert all_marked(fake)
    assert len(cache.report(thread=7).calls) == 1


def test_a_wrapped_tool_is_a_tool(model, fake, cache):
    wrapped = cache.wrap(
        StructuredTool.from_function(lambda: model.invoke(PROMPT), None, "ask", "Ask.")
    )
    assert isinstance(wrapped, StructuredTool)
    wrapped.invoke({}, THREAD)
    assert [call.thread for call in cache.report().calls] == ["t1"]


def test_what_cannot_be_wrapped_is_named(cache):
    with pytest.raises(TypeError, match=r"not StateGraph\. Compile the graph first"):
        cache.wrap(StateGraph(MessagesState))


def test_an_unsupported_model_is_named_once_and_still_counted(cache, warnings):
    usage = {"input_tokens": 7, "output_tokens": 2, "total_tokens": 9}
    replies = iter([AIMessage("hi", usage_metadata=usage)] * 2)
    model = cache.wrap(GenericFakeChatModel(messages=replies))
    assert [model.invoke("x").content for _ in range(2)] == ["hi", "hi"]
    [warning] = warnings()
    assert "cannot reach the requests of GenericFakeChatModel" in warning
    assert [(c.input_tokens, c.cost_usd) for c in cache.report().calls] == [(7, None)] * 2
    assert cache.report().cost_usd is None


def test_a_lost_handler_shows_in_the_report(model, cache):
    model.with_config(callbacks=[cache.handler]).bind_tools([LOOKUP]).invoke(PROMPT)
    assert "handler was lost" in " ".join(str(cache.report()).split())


def test_an_answer_from_langchains_own_cache_costs_nothing(fake, cache, warnings):
    model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5", cache=InMemoryCache()))
    model.invoke(PROMPT), model.invoke(PROMPT)
    assert len(fake.requests) == len(cache.report().calls) == 1
    assert not warnings()


@pytest.mark.parametrize(("mode", "records"), [("observe", 1), ("off", 0)])
def test_the_environment_can_stop_all_changes(mode, records, bare, fake, monkeypatch):
    monkeypatch.setenv("LANGCACHE_MODE", mode)
    cache = LangCache(mode="optimize", clock=fake.clock)
    cache.wrap(bare).invoke(PROMPT), bare.invoke(PROMPT)
    assert fake.requests[0].raw == fake.requests[1].raw
    assert len(cache.report().calls) == records


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "on"}, "'optimize', 'observe', 'off'"),
        ({"ttl": "2h"}, "'auto', '5m', '30m', '1h', '12h', '24h'"),
        ({"keep_alive": "yes"}, "True, False"),
        ({"fan_out_wait": -1}, "0 or more"),
        ({"prices": {"m": {"inptu": 1}}}, "'input', 'output', 'read'"),
        ({"prices": {"m": {"input": float("nan")}}}, "0 or more"),
        ({"store": "memcached://x"}, "redis://"),
        ({"clock": object()}, "now, sleep, asleep and call_at"),
        ({"log": "/no/such/folder/calls.jsonl"}, "Cannot write the call log"),
    ],
)
def test_bad_configuration_raises_at_construction(options, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        LangCache(**options)


async def test_a_bare_model_takes_its_thread_from_configurable(fake, cache):
    model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5"))

    def on(thread, **more):
        return {"configurable": {"thread_id": thread}, **more}

    model.invoke("Hi", on("a"))
    list(model.stream("Hi", on("b")))
    await model.bind(stop=["x"]).ainvoke("Hi", on("c"))
    [_ async for _ in model.astream("Hi", on("d"))]
    model.batch(["Hi"], [on("e")])
    cache.fallback(model, fake.chat_model("openai:gpt-5.6-sol")).invoke("Hi", on("f"))
    model.invoke("Hi", on("outranked", metadata={"thread_id": "g"}))
    model.invoke("Hi")
    assert [call.thread for call in cache.report().calls] == [*"abcdefg", None]
