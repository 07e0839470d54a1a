"""Histories that someone else rewrites."""

import pytest
from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from deepagents.middleware.summarization import SummarizationMiddleware as DeepSummarization
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import HumanMessage, RemoveMessage, SystemMessage
from langgraph.checkpoint.memory import InMemorySaver

from langcache import LangCache
from tests.compaction.helpers import (
    GIST,
    SMALL,
    TASK,
    THREAD,
    chat,
    imported,
    lookup,
    records,
    summaries,
    work,
)
from tests.helpers import SYSTEM, markers, text

SIZES = {"trigger": ("tokens", 9_000), "keep": ("messages", 4), "trim_tokens_to_summarize": None}


@pytest.fixture
def model(fake):
    """Stock summarization keeps thinking that newer models refuse."""
    return fake.chat_model("anthropic:claude-sonnet-5", max_tokens=2048)


def stock(model, **options):
    middleware = [SummarizationMiddleware(model, **SIZES, **options)]
    return create_agent(model, [lookup], system_prompt=SYSTEM.content, middleware=middleware)


def deep(model, **options):
    sizes = SIZES | {"trigger": ("tokens", 15_000)}
    middleware = [DeepSummarization(model, backend=StateBackend(), **sizes, **options)]
    return create_deep_agent(model, [lookup], system_prompt=SYSTEM.content, middleware=middleware)


def repins(fake, cache):
    calls = cache.report().calls
    return [(call, sent) for call, sent in zip(calls, fake.requests, strict=True) if call.repinned]


@pytest.mark.parametrize("config", [None, THREAD])
@pytest.mark.parametrize("build", [stock, deep])
def test_the_handler_alone_repins_after_a_summary(fake, cache, model, build, config):
    work(fake, 20)
    cache.wrap(build(model)).invoke({"messages": TASK}, config)

    written = [call for call in cache.report().calls if call.kind == "summary"]
    assert len(repins(fake, cache)) == len(written) >= 2
    assert not any(call.write_tokens for call in written)
    for call, sent in repins(fake, cache):
        assert call.miss.cause == "compacted" and sent.read_tokens >= 3_000
        assert "messages.0.content.0" in markers(sent.body)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("build", [stock, deep])
@pytest.mark.parametrize("config", [None, THREAD])
async def test_the_summarizer_reads_the_cache(fake, cache, model, build, is_async, config):
    work(fake, 20)
    agent = cache.wrap(build(model, summarizer=cache.summarizer(model=model)))
    task = {"messages": TASK}
    await agent.ainvoke(task, config) if is_async else agent.invoke(task, config)

    assert len(summaries(fake)) >= 2 and GIST.encode() in fake.requests[-1].raw
    assert all(r.input_tokens - r.read_tokens < 200 for r in summaries(fake))
    assert len(cache.report().calls) == len(fake.requests)


def test_the_summarizer_never_extends_another_conversation(fake, cache, model):
    summarizer = cache.summarizer(model=model)
    cache.wrap(model).invoke([HumanMessage("Hello."), HumanMessage("My secret.")])

    assert summarizer.invoke([HumanMessage("Hello.")]) == GIST
    assert b"secret" not in fake.requests[-1].raw


def test_nor_one_that_opens_with_the_very_same_messages(fake, cache, model):
    summarizer, shared = cache.summarizer(model=model), imported(2)[1:-1]
    for n, message in enumerate(shared):
        message.id = f"example {n}"
    chat(cache.wrap(model).invoke, 2, [SystemMessage("A secret."), *shared])

    assert summarizer.invoke(shared) == GIST
    assert b"secret" not in fake.requests[-1].raw


def test_a_deep_agent_can_be_compacted(fake, cache, model):
    work(fake, 12)
    agent = create_deep_agent(model, [lookup], middleware=[cache.middleware(compact=SMALL)])

    assert len(records(agent.invoke({"messages": TASK})["messages"])) == len(summaries(fake)) > 0


def test_removal_repins_and_time_travel_reads_the_old_entry(fake, cache, model):
    agent = create_agent(model, system_prompt=SYSTEM.content, checkpointer=InMemorySaver())
    agent, points = cache.wrap(agent), []
    for turn in range(6):
        state = agent.invoke({"messages": text(1000, turn)}, THREAD)
        points.append(agent.get_state(THREAD).config)

    agent.update_state(THREAD, {"messages": [RemoveMessage(m.id) for m in state["messages"][:8]]})
    agent.invoke({"messages": "After removal."}, THREAD)
    [(call, sent)] = repins(fake, cache)
    assert call.miss.cause == "compacted" and sent.read_tokens == 3_000

    agent.invoke({"messages": "Back then."}, points[2])
    assert fake.requests[-1].read_tokens == fake.requests[2].input_tokens


def test_time_travel_in_another_process_reads_what_is_warm(fake, cache, model):
    history = chat(cache.wrap(model).invoke, 6)

    chat(LangCache(clock=fake.clock).wrap(model).invoke, 1, history[:7], tokens=50)

    assert fake.requests[-1].read_tokens == fake.requests[2].input_tokens


@pytest.mark.parametrize("wraps", [False, True])
def test_a_deep_agents_own_summaries_can_be_turned_off(fake, cache, model, wraps):
    work(fake, 24)
    model.profile = {"max_input_tokens": 20_000}
    ours = [] if wraps else [cache.middleware(compact=SMALL)]
    middleware = [*ours, SummarizationMiddleware(model, trigger=None)]
    agent = create_deep_agent(model, [lookup], middleware=middleware)

    (cache.wrap(agent, compact=SMALL) if wraps else agent).invoke({"messages": TASK})

    assert summaries(fake)
    assert not any(b"Context Extraction" in request.raw for request in fake.requests)
    assert cache.report().cost_usd == pytest.approx(fake.cost_usd)
