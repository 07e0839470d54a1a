"""Every shortfall gets a cause, a place and a price; a healthy agent gets no alarm."""

import uuid

import pytest
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage

from langcache import LangCache
from langcache.testing import Reply, assert_cache_hits, assert_hit_rate, assert_prefix_stable
from tests.helpers import LOOKUP, MARKED, SYSTEM, causes, converse, last_miss, text, tool_round


@pytest.mark.parametrize(
    "spec", ["anthropic:claude-sonnet-5-5", "openai:gpt-5.6-sol", "openai:gpt-5.5", "openai:gpt-4o"]
)
def test_a_healthy_agent_raises_no_alarm(spec, fake, cache, warnings):
    model = cache.wrap(fake.chat_model(spec)).bind_tools([LOOKUP])
    for user in range(3):
        history = [SYSTEM, HumanMessage(text(40, user))]
        for step in range(25):
            model.invoke(history)
            history += tool_round(f"{user}_{step}", 130)
            fake.clock.advance(20)
    assert set(causes(cache)) == {"cold", None}
    assert not warnings()
    assert_cache_hits(cache), assert_prefix_stable(cache), assert_hit_rate(cache, 0.7)


@pytest.mark.parametrize(
    ("varying", "looks_like"),
    [
        (lambda n: f"2027-01-12 09:00:{n:02}", "a timestamp"),
        (lambda n: uuid.uuid5(uuid.NAMESPACE_DNS, str(n)), "an id"),
    ],
)
@pytest.mark.parametrize("turns", [True, False])
@pytest.mark.older_account
def test_observing_finds_what_changes_in_the_system_prompt(
    varying, looks_like, turns, fake, warnings
):
    cache = LangCache(mode="observe", clock=fake.clock)
    model, history = (
        cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5")).bind(**MARKED),
        [SYSTEM],
    )
    for turn in range(4):
        history[0] = SystemMessage(f"Now: {varying(turn)}\n{SYSTEM.content}")
        converse(model, 1, history if turns else history[:1], tokens=5)
    miss = last_miss(cache)
    assert (miss.cause, miss.place, miss.looks_like) == ("system_changed", "system[0]", looks_like)
    assert 5 <= miss.offset <= 23
    assert miss.lost_usd == pytest.approx(3000 * 2.4e-6, rel=0.05)
    [warning] = warnings()
    assert looks_like in warning and "Move what changes" in warning
    with pytest.raises(AssertionError, match=r"prefix moved\.\n  call 2: system_changed at system"):
        assert_prefix_stable(cache)
    with pytest.raises(AssertionError, match=r"hit rate is 0\.0%, under 50\.0%"):
        assert_hit_rate(cache, 0.5)


@pytest.mark.older_account
def test_observing_finds_shuffled_tools_and_missing_markers(fake):
    cache = LangCache(mode="observe", clock=fake.clock)
    model, tools = (
        cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5")),
        [LOOKUP, LOOKUP | {"name": "b"}],
    )
    history = converse(model.bind_tools(tools), 2)
    assert causes(cache) == ["unmarked", "unmarked"]
    converse(model.bind_tools(tools[::-1]), 1, history)
    miss = last_miss(cache)
    assert (miss.cause, miss.place, miss.looks_like) == (
        "tools_changed",
        "tools[0] (b)",
        "reordering",
    )


def test_observing_finds_a_head_that_no_marker_covers(fake):
    cache = LangCache(mode="observe", clock=fake.clock)
    model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5")).bind(**MARKED)
    for question in "Who?", "When?":
        model.invoke([SYSTEM, question])
    assert causes(cache) == ["cold", "unmarked"]


def test_a_changing_first_word_is_found_without_a_conversation(claude, cache):
    for day in "Monday", "Tuesday":
        claude.invoke([SystemMessage(f"{day}.\n{SYSTEM.content}"), f"What is on, this {day}?"])
    assert (last_miss(cache).cause, last_miss(cache).offset) == ("system_changed", 0)


def test_new_questions_and_steps_back_in_a_thread_are_no_misses(claude, cache, warnings):
    thread = {"metadata": {"thread_id": "t1"}}
    for case in range(3):
        claude.invoke([SYSTEM, "Example", ("ai", "Label"), text(1000, case)], thread)
    history = converse(claude, 6, tokens=800, config=thread)
    converse(claude, 1, history[:5], tokens=900, config=thread)
    assert set(causes(cache)) == {"cold", None}
    assert not warnings()


