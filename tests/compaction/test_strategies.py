import gzip
import json
from itertools import pairwise

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_messages

from langcache import Compaction, LangCache
from langcache.compaction.view import CLEARED
from langcache.providers.message_tokens import estimate, total
from langcache.testing import FakeProvider, Reply
from tests import needs
from tests.compaction.helpers import (
    GIST,
    SMALL,
    TASK,
    THREAD,
    asks_for_summary,
    chat,
    lookup,
    records,
    summaries,
    turns,
    work,
)
from tests.helpers import SYSTEM, markers, text, tool_round

STRATEGIES = ["summarize", "clear_tool_results", "trim"]


def run_agent(cache, model, compact):
    middleware = [cache.middleware(compact=compact)]
    agent = create_agent(model, [lookup], system_prompt=SYSTEM.content, middleware=middleware)
    return agent.invoke({"messages": [HumanMessage(TASK)]}, THREAD)["messages"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_cuts_are_rare_and_the_thread_keeps_everything(fake, cache, bare, strategy):
    work(fake, 24, calls=2)
    messages = run_agent(cache, bare, Compaction(20_000, 3_000, strategy))

    sent = turns(fake)
    cuts = [after for before, after in pairwise(sent) if after.input_tokens < before.input_tokens]
    assert len(cuts) == len(records(messages)) == 3
    assert max(r.input_tokens for r in sent) < 20_000
    assert all(r.input_tokens >= 6_000 and r.read_tokens >= 3_000 for r in cuts)
    for before, after in pairwise(sent):
        assert after in cuts or after.read_tokens >= before.read_tokens + before.write_tokens
    results = [m.content for m in messages if isinstance(m, ToolMessage)]
    assert results == [text(1000, page) for page in range(48)]
    assert (GIST if strategy == "summarize" else TASK).encode() in sent[-1].raw
    assert (CLEARED.encode() in sent[-1].raw) == (strategy == "clear_tool_results")
    assert sum(call.repinned for call in cache.report().calls) == 3
    assert cache.report().cost_usd == pytest.approx(fake.cost_usd)


def test_a_summary_reads_the_previous_request_and_writes_nothing(fake, cache, bare):
    work(fake, 7)
    run_agent(cache, bare, SMALL)

    [summary] = summaries(fake)
    before = fake.requests[fake.requests.index(summary) - 1]
    assert (summary.read_tokens, summary.write_tokens) == (before.input_tokens, 0)
    assert summary.body["tools"][0].keys() <= before.body["tools"][0].keys() | {"cache_control"}
    [booked] = [call for call in cache.report().calls if call.kind == "summary"]
    assert booked.cost_usd == pytest.approx(summary.cost_usd)


def test_the_summary_gets_a_breakpoint(fake, cache, model):
    chat(cache.wrap(model, compact=SMALL).invoke, 5)

    body = fake.requests[-1].body
    assert GIST in body["messages"][0]["content"][0]["text"]
    assert {"system.0", "messages.0.content.0"} < markers(body).keys()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_bound_thinking_is_left_out_once_and_for_all(fake, cache, model, strategy):
    work(fake, 14)
    messages = run_agent(cache, model, Compaction(10_000, 2_000, strategy))

    assert len(records(messages)) >= 2 and not fake.refusals
    assert all(m.content[0]["type"] == "thinking" for m in messages if isinstance(m, AIMessage))
    assert any(b'"thinking"' in r.raw for r in turns(fake)[-3:])


@pytest.mark.parametrize(
    ("name", "thinking"),
    [
        ("claude-sonnet-4-5", {"type": "enabled", "budget_tokens": 1024}),
        ("claude-sonnet-5", {"type": "adaptive"}),
    ],
)
def test_thinking_that_is_not_bound_stays(fake, cache, name, thinking):
    model = fake.chat_model(f"anthropic:{name}", thinking=thinking, max_tokens=4096)
    work(fake, 10)

    assert records(run_agent(cache, model, SMALL))
    assert all(b'"signature"' in r.raw for r in fake.requests[1:])


def test_the_last_write_before_a_trim_is_not_bought(fake, cache, model):
    chat(cache.wrap(model, compact=Compaction(12_000, 2_000, "trim")).invoke, 10)

    last = max(fake.requests, key=lambda r: r.input_tokens)
    assert last.write_tokens == 0 and last.read_tokens > 9_000


def test_a_trigger_that_cannot_be_met_does_not_cut_on_every_call(fake, cache, model, warnings):
    chat(cache.wrap(model, compact=Compaction(4_000, 2_000)).invoke, 30, tokens=100)

    assert len(summaries(fake)) <= 1
    assert len([w for w in warnings() if "over its compaction trigger" in w]) == 1


def test_the_providers_count_decides(cache):
    def replies():
        for turn in range(1, 9):  # three tokens for every four characters
            usage = {"input_tokens": 3000 * turn, "output_tokens": 1, "total_tokens": 0}
            yield AIMessage("Noted.", usage_metadata=usage)

    compact = Compaction(10_000, 2_000, "trim")
    history = chat(
        cache.wrap(GenericFakeChatModel(messages=replies()), compact=compact).invoke, 4, []
    )

    assert records(history) == records(history[-1:]) != []
    assert len(cache.report().calls) == 4


def test_a_stray_message_between_call_and_result_is_no_place_to_cut(fake, cache):
    model = cache.wrap(
        fake.chat_model("anthropic:claude-sonnet-5"), compact=Compaction(3000, 0, "trim")
    )
    asked, first, second = tool_round(9, calls=2)
    native = {"type": "tool_result", "tool_use_id": second.tool_call_id, "content": "Found."}

    model.invoke([HumanMessage(TASK), *tool_round(0, 4000), asked, first, HumanMessage([native])])

    assert [m["role"] for m in fake.requests[0].body["messages"]] == ["user", "assistant", "user"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_long_coding_conversation_is_never_refused(strategy):
    with gzip.open(needs.shared("data/conversations/pi_coding_agent.jsonl.gz")) as lines:
        conversation = json.loads(lines.readlines()[1])
    recorded = convert_to_messages(conversation["messages"][:120])
    fake, history = FakeProvider(), []
    cache = LangCache(clock=fake.clock)
    model = fake.chat_model("anthropic:claude-sonnet-5-5").bind_tools(conversation["tools"])
    model = cache.wrap(model, compact=Compaction(30_000, 6_000, strategy))
    for message in recorded:
        if isinstance(message, AIMessage):
            reply = Reply(str(message.text), message.tool_calls)
            fake.respond = lambda r, reply=reply: GIST if asks_for_summary(r) else reply
            message = model.invoke(history)
        history.append(message)

    assert records(history) and not fake.refusals


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"trigger": 10_000, "keep": 9_000}, "at most 8,000"),
        ({"trigger": 10_000, "keep": 5_000, "early": 6_000}, "too close to early"),
        ({"trigger": 10_000, "early": 11_000}, "must not exceed"),
        ({"trigger": 0.8}, "whole number"),
        ({"keep": -1}, "whole number"),
        ({"strategy": "drop"}, "'summarize', 'clear_tool_results', 'trim'"),
        ({"instruction": " "}, "some text"),
        ({"model": 4}, "chat model"),
    ],
)
def test_bad_settings_raise_at_construction(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Compaction(**arguments)


def test_defaults_follow_the_window(fake, cache):
    model = fake.chat_model("anthropic:claude-sonnet-5", profile={"max_input_tokens": 12_000})
    chat(cache.wrap(model, compact=Compaction()).invoke, 8)

    assert summaries(fake) and 7_900 < max(r.input_tokens for r in turns(fake)) < 9_000


def test_a_summarys_writer_can_be_named_by_a_string(fake, cache, model, monkeypatch):
    monkeypatch.setattr("langchain.chat_models.init_chat_model", fake.chat_model)
    compact = Compaction(8_000, 1_500, model="openai:gpt-5.6-sol")

    chat(cache.wrap(model, compact=compact).invoke, 5)

    assert [r.provider for r in summaries(fake)] == ["openai"]


def test_a_message_is_sized_by_its_bytes_attachments_and_calls():
    calls = [{"name": "lookup", "args": {"page": n, "é": [n]}, "id": str(n)} for n in range(2)]
    messages = [
        HumanMessage("naïve 日本語"),
        HumanMessage([{"type": "image", "url": "https://example.com/a.png"}, "Look."]),
        AIMessage("Looking.", tool_calls=calls),
        AIMessage([{"type": "tool_use", "id": "0"}], tool_calls=calls[:1]),
        ToolMessage("", tool_call_id="0"),
    ]

    assert list(map(estimate, messages)) == [4, 1501.25, 14.5, 6.25, 0]
    assert total(messages) == 1526


def test_haiku_loses_its_stale_thinking_too(fake, cache):
    model = cache.wrap(fake.chat_model("anthropic:claude-haiku-5-5"), compact=SMALL)

    assert len(records(chat(model.invoke, 9))) == 2 and not fake.refusals
