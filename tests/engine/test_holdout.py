"""A holdout sends a share of conversations as stock caching would."""

import asyncio
import secrets

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_aws.middleware import BedrockPromptCachingMiddleware
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_openai.middleware import OpenAIPromptCachingMiddleware
from langgraph.checkpoint.memory import InMemorySaver

from benchmarks.prefixes import OLDER_ACCOUNT
from langcache import Budget, BudgetExceededError, Compaction, LangCache
from langcache.planning.rules import DAY
from langcache.testing import FakeProvider, Fault, Reply
from tests.compaction import helpers as compaction
from tests.helpers import LOOKUP, MARKED, SYSTEM, converse, markers, text
from tests.providers.routes import ROUTES

CLAUDE = "anthropic:claude-sonnet-5-5"
NEARLY_ALL = 1 - 1e-9
FEATURES = {"keep_alive": True, "append_only": True, "gemini_cache_objects": True}
CALL = Reply(tool_calls=[{"name": "lookup", "args": {}}])


def thread(name, **more):
    return {"metadata": {"thread_id": name, **more}}


def trial(fake, share=0.5, spec=CLAUDE, **options):
    cache = LangCache(holdout=share, clock=fake.clock, **options)
    return cache, cache.wrap(fake.chat_model(spec, max_retries=0))


def groups(cache):
    return [(call.trial_unit, call.held_out) for call in cache.report().calls]


def stock_middleware():
    return [
        AnthropicPromptCachingMiddleware(unsupported_model_behavior="ignore"),
        BedrockPromptCachingMiddleware(unsupported_model_behavior="ignore"),
        OpenAIPromptCachingMiddleware(),
    ]


def run_agent(route, middleware):
    """Three turns with a tool call in each, a clock in the system prompt and a long pause."""
    fake, saver = FakeProvider(assume=OLDER_ACCOUNT), InMemorySaver()
    fake.respond = lambda request: CALL if len(fake.requests) % 2 else "Done."

    def lookup() -> str:
        """Look something up."""
        return text(1500, len(fake.requests))

    model, listed = ROUTES[route].model(fake), middleware(fake)
    for turn, pause in enumerate([10, 400, DAY]):
        prompt = f"{text(5000)}\nThe time is 09:0{turn}."
        agent = create_agent(
            model, [lookup], system_prompt=prompt, middleware=listed, checkpointer=saver
        )
        agent.invoke({"messages": text(50, turn)}, {"configurable": {"thread_id": "t"}})
        fake.clock.advance(pause)
    return fake