@pytest.mark.older_account
def test_a_sliding_window_behind_a_pinned_message_is_a_miss(claude, cache):
    history = converse(claude, 6, tokens=800)
    converse(claude, 1, history[:2] + history[4:])
    assert last_miss(cache).cause == "history_changed"


def test_thinking_that_an_older_model_drops_is_named_without_a_warning(fake, cache, warnings):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-4-5", thinking=thinking))
    fake.script(Reply(thinking=text(500), tool_calls=[{"name": "lookup"}]))
    history = converse(model.bind_tools([LOOKUP]), 1)
    history.append(ToolMessage(text(2000), tool_call_id=history[-1].tool_calls[0]["id"]))
    history.append(model.bind_tools([LOOKUP]).invoke(history))
    converse(model.bind_tools([LOOKUP]), 1, history)
    assert last_miss(cache).looks_like == "earlier thinking"
    assert not warnings()


def edit_a_message(model, history, fake):
    history[3] = HumanMessage(history[3].content[:100] + "edited")


def add_images(model, history, fake):
    image = {"type": "image", "base64": "iVBORw0KGgo=", "mime_type": "image/png"}
    history.append(HumanMessage([image]))
    history += [model.invoke(history), HumanMessage([image])]


def summarize(model, history, fake):
    history[1:-2] = [HumanMessage("Summary: all is well.")]


@pytest.mark.parametrize(
    ("change", "cause", "place"),
    [
        (lambda model, history, fake: fake.clock.advance(301), "expired", None),
        (lambda model, history, fake: fake.evict(), "provider_miss", None),
        (lambda model, *_: model.bind_tools([LOOKUP]), "tools_changed", "tools"),
        (
            lambda model, *_: model.bind(thinking={"type": "between_tools"}),
            "settings_changed",
            "thinking",
        ),
        (lambda model, *_: model.bind(model="claude-opus-5"), "model_changed", None),
        (edit_a_message, "history_changed", "messages[2]"),
        (add_images, "settings_changed", "images"),
        (summarize, "compacted", "messages"),
    ],
)
@pytest.mark.older_account
def test_each_cause_is_named_and_priced(change, cause, place, claude, fake, cache):
    history = converse(claude, 5, tokens=800)
    converse(change(claude, history, fake) or claude, 1, history)
    call = cache.report().calls[-1]
    assert (call.miss.cause, call.miss.place) == (cause, place)
    assert (
        call.miss.lost_tokens
        == min(call.input_tokens, fake.requests[-2].input_tokens) - call.read_tokens
    )
    assert call.miss.lost_usd > 0 and call.miss.fix
    assert call.repinned == (cause == "compacted")


@pytest.mark.older_account
def test_the_provider_is_asked_why_after_an_unexplained_miss(claude, fake, cache):
    history = converse(claude, 2)
    fake.evict()
    converse(claude, 2, history)
    assert ["diagnostics" in request.body for request in fake.requests] == [False] * 3 + [True]
    history[0] = SystemMessage(text(3000, "other"))
    converse(claude, 1, history)
    assert last_miss(cache).provider_reason == "system_changed"


def test_a_short_prompt_is_said_once(claude, cache, warnings):
    for n in range(3):
        claude.invoke([SystemMessage(f"Be brief, {'very ' * n}brief."), HumanMessage("Hi")])
    assert causes(cache) == ["below_minimum"] * 3
    [warning] = warnings()
    assert "minimum is 512 tokens" in warning


def test_the_fixtures_run_an_agent_offline(fake_provider, prompt_cache):
    with pytest.raises(AssertionError, match="has reached langcache"):
        assert_cache_hits(prompt_cache)
    model = prompt_cache.wrap(fake_provider.chat_model("anthropic:claude-sonnet-5-5"))
    converse(model, 2, between=lambda: fake_provider.clock.advance(600))
    assert_cache_hits(prompt_cache, allow=["expired"])
    with pytest.raises(AssertionError, match="call 2: expired"):
        assert_cache_hits(prompt_cache)
