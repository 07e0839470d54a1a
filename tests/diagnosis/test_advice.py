"""Misses across conversations and call sites: where they point, and what they advise."""

import re

import pytest
from langchain_core.messages import HumanMessage, SystemMessage

from langcache import LangCache
from langcache.diagnosis.causes import MISSES_IN_A_ROW
from langcache.testing import Fault, assert_cache_hits, assert_prefix_stable
from tests.helpers import LOOKUP, MARKED, SYSTEM, causes, converse, last_miss, text, tool_round


def alarms(cache):
    return [call.miss for call in cache.report().calls if call.miss and call.miss.cause != "cold"]


@pytest.fixture(params=["optimize", "observe"])
def either(request, fake):
    """A cache in each mode, and Claude with the marker that stock caching sends."""
    with LangCache(mode=request.param, clock=fake.clock) as cache:
        model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5"))
        yield cache, model.bind(**MARKED) if request.param == "observe" else model


def test_a_prompt_with_varying_ends_fails_the_assertion_at_its_line(either, warnings):
    cache, model = either
    config = {"metadata": {"lc_agent_name": "helper"}}
    for name in "Ann", "Bob", "Cy", "Di":
        system = f"You are helping {name}.\n{SYSTEM.content}\nContext: {text(300, name)}"
        model.invoke([SystemMessage(system), "Hello"], config)
    assert causes(cache) == ["cold", *["system_changed"] * 3]
    assert last_miss(cache).lost_tokens == pytest.approx(3000, rel=0.05)
    assert not any("prewarm" in call.miss.fix for call in cache.report().calls)
    caller = rf"agent 'helper', called from {re.escape(__file__)}:\d+"
    with pytest.raises(AssertionError, match=caller):
        assert_prefix_stable(cache)
    [warning] = warnings()
    assert re.search(caller, warning)


def test_a_system_prompt_of_new_documents_fails_the_assertion_at_no_loss(either, warnings):
    cache, model = either
    for n in range(4):
        model.invoke([SystemMessage(f"{text(100)}\n{text(3000, f'found {n}')}"), f"Question {n}"])
    assert (last_miss(cache).looks_like, last_miss(cache).lost_usd) == ("new text on every call", 0)
    assert not warnings()
    with pytest.raises(AssertionError, match="never read"):
        assert_prefix_stable(cache)


def test_an_excerpt_is_given_only_on_request(fake, tmp_path, warnings):
    cache = LangCache(clock=fake.clock, log=tmp_path / "log")
    model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5"))
    for name in "Zebedee", "Quentin":
        model.invoke([SystemMessage(f"Help {name}.\n{SYSTEM.content}"), "Hello"])
    first, second = cache.report().calls
    assert re.match(r"was: 'Help Zebedee.*\nnow: 'Help Quentin", cache.excerpt(second))
    assert cache.excerpt(first) is None
    with pytest.raises(AssertionError, match="Quentin"):
        assert_prefix_stable(cache, excerpts=True)
    with pytest.raises(TypeError, match="Report holds no prompt text"):
        assert_prefix_stable(cache.report(), excerpts=True)
    with pytest.raises(AssertionError) as failure:
        assert_prefix_stable(cache)
    said = f"{failure.value}{warnings()}{second!r}{cache.report()}{(tmp_path / 'log').read_text()}"
    assert "Quentin" not in said and "Zebedee" not in said
    cache.close()
    assert cache.excerpt(second) is None


def test_instructions_behind_a_document_are_priced_at_what_moving_them_saves(fake):
    def bill(template):
        cache = LangCache(clock=fake.clock)
        model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5"))
        for n in range(30):
            model.invoke(template(text(1000, f"page {n}"), text(2000, template.__name__)))
            fake.clock.advance(100)
        return cache.report()

    def last(page, rules):
        return f"{page}\n{rules}"

    def first(page, rules):
        return [SystemMessage(rules), page]

    before, after = bill(last), bill(first)
    assert before.calls[-1].miss.looks_like == "a varying opening"
    saved = before.input_cost_usd - after.input_cost_usd
    assert sum(call.miss.saving_usd for call in before.calls) == pytest.approx(saved, rel=0.2)


