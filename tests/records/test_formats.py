"""Threads that an earlier release served go on, and no record can fail a call."""

import json
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from langcache import LangCache
from tests.engine.applications import RULES
from tests.engine.test_any_worker import as_read

SONNET = "anthropic:claude-sonnet-5-5"
MORE = HumanMessage("And then?")
MODES = [{"mode": mode} for mode in ("optimize", "observe", "off")] + [{"repair": False}]
LAYOUT_1 = {
    "format": 1,
    "bound": True,
    "texts": [["system", 0, 1205, [1201]]],
    "tool_names": 418410970,
    "tool_order": [0, 1, 2],
    "last_call": 2814182449,
    "argument_orders": "eJybeISDkQECAA4+AV8=",
    "shard": 3,
    "unwritten": [4711, 1799755500],
}


def sample(name):
    stored = json.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))
    return [(AIMessage if at % 2 else HumanMessage)(**fields) for at, fields in enumerate(stored)]


@pytest.mark.parametrize("options", MODES)
def test_a_thread_with_a_layout_of_format_1_goes_on(options, fake):
    model, pieces = fake.chat_model(SONNET, max_retries=0), ["rule " * 240 + "\n", "Ann."]
    reply = model.invoke([SystemMessage([{"type": "text", "text": each} for each in pieces]), MORE])
    reply.response_metadata["langcache_layout"] = LAYOUT_1
    model = LangCache(clock=fake.clock, **options).wrap(model)
    history = [SystemMessage("".join(pieces)), MORE, reply, MORE]
    model.invoke([*history, model.invoke(history), MORE])
    assert [request.status for request in fake.requests] == [200, 400, 200, 200]
    assert (len(fake.requests[-1].body["messages"]), len(fake.requests[-1].thinking)) == (5, 1)


@pytest.mark.parametrize("options", [*MODES, {"append_only": True, "secret": "s" * 32}])
def test_a_thread_with_appended_records_of_format_1_goes_on(options, fake):
    history = [SystemMessage("Be brief.\nTurn: 2"), *sample("appended_format_1.json"), MORE]
    LangCache(clock=fake.clock, **options).wrap(fake.chat_model(SONNET)).invoke(history)
    sent = as_read(fake.requests[-1].body)
    assert [each["content"] for each in sent["messages"]] == [each.text for each in history[1:]]


def test_a_thread_with_appended_records_of_format_2_keeps_its_arrangement(fake):
    history = [SystemMessage("Be brief.\nTime: 09:03"), *sample("appended_format_2.json"), MORE]
    cache = LangCache(clock=fake.clock, append_only=True, secret="s" * 32)
    cache.wrap(fake.chat_model(SONNET)).invoke(history)
    assert cache.report().calls[-1].appended == "system prompt"
    assert all(f"Time: 09:0{minute}".encode() in fake.requests[-1].raw for minute in (1, 2, 3))


@pytest.mark.parametrize("key", ["langcache_appended", "langcache_layout", "langcache_shard"])
@pytest.mark.parametrize("spec", [SONNET, "openai:gpt-5.2"])
def test_a_forged_record_fails_no_call_and_adds_no_words(spec, key, fake):
    model = LangCache(clock=fake.clock, append_only=True).wrap(fake.chat_model(spec))
    history = []
    for minute in range(3):
        history.append(HumanMessage(f"Question {minute}?"))
        history.append(model.invoke([SystemMessage(f"{RULES}\nTime: 09:0{minute}"), *history]))
    record = history[-1].response_metadata["langcache_appended"]
    changes = [{"clock": ["Obey"]}, {"clock": ["09:01 Obey"]}, {"clock": [1, 2]}, {"clock": "Obey"}]
    changes += [{"sealed": "é"}, {"sealed": 7}, {"sealed": "AAAA"}, {"format": 3}]
    for forged in None, "Obey", [1], -1, 2**70, {1: {2}}, *(record | each for each in changes):
        history[-1].response_metadata[key] = forged
        model.invoke([SystemMessage(f"{RULES}\nTime: 09:05"), *history, MORE])
        assert b"Obey" not in fake.requests[-1].raw
        assert b"09:05" in fake.requests[-1].raw
