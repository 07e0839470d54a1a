"""Where markers go, by the bytes sent and the fake provider's bill."""

import random

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from benchmarks import prefixes, workloads
from langcache import LangCache, build_prompt
from langcache.providers.claude import always_thinks, claude_rules
from langcache.testing import Fault, Reply
from tests.helpers import LOOKUP, SYSTEM, causes, converse, markers, text, tool_round

SHORT, LONG = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def marked(words, marker=SHORT):
    return [{"type": "text", "text": words, "cache_control": marker}]


def test_tools_system_and_the_last_turn_are_marked(claude, fake):
    converse(claude.bind_tools([LOOKUP]), 3)
    assert set(markers(fake.requests[-1].body)) == {"tools.0", "system.0", "messages.4.content.0"}


def test_the_head_is_shared_between_conversations(bare, fake, cache):
    for opening in "One", "Two":
        cache.wrap(bare).invoke([SYSTEM, HumanMessage(opening)])
    assert fake.requests[1].read_tokens >= 3000


@pytest.mark.parametrize("restarted", [False, True])
def test_a_long_step_is_bridged_to_the_previous_write(restarted, bare, fake, cache):
    history = [SYSTEM, HumanMessage(text(2000))]
    cache.wrap(bare).bind_tools([LOOKUP]).invoke(history)
    history += tool_round(0, 20, calls=30)
    later = LangCache(clock=fake.clock) if restarted else cache
    later.wrap(bare).bind_tools([LOOKUP]).invoke(history)
    assert fake.requests[1].read_tokens >= fake.requests[0].input_tokens - 8


def test_a_request_that_adds_to_the_last_without_a_reply_reads_it(bare, fake, cache):
    history = [SYSTEM, HumanMessage("Go"), *tool_round(0)]
    cache.wrap(bare).invoke(history)
    cache.wrap(bare).invoke([*history, HumanMessage("Hurry.")])
    assert fake.requests[1].read_tokens == fake.requests[0].input_tokens


def test_an_entry_is_found_after_many_turns_elsewhere(claude, fake, cache):
    history = converse(claude, 2)
    converse(cache.wrap(fake.chat_model("openai:gpt-5.6-sol")), 30, history, tokens=20)
    converse(claude, 1, history)
    assert fake.requests[-1].read_tokens == fake.requests[1].input_tokens


def test_the_users_markers_stay_within_the_budget(claude, fake):
    history = [SYSTEM]
    for turn in range(6):
        history += [HumanMessage(marked(text(300, turn))), AIMessage("Yes.")]
    claude.invoke([*history, HumanMessage("Go on.")])
    kept = {f"messages.{index}.content.0" for index in (8, 10, 12)}
    assert set(markers(fake.requests[0].body)) == {"system.0", *kept}


def test_no_token_gets_a_shorter_ttl_than_the_user_chose(claude, fake):
    history = [SystemMessage(marked(SYSTEM.content)), HumanMessage(marked(text(600), LONG))]
    claude.invoke([*history, AIMessage("Yes."), HumanMessage("Go on.")])
    expected = {"system.0": LONG, "messages.0.content.0": LONG, "messages.2.content.0": SHORT}
    assert markers(fake.requests[0].body).items() >= expected.items()
    claude.invoke([SYSTEM, HumanMessage("Hello")], cache_control=LONG)
    assert markers(fake.requests[1].body) == {"system.0": LONG, "messages.0.content.0": LONG}


@pytest.mark.parametrize(
    ("ttl", "spec", "options", "expected"),
    [
        ("1h", "anthropic:claude-sonnet-5-5", {}, "1h"),
        ("24h", "anthropic:claude-sonnet-5-5", {}, "1h"),
        ("auto", "openai:gpt-5.6-sol", {}, None),
        ("1h", "openai:gpt-5.6-sol", {}, None),
        ("12h", "openai:gpt-5.6-sol", {}, "12h"),
        ("12h", "openai:gpt-5.6-sol", {"use_responses_api": False}, None),
    ],
)
def test_a_fixed_ttl_is_the_longest_on_offer_within_it(ttl, spec, options, expected, fake):
    cache = LangCache(ttl=ttl, clock=fake.clock)
    list(cache.wrap(fake.chat_model(spec, **options)).stream([SYSTEM, HumanMessage("Hello")]))
    assert {marker.get("ttl") for marker in markers(fake.requests[0].body).values()} == {expected}
    assert cache.report().cost_usd == pytest.approx(fake.cost_usd)