def test_shared_text_after_different_preambles_names_the_other_line(either):
    cache, model = either
    reports = text(4000, "reports")
    model.invoke(f"Argue for buying. {text(100, 'bull')}\n{reports}\nBe bold.")
    model.invoke([SystemMessage(text(100, "bear")), f"Argue against.\n{reports}\nBe wary."])
    first, second = cache.report().calls
    assert second.miss.cause == "shared_text" and first.source in second.miss.fix
    assert second.miss.lost_tokens == pytest.approx(4000, rel=0.05)


def test_tenants_are_not_compared(claude, cache):
    for tenant in "ab":
        claude.invoke(f"{tenant}\n{text(4000)}", {"metadata": {"langcache_tenant": tenant}})
    assert not alarms(cache)


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_a_hand_off_is_named_and_priced_by_the_history(nodes, either):
    cache, model = either
    history = [SYSTEM]
    for node, turns in zip(nodes, (4, 1), strict=True):
        agent = model.bind_tools(
            [LOOKUP | {"name": f"tool{turns}"}], **getattr(model, "kwargs", {})
        )
        history[0] = SystemMessage(text(500, f"role {turns}"))
        converse(agent, turns, history, 1000, config={"metadata": {"langgraph_node": node}})
    call = cache.report().calls[-1]
    assert call.miss.cause == "hand_off" and "append_only" not in call.miss.fix
    assert 0.6 * call.input_cost_usd < call.miss.saving_usd < call.input_cost_usd
    with pytest.raises(AssertionError, match="hand_off"):
        assert_prefix_stable(cache)
    assert_prefix_stable(cache, allow=["hand_off"])


@pytest.mark.older_account
def test_a_url_that_is_signed_again_is_a_changed_attachment(claude, cache):
    history = [SYSTEM, None]
    for turn in range(3):
        history[1] = HumanMessage([{"type": "image", "url": f"https://a.test/b.png?sig={turn}"}])
        converse(claude, 1, history, 1500)
    assert last_miss(cache).looks_like == "a changed attachment"
    assert last_miss(cache).saving_usd > 0


@pytest.mark.parametrize("thread", [None, "t1"])
@pytest.mark.older_account
def test_every_flap_of_the_tool_list_is_a_miss(thread, claude, cache):
    history, tools = [SYSTEM], [LOOKUP, LOOKUP | {"name": "remote"}]
    for count in 2, 1, 2, 2, 1:
        converse(
            claude.bind_tools(tools[:count]),
            1,
            history,
            1000,
            config={"metadata": {"thread_id": thread}},
        )
    assert causes(cache) == ["cold", "tools_changed", "tools_changed", None, "tools_changed"]
    assert last_miss(cache).looks_like == "tools that come and go"


@pytest.mark.older_account
def test_retrieved_context_in_a_last_block_is_no_fault(claude, cache, warnings):
    history = [SYSTEM]
    for turn in range(6):
        history.append(HumanMessage(text(50, turn)))
        history.append(claude.invoke([*history, text(2000, f"found {turn}")]))
    assert_prefix_stable(cache), assert_cache_hits(cache)
    assert not warnings()


@pytest.mark.parametrize("thread", [None, "t1"])
def test_agents_on_one_line_raise_no_alarm(thread, claude, cache, warnings):
    for run in range(2):
        for agent in range(4):
            history = [SystemMessage(text(2000, f"agent {agent}"))]
            model = claude.bind_tools([LOOKUP, LOOKUP | {"name": f"own{agent % 2}"}])
            history.append(HumanMessage(text(100, f"task {run} {agent}")))
            converse(model, 3, history, config={"metadata": {"thread_id": thread}})
    assert_prefix_stable(cache), assert_cache_hits(cache)
    assert not warnings()


def test_sub_agents_that_close_alike_are_not_one_conversation(claude, cache):
    for run in range(3):
        rounds = [message for n in range(3) for message in tool_round(f"{run}_{n}")]
        closing = "All of the above is research. Write it up, and leave out none of the sources."
        config = {"metadata": {"thread_id": "t1"}}
        claude.invoke([SYSTEM, text(100, f"task {run}"), *rounds, closing], config)
    assert not alarms(cache)