@pytest.mark.parametrize("beside_stock", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_held_out_conversation_is_sent_and_billed_as_under_stock(route, beside_stock):
    caches = []

    def ours(fake):
        caches.append(LangCache(holdout=NEARLY_ALL, clock=fake.clock, **FEATURES))
        return [*(stock_middleware() if beside_stock else ()), caches[0].middleware()]

    stock, held = run_agent(route, lambda fake: stock_middleware()), run_agent(route, ours)
    assert [each.raw for each in held.requests] == [each.raw for each in stock.requests]
    assert held.cost_usd == stock.cost_usd
    assert [held_out for _, held_out in groups(caches[0])] == [True] * 6


@pytest.mark.parametrize("style", ["ainvoke", "stream"])
@pytest.mark.parametrize("shape", ["plain", "blocks", "structured", "server tool"])
@pytest.mark.parametrize(
    "spec", ["anthropic:claude-sonnet-4-6", "bedrock_converse:us.anthropic.claude-sonnet-4-6"]
)
async def test_so_are_other_agents_and_styles_of_call(spec, shape, style):
    def lookup() -> str:
        """Look something up."""

    schema = {"title": "answer", "type": "object", "properties": {}, "description": "Answer."}
    blocks = [{"type": "text", "text": text(2000, n)} for n in range(2)]
    search = {"type": "web_search_20250305", "name": "web_search"}
    options = {
        "plain": {},
        "blocks": {"system_prompt": SystemMessage(blocks)},
        "structured": {"tools": [lookup], "response_format": ToolStrategy(schema)},
        "server tool": {"tools": [lookup, *[search] * spec.startswith("anthropic")]},
    }[shape]
    fake = FakeProvider()
    if shape == "structured":
        fake.respond = lambda request: Reply(tool_calls=[{"name": "answer", "args": {}}])
    for listed in stock_middleware(), [LangCache(holdout=NEARLY_ALL).middleware()]:
        agent = create_agent(fake.chat_model(spec), middleware=listed, **options)
        if style == "stream":
            list(agent.stream({"messages": text(50)}, stream_mode="messages"))
        else:
            await agent.ainvoke({"messages": text(50)})
    stock, held = fake.requests
    assert held.raw == stock.raw


def test_a_held_out_conversation_is_compacted_only_when_it_overflows(fake):
    cache, fake.respond = LangCache(holdout=NEARLY_ALL, clock=fake.clock), compaction.respond
    model = cache.wrap(fake.chat_model(CLAUDE), compact=Compaction(8000, 1500, early="auto"))
    history = compaction.chat(model.invoke, 10)
    assert not compaction.summaries(fake)
    fake.fail(Fault(400, message="prompt is too long: 14000 tokens > 12000 maximum"), times=1)
    compaction.chat(model.invoke, 2, history)
    assert (
        len(compaction.summaries(fake)) == 1 and compaction.GIST.encode() in fake.requests[-1].raw
    )
    assert len(set(groups(cache))) == 1 and groups(cache)[0][1]


def test_the_summarizer_gives_a_held_out_conversation_to_its_own_model(fake):
    cache, model = trial(fake, NEARLY_ALL)
    fake.respond = compaction.respond
    summarizer = cache.summarizer(model=fake.chat_model("openai:gpt-5-nano"))
    summarizer.invoke(converse(model, 3)[1:])
    assert fake.requests[-1].provider == "openai" and len(set(groups(cache))) == 1


def test_the_other_group_is_sent_as_without_a_trial():
    def run(**options):
        return run_agent("anthropic", lambda f: [LangCache(clock=f.clock, **options).middleware()])

    assert [r.raw for r in run(holdout=1e-9).requests] == [r.raw for r in run().requests]


@pytest.mark.parametrize("own", ["message", "tool", "argument", "model"])
def test_the_applications_own_markers_pass_and_get_no_others(fake, own):
    options = {"model_kwargs": MARKED} if own == "model" else {}
    tool = {"name": "lookup", "description": "Look.", "input_schema": {"type": "object"}}
    bare = fake.chat_model(CLAUDE, **options).bind(
        tools=[tool | MARKED if own == "tool" else tool], **MARKED if own == "argument" else {}
    )
    block = {"type": "text", "text": text(100)} | (MARKED if own == "message" else {})
    for model in bare, LangCache(holdout=NEARLY_ALL).wrap(bare):
        model.invoke([SYSTEM, HumanMessage([block])])
    assert fake.requests[1].raw == fake.requests[0].raw and markers(fake.requests[0].body)


def test_stock_markers_that_an_endpoint_refuses_do_not_fail_the_call(fake):
    _, model = trial(fake, NEARLY_ALL)
    fake.fail(Fault(refuses="cache_control"))
    model.invoke([SYSTEM, HumanMessage(text(50))])
    assert [bool(markers(each.body)) for each in fake.requests] == [True, False]


def test_workers_agree_on_the_groups_whatever_their_secrets(fake):
    workers = [trial(fake, 0.2, secret=each) for each in (None, None, secrets.token_hex(32))]
    for _, model in workers:
        for n in range(100):
            model.invoke("Hi", thread(n)), model.invoke(f"Where is my order {n}?")
    one, two, keyed = (groups(cache) for cache, _ in workers)
    assert one == two and len(dict(one)) == 200
    assert [held for _, held in keyed] == [held for _, held in one]
    assert dict(keyed).keys().isdisjoint(dict(one)), "no guess at an opening can be tested"
    assert 25 <= sum(held for _, held in one) <= 55


@pytest.mark.parametrize("config", [None, thread("t")])
@pytest.mark.parametrize("metadata", [None, {}, {"the application's": "own"}])
def test_a_conversation_stays_in_its_group_on_any_worker(fake, config, metadata):
    history, seen = [HumanMessage(text(50))], set()
    for turn in range(4):
        cache, model = trial(fake)
        reply = model.invoke([SystemMessage(f"It is {turn}."), *history], config)
        stored = reply if metadata is None else AIMessage(reply.text, response_metadata=metadata)
        history += [stored, HumanMessage("Go on.")]
        seen |= {*groups(cache)}
    assert len(seen) == 1 and None not in seen.pop()


def test_a_marker_on_the_opening_does_not_change_its_group(fake):
    cache, model = trial(fake)
    image = {"type": "image", "source": {"type": "url", "url": "https://example.test/a.png"}}
    block = {"type": "text", "text": text(50)}
    for content in block["text"], [block | MARKED], [block, image], [block, image | MARKED]:
        model.invoke([HumanMessage(content)])
    plain, marked, with_image, with_marked_image = groups(cache)
    assert plain == marked != with_image == with_marked_image


def test_tenants_threads_are_told_apart(fake):
    cache, model = trial(fake)
    for tenant in "ab":
        model.invoke("Hi", thread("t", langcache_tenant=tenant))
    assert len(dict(groups(cache))) == 2


@pytest.mark.parametrize("examples", [[], [AIMessage("In the post."), HumanMessage("And this?")]])
def test_conversations_that_open_alike_are_not_counted_as_one(fake, examples):
    cache, model = trial(fake)
    for number in range(5):
        model.invoke([SYSTEM, HumanMessage("Where is my order?"), *examples])
        history = [SYSTEM, HumanMessage(text(20, number))]
        model.invoke([*history, model.invoke(history), HumanMessage("And?")])

    report = cache.report()
    groups = report.trial.held_out, report.trial.others
    own = sum(call.cost_usd for at, call in enumerate(report.calls) if at % 3)
    assert sum(group.conversations for group in groups) == 5
    assert sum(count * (usd or 0) for count, usd in groups) == pytest.approx(own)
    assert "without a thread_id" in " ".join(str(report).split())


def test_a_greeting_or_another_mode_is_outside(fake):
    cache, model = trial(fake, NEARLY_ALL)
    reply = model.invoke([SYSTEM, HumanMessage("Hello")])
    model.invoke("Hi", thread("t", langcache_mode="observe"))
    assert groups(cache) == [(None, None)] * 2 and "langcache_trial" not in reply.response_metadata
    assert cache.report().trial.needed, "the report shows the trial before anyone has joined it"


@pytest.mark.older_account
@pytest.mark.parametrize("earlier_share", [0, 0.1])
def test_a_conversation_under_way_stays_outside_even_when_trimmed(fake, earlier_share):
    history = converse(trial(fake, earlier_share)[1], 1, config=thread("t"))
    cache, model = trial(fake, NEARLY_ALL)
    history.append(model.invoke("A sub-agent's task", thread("t")))
    converse(model, 2, history, config=thread("t"))
    converse(model, 1, [SYSTEM, *history[-2:]], config=thread("t"))
    assert groups(cache)[1:] == [(None, None)] * 3


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_every_routes_replies_tell_whether_they_began_in_the_trial(fake, route, streams):
    cache, bare = LangCache(holdout=0.5, clock=fake.clock), ROUTES[route].model(fake)
    model = cache.wrap(bare)
    for first, takes_part in (bare, False), (model, True):
        chunks = list(first.stream("Hi", thread("t"))) if streams else []
        reply = sum(chunks[1:], chunks[0]) if streams else first.invoke("Hi", thread("t"))
        stored = AIMessage("Hello.", response_metadata=reply.response_metadata)
        model.invoke(["Hi", stored, "Go on."], thread("t"))
        assert bool(groups(cache)[-1][0]) == takes_part


async def test_a_trimmed_thread_its_streams_and_its_sub_agents_are_one_unit(fake):
    cache, model = trial(fake, spec="openai:gpt-5.6-sol")
    history = [HumanMessage("An example"), AIMessage("Its answer"), HumanMessage("Hi")]
    for _ in range(3):
        chunks = [chunk async for chunk in model.astream(history, thread("t"))]
        history = [history[-1], sum(chunks[1:], chunks[0]), HumanMessage("Go on.")]
        await model.ainvoke([SYSTEM, HumanMessage("A task")], thread("t", langgraph_node="sub"))
    assert len(set(groups(cache))) == 1 and groups(cache)[0][0]
    assert history[1].response_metadata["langcache_trial"] == "0.5"


def test_pings_and_prewarms_count_for_their_conversation_and_none_is_held_out(fake):
    cache, model = trial(fake, keep_alive=True)
    fake.respond = lambda request: CALL
    for n in range(6):
        cache.prewarm(fake.chat_model(CLAUDE), [SYSTEM], metadata={"thread_id": n})
        model.bind_tools([LOOKUP]).invoke([SYSTEM, HumanMessage(text(20_000, n))], thread(n))
    fake.clock.advance(DAY)
    calls = cache.report().calls
    assert {(call.held_out, call.kind) for call in calls} == {
        (True, "call"),
        *((False, kind) for kind in ("call", "ping", "prewarm")),
    }
    assert len({(call.thread, call.trial_unit) for call in calls}) == 6


async def test_held_out_calls_wait_for_no_write():
    fake = FakeProvider(latency=2)
    cache, model = trial(fake, NEARLY_ALL)
    await asyncio.gather(*(model.ainvoke([SYSTEM, "Hi"], thread(n)) for n in range(8)))
    assert [(call.waited_s, call.read_tokens) for call in cache.report().calls] == [(0, 0)] * 8


def test_held_out_calls_teach_the_call_site_nothing(fake):
    cache, model = trial(fake)
    for n in range(12):
        converse(model, 2, config=thread(n))
    sites = {(call.held_out, call.site) for call in cache.report().calls}
    assert len(sites) == len({site for _, site in sites}) == 2


def test_a_held_out_stream_reports_its_usage_and_keeps_tenants_apart(fake):
    cache = LangCache(holdout=NEARLY_ALL, clock=fake.clock)
    model = cache.wrap(ROUTES["openai-chat"].model(fake, stream_usage=False))
    list(model.stream([SYSTEM, "Hi"], thread("t", langcache_tenant="acme")))
    assert cache.report().calls[0].cost_usd == pytest.approx(fake.cost_usd)
    assert {*fake.requests[0].body} == {
        *("model", "messages", "stream", "stream_options", "prompt_cache_key")
    }


def test_a_held_out_call_keeps_repair(fake):
    cache, model = trial(fake, NEARLY_ALL)
    fake.respond = lambda request: Reply("Yes.", thinking="Hm.")
    history = converse(model, 1)
    converse(model, 1, [SystemMessage("Changed."), *history[1:]])
    assert fake.refusals and cache.report().calls[-1].repaired
    assert all(held_out for _, held_out in groups(cache))


def test_a_held_out_call_keeps_fallback_and_budgets(fake):
    cache = LangCache(holdout=NEARLY_ALL, budgets=[Budget(0.1)], clock=fake.clock)
    model = cache.fallback(ROUTES["openai-chat"].model(fake), fake.chat_model(CLAUDE))
    fake.fail(Fault(503), provider="openai")
    converse(model, 2)
    assert set(markers(fake.requests[-1].body)) == {"", "system.0"}
    assert not markers(fake.requests[0].body) and len(set(groups(cache))) == 1
    with pytest.raises(BudgetExceededError):
        converse(model, 100)


@pytest.mark.parametrize("share", [-0.1, 1, 10, True, "0.1", None, float("nan")])
def test_a_bad_share_is_named(share):
    with pytest.raises(ValueError, match="holdout must be a share"):
        LangCache(holdout=share)