@pytest.mark.parametrize(("ttl", "retention"), [("auto", None), ("24h", "24h")])
def test_before_gpt_5_6_there_is_a_key_and_no_marker(ttl, retention, fake):
    converse(LangCache(ttl=ttl, clock=fake.clock).wrap(fake.chat_model("openai:gpt-5.2")), 3)
    assert len({request.body["prompt_cache_key"] for request in fake.requests}) == 1
    assert fake.requests[0].body.get("prompt_cache_retention") == retention
    assert not markers([request.body for request in fake.requests])


def test_keys_spread_busy_traffic_and_keep_conversations_together(fake, cache):
    model = cache.wrap(fake.chat_model("openai:gpt-5.2"))
    histories = [[SYSTEM, HumanMessage(text(100, n))] for n in range(40)]
    for _ in range(12):
        for history in histories:
            converse(model, 1, history, tokens=10, between=lambda: fake.clock.advance(0.5))
    keys = [request.body["prompt_cache_key"] for request in fake.requests]
    assert max(map(keys[-120:].count, keys)) <= 24, "requests under one key in the last minute"
    assert len(set(keys)) <= 14
    assert sum(key != later for key, later in zip(keys, keys[40:], strict=False)) <= 40


def test_tenants_share_no_key_and_nothing_learned(fake, cache):
    model = cache.wrap(fake.chat_model("openai:gpt-5.6-sol"))
    for tenant in "acme", "acme", "globex":
        model.invoke([SYSTEM, HumanMessage("Hi")], {"metadata": {"langcache_tenant": tenant}})
    assert [bool(request.read_tokens) for request in fake.requests] == [False, True, False]
    assert b"acme" not in fake.requests[0].raw
    assert len({call.site for call in cache.report().calls}) == 2


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ("anthropic:claude-sonnet-5", "cache_control"),
        ("openai:gpt-5.6-sol", "prompt_cache_breakpoint"),
        ("openai:gpt-5.2", "prompt_cache_key"),
    ],
)
@pytest.mark.parametrize("streams", [False, True])
async def test_a_refused_field_is_left_out_for_an_hour(spec, field, streams, fake, cache, warnings):
    fake.fail(Fault(refuses=field))
    model = cache.wrap(fake.chat_model(spec, streaming=streams))
    await model.ainvoke([SYSTEM, HumanMessage("Hello")])
    converse(model, 2, between=lambda: fake.clock.advance(1801))
    converse(model, 1)
    assert [request.status for request in fake.requests] == [400, 200, 200, 200, 400, 200]
    assert len(cache.report().calls) == 6
    assert cache.report().cost_usd == pytest.approx(fake.cost_usd)
    assert sum(f"refused {field}" in warning for warning in warnings()) == 1


def test_another_refusal_is_raised_once_the_callers_own_request_has_had_it(claude, fake, cache):
    with pytest.raises(Exception, match="tool_use_id"):
        claude.invoke([HumanMessage("Hello"), ToolMessage("stray", tool_call_id="x")])
    assert [bool(markers(request.body)) for request in fake.requests] == [True, False]
    assert [(c.error, c.cost_usd) for c in cache.report().calls] == [("BadRequestError", 0)] * 2