def test_one_off_documents_raise_no_alarm(claude, fake, cache, warnings):
    for n in range(20):
        claude.invoke(f"Summarise this.\n{text(2000, f'page {n}')}\nBe brief.")
        fake.clock.advance(120)
    assert any(not call.write_tokens for call in cache.report().calls)
    assert_prefix_stable(cache), assert_cache_hits(cache)
    assert not warnings()


@pytest.mark.parametrize(
    ("thinking", "pause", "advice"),
    [
        (None, 400, 'Consider keep_alive=True or ttl="1h".'),
        ({"type": "enabled", "budget_tokens": 1024}, 400, 'Consider ttl="1h".'),
        (None, 5000, "outlasted the entry."),
    ],
)
def test_expiry_gets_only_advice_that_would_work(thinking, pause, advice, fake, cache):
    model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-4-6", thinking=thinking))
    converse(model, 2, between=lambda: fake.clock.advance(pause))
    miss = last_miss(cache)
    assert miss.fix.endswith(advice)
    assert miss.saving_usd < miss.lost_usd and (miss.saving_usd > 0) == ("Consider" in advice)


@pytest.mark.parametrize(("name", "advised"), [("sonnet-5-5", True), ("sonnet-4-6", False)])
@pytest.mark.older_account
def test_append_only_is_advised_where_the_model_takes_an_added_tool(name, advised, fake, cache):
    model, history = cache.wrap(fake.chat_model(f"anthropic:claude-{name}")), [SYSTEM]
    for tools in [LOOKUP], [LOOKUP, LOOKUP | {"name": "more"}]:
        converse(model.bind_tools(tools), 1, history)
    assert ("append_only=True" in last_miss(cache).fix) == advised


def test_agents_whose_instructions_begin_alike_raise_no_alarm(claude, cache, warnings):
    for agent in range(3):
        claude.invoke([SystemMessage(f"{SYSTEM.content}\n{text(150, agent)}"), "Hello"])
    assert cache.report().calls[-1].read_tokens > 2900
    assert_prefix_stable(cache), assert_cache_hits(cache)
    assert not warnings()


def test_passages_that_are_retrieved_twice_raise_no_alarm(claude, cache):
    for found in (1, 2, 3, 4), (5, 2, 3, 6), (3, 7, 8, 1), (9, 4, 1, 8):
        claude.invoke([SYSTEM, "".join(f"<doc>\n{text(700, n)}\n</doc>\n" for n in found)])
    assert not alarms(cache)


def test_a_switch_that_an_outage_forced_gets_no_advice(fake, cache, warnings):
    names = "sonnet-5", "sonnet-4-6"
    first, backup = (fake.chat_model(f"anthropic:claude-{name}", max_retries=0) for name in names)
    model, config = cache.wrap(first.with_fallbacks([backup])), {"metadata": {"thread_id": "t"}}
    history = converse(model, 2, config=config)
    fake.fail(Fault(529), times=1)
    converse(model, 1, history, config=config)
    miss = last_miss(cache)
    assert (miss.cause, miss.looks_like, miss.saving_usd) == ("model_changed", "a failover", 0)
    assert "Switch" not in miss.fix and not warnings()


def test_only_a_run_of_unexplained_misses_is_warned_of(fake, cache, warnings):
    model, history = cache.wrap(fake.chat_model("openai:gpt-5.2")), [SYSTEM]
    converse(model, 1, history, 26_000)
    for run in MISSES_IN_A_ROW - 1, MISSES_IN_A_ROW - 1, MISSES_IN_A_ROW:
        assert not warnings()
        converse(model, 1, history)
        for _ in range(run):
            fake.evict()
            converse(model, 1, history)
    assert causes(cache)[-MISSES_IN_A_ROW:] == ["provider_miss"] * MISSES_IN_A_ROW
    [warning] = warnings()
    assert "provider_miss" in warning