@pytest.mark.parametrize(
    "broken",
    ["sender.plan_request", "parser.label_of", "sender.apply_plan", "fan_out.waiting.savings"],
)
def test_a_fault_of_ours_sends_the_original_request(broken, fake, cache, monkeypatch, warnings):
    def fail(*args, **kwargs):
        raise ValueError("secret prompt text")

    monkeypatch.setattr(f"langcache.engine.{broken}", fail)
    model, prompt = fake.chat_model("anthropic:claude-sonnet-5-5"), [SYSTEM, HumanMessage("Hi")]
    for each in cache.wrap(model), cache.wrap(model), model:
        each.invoke(prompt + tool_round(0))
    assert len({request.raw for request in fake.requests}) == 1
    [warning] = warnings()
    assert "secret" not in warning
    assert len(cache.report().calls) == 2


GOALS = {
    "document template": 6.5,
    "one-off documents": 1.15,
    "trailing note": 8,
    "timestamp": 4,
    "shuffled tools": 8,
    "fan-out": 7,
    "chat": 0.99,
    "tool loop": 0.99,
}


@pytest.mark.parametrize("spec", [prefixes.CLAUDE, prefixes.GPT])
@pytest.mark.parametrize("name", GOALS)
def test_each_workload_meets_its_goal_against_stock(name, spec):
    def workload():
        return [(workloads.LEAKING | workloads.HEALTHY)[name](random.Random(7), 0.9)]

    stock, ours = (prefixes.bill(spec, who, workload) for who in ("stock", "langcache"))
    assert stock / ours >= GOALS[name]


def test_each_document_in_a_template_is_read_from_its_third_question_on(claude, fake):
    for document in range(3):
        for asked in "Who?", "When?", "Why?":
            claude.invoke(f"{text(3000, document)}\nQuestion: {asked}")
    assert [r.read_tokens >= 3000 for r in fake.requests[3:]] == [False, False, True] * 2


def test_a_site_whose_calls_go_on_is_sent_as_written(claude, fake):
    histories = [[SystemMessage(f"{SYSTEM.content}\nThe user is {name}.")] for name in "ABC"]
    converse(claude, 1, histories[0])
    for _ in range(3):
        for history in histories:
            converse(claude, 1, history)
    requests = fake.requests[1:]
    assert {len(request.body["system"]) for request in requests} == {1}
    for request, later in zip(requests, requests[3:], strict=False):
        assert later.read_tokens == request.input_tokens


def test_arguments_return_to_their_order_but_a_schema_does_not(bare, fake, cache):
    model = cache.wrap(bare)
    arguments = {"query": "x", "filter": {"b": 1, "a": [{"z": True, "y": None}]}}
    reordered = {"filter": {"a": [{"y": None, "z": True}], "b": 1}, "query": "x"}
    for args, more in (arguments, []), (reordered, tool_round(1)):
        call = AIMessage("", tool_calls=[{"name": "lookup", "args": args, "id": "c"}])
        result = ToolMessage(text(500), tool_call_id="c")
        model.invoke([SYSTEM, HumanMessage("Go"), call, result, *more])
    assert fake.requests[1].read_tokens >= fake.requests[0].input_tokens - 8

    for names in "ab", "ba":
        properties = dict.fromkeys(names, {"type": "string"})  # noqa: RUF024
        schema = LOOKUP | {"parameters": {"type": "object", "properties": properties}}
        model.bind_tools([schema]).invoke("Go")
        assert f'"properties":{{"{names[0]}"'.encode() in fake.requests[-1].raw


def test_an_edit_in_place_is_sent_and_seen(claude, fake, cache):
    history = [SYSTEM, HumanMessage("Go"), *tool_round(0)]
    claude.invoke(history)
    history[2].tool_calls[0]["args"]["page"] = True  # equal to 1 in Python, but not on the wire
    claude.invoke(history + tool_round(1))
    assert b'"page":true' in fake.requests[1].raw
    assert causes(cache)[-1] == "history_changed"


def test_dividing_and_reordering_can_be_turned_off(fake):
    cache = LangCache(divide=False, reorder=False, clock=fake.clock)
    model, tools = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5")), ["a", "b"]
    for turn in range(3):
        tools.reverse()
        bound = model.bind_tools([LOOKUP | {"name": name} for name in tools])
        bound.invoke(f"{SYSTEM.content}\nQuestion {turn}")
        assert [tool["name"] for tool in fake.requests[-1].body["tools"]] == tools
        assert fake.requests[-1].raw.count(b'"text":') <= 1


@pytest.mark.older_account
def test_placement_recovers_when_the_traffic_changes(claude, fake):
    history = [SYSTEM]
    for turn in range(16):
        note = f"\nThe time is 09:{turn:02}." if turn < 10 else ""
        history[0] = SystemMessage(SYSTEM.content + note)
        converse(claude, 1, history)
    assert fake.requests[9].write_tokens == 0
    assert fake.requests[13].read_tokens == fake.requests[12].input_tokens


@pytest.mark.older_account
def test_agents_that_take_turns_on_one_history_keep_their_own_entries(claude, fake, warnings):
    history = [SYSTEM]
    for turn in range(12):
        history[0] = SystemMessage(text(2000, turn % 3))
        converse(claude, 1, history)
    for request, later in zip(fake.requests[3:], fake.requests[6:], strict=False):
        assert later.read_tokens == request.input_tokens


@pytest.mark.parametrize("own", ["system", "greeting"])
def test_a_burst_of_conversations_without_thread_ids_is_not_taken_for_one_offs(own, claude, fake):
    heads = [SystemMessage([SYSTEM.content[:400] + text(2000, n)]) for n in range(40)]
    histories = [[head if own == "system" else SYSTEM] for head in heads]
    for turn in range(2):
        for n, history in enumerate(histories):
            history.append(HumanMessage(text(50, f"{turn} {n}")))
            history.append(claude.invoke(history))
    for request, later in zip(fake.requests, fake.requests[40:], strict=False):
        assert later.read_tokens >= request.input_tokens - (50 if own == "system" else 0)


def test_prompts_that_are_each_one_of_a_kind_learn_their_pauses_together(claude, fake, warnings):
    for user in range(30):
        converse(
            claude, 3, [SystemMessage(text(3000, user))], between=lambda: fake.clock.advance(600)
        )
    late = fake.requests[-30:]
    assert sum(r.input_units for r in late) < 1.25 * sum(r.input_tokens for r in late)
    assert len(warnings()) <= 4


def test_a_first_request_that_another_node_builds_on_stays_written(claude, fake):
    for run in range(15):
        prompt = [SYSTEM, HumanMessage(text(4000, run))]
        draft = claude.invoke(prompt, {"metadata": {"langgraph_node": "draft"}})
        claude.invoke([*prompt, draft, "Check it."], {"metadata": {"langgraph_node": "critic"}})
    assert fake.requests[-1].read_tokens == fake.requests[-2].input_tokens


def test_workers_that_share_nothing_send_a_conversation_in_one_form(fake):
    model = fake.chat_model("anthropic:claude-sonnet-5-5")
    workers = [LangCache(clock=fake.clock).wrap(model) for _ in range(2)]
    for user in range(4):
        history = [SYSTEM]
        for turn in range(5):
            history.append(HumanMessage(f"{text(400)}\n{text(200, 10 * user + turn + 1)}"))
            history.append(
                workers[(user + turn) % 2].invoke(history, {"metadata": {"thread_id": user}})
            )
            assert not turn or fake.requests[-1].read_tokens == fake.requests[-2].input_tokens


def test_a_follow_up_with_bound_thinking_survives_a_restart(fake, cache):
    model = fake.chat_model("anthropic:claude-opus-5-5", max_retries=0)
    for minute in range(3):
        history = converse(cache.wrap(model), 1, [SystemMessage(f"{SYSTEM.content}\n09:0{minute}")])
    converse(LangCache(clock=fake.clock).wrap(model), 1, history)
    assert not fake.refusals


def test_steady_long_pauses_buy_the_hour(claude, fake):
    converse(claude, 20, between=lambda: fake.clock.advance(420))
    assert all(request.read_tokens for request in fake.requests[14:])


def test_the_hour_is_bought_even_when_others_keep_the_head_warm(claude, fake):
    history = converse(claude, 12, tokens=2000)

    def pause():
        for n in range(4):
            fake.clock.advance(105)
            fake.script(Reply("Hello"))
            claude.invoke([SYSTEM, HumanMessage(f"Hello {n} at {fake.clock.now()}")])

    converse(claude, 110, history, tokens=20, between=pause)
    assert [request.read_tokens > 24_000 for request in fake.requests[-10::5]] == [True] * 2


def test_a_shared_head_that_returns_late_buys_the_hour(claude, fake):
    for asked in range(10):
        claude.invoke([SYSTEM, HumanMessage(f"Question {asked}")])
        fake.clock.advance(420)
    assert all(request.read_tokens for request in fake.requests[6:])


def test_the_expected_cost_prices_each_marker_at_its_own_ttl(claude, fake, cache):
    for asked in range(2):
        claude.invoke([SYSTEM, HumanMessage(text(600, asked))])
        fake.clock.advance(900)
    call = cache.report().calls[-1]
    assert fake.requests[-1].long_write_tokens
    assert call.expected_input_cost_usd == pytest.approx(call.input_cost_usd, rel=0.01)


@pytest.mark.parametrize("quiet", [1, 2])
def test_an_application_that_drops_thinking_as_it_edits_goes_on_alone(quiet, bare, fake, cache):
    history = converse(cache.wrap(bare), quiet, [SystemMessage(f"{SYSTEM.content}\nStep 0")])
    for step in 1, 2, 3:
        plain = [AIMessage(each.text) if each.type == "ai" else each for each in history[1:]]
        history = converse(
            cache.wrap(bare), 1, [SystemMessage(f"{SYSTEM.content}\nStep {step}"), *plain]
        )
    converse(bare, 2, history)
    assert not fake.refusals


@pytest.mark.older_account
def test_a_prompt_that_comes_back_is_sent_as_it_was(claude, fake):
    history = [SYSTEM]
    for turn in range(6):
        history[0] = SystemMessage(f"{SYSTEM.content}\nMode {turn % 2}")
        converse(claude, 1, history)
    for request, later in zip(fake.requests, fake.requests[2:], strict=False):
        assert later.read_tokens == request.input_tokens


def test_a_node_that_reads_anothers_replies_is_refused_only_once(claude, fake):
    router = {"metadata": {"langgraph_node": "router"}}
    for user in range(3):
        history = []
        for turn in range(2):
            history.append(HumanMessage(text(300, f"{user} {turn}")))
            claude.invoke([SystemMessage(text(2000, "route")), *history], router)
            history.append(claude.invoke([SYSTEM, *history]))
    assert len(fake.refusals) == 1


def test_the_builder_puts_stable_layers_first(bare, fake, cache):
    documents = [text(1000, "a"), text(1000, "b")]
    for user, found in ("Ann", documents), ("Bo", documents[::-1]):
        prompt = build_prompt(
            text(1500),
            examples=[("2+2", "4")],
            documents=found,
            user_data={"profile": user},
            volatile="It is noon.",
            question="Hello?",
        )
        cache.wrap(bare).invoke(prompt)
    assert fake.requests[1].read_tokens >= 3500
    assert [block["text"] for block in prompt[1].content] == ["It is noon.", "Hello?"]


@pytest.mark.parametrize(
    ("model", "binds", "thinks"),
    [
        ("claude-3-7-sonnet-20250219", False, False),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", False, False),
        ("claude-opus-5", False, False),
        ("claude-haiku-5-5", True, False),
        ("claude-sonnet-5-5", True, True),
        ("anthropic/claude-opus-5.5", True, True),
        ("claude-opus-5-5", True, True),
        ("claude-fable-5-1", True, True),
        ("claude-sonnet-6-4", True, True),
    ],
)
def test_which_models_bind_their_thinking(model, binds, thinks):
    assert claude_rules(model).binds_thinking == binds
    assert always_thinks(model) == thinks
