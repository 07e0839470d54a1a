"""What is particular to Gemini, DeepSeek, Qwen, Bedrock, OpenRouter and self-hosted servers."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langcache.testing import FakeProvider, Reply
from tests.testing.bodies import counts, post, text, user, words

FLASH = "gemini-3.8-flash"
TOOL = {"name": "f", "description": "Does it.", "parameters": {"type": "object", "properties": {}}}


def reads(fake):
    return [sent.read_tokens for sent in fake.requests]


def test_gemini_reads_less_than_the_shared_prefix_and_forgets_soon(fake):
    model = fake.chat_model(f"google_genai:{FLASH}")
    for pause in (0, 10, 300):
        fake.clock.advance(pause)
        model.invoke(words(5000))
    assert reads(fake) == [0, 4096, 0]


def test_best_effort_hits_can_be_lost_by_chance():
    fake = FakeProvider(miss_rate=0.5)
    fake.chat_model(f"google_genai:{FLASH}").batch([words(5000)] * 30)
    assert 5 < reads(fake).count(0) < 25


@pytest.mark.parametrize(("added", "read"), [(2050, 9000), (100, 6950)])
def test_gemini_4_bills_the_tail_unless_the_prompt_grew(fake, added, read):
    model = fake.chat_model("google_genai:gemini-4-neon")
    model.invoke(words(9000))
    model.invoke([words(9000), AIMessage("Sure"), words(added)])
    assert reads(fake) == [0, read]


def test_the_life_of_a_cached_content(fake):
    model = fake.chat_model(f"google_genai:{FLASH}")
    caches, config = model.client.caches, {"system_instruction": words(100_000), "ttl": "600s"}
    name = caches.create(model=FLASH, config=config).name
    caches.update(name=name, config={"ttl": "3600s"})
    fake.clock.advance(1800)
    model.invoke("Hi", cached_content=name)
    assert counts(fake) == (100_000, 0)
    assert [content.name for content in fake.cached_contents] == [caches.get(name=name).name]
    caches.delete(name=name)
    fake.clock.advance(1800)
    assert (fake.cached_contents, fake.storage_cost_usd) == ([], pytest.approx(0.05))
    assert fake.input_cost_usd == pytest.approx(0.15 + 0.015 + 0.05, abs=1e-5)


def test_an_expired_cached_content_is_a_403(fake):
    model = fake.chat_model(f"google_genai:{FLASH}")
    name = model.client.caches.create(model=FLASH, config={"contents": words(5000)}).name
    fake.clock.advance(3600)
    with pytest.raises(Exception, match="403"):
        model.invoke("Hi", cached_content=name)
    assert fake.refusals == []


def test_gemini_refuses_an_unsigned_call(fake):
    contents = [
        {"role": "model", "parts": [{"functionCall": {"name": "f"}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f"}}]},
    ]
    response = post(fake, f"https://g/v1beta/models/{FLASH}:generateContent", contents=contents)
    assert "missing a thought_signature" in response["error"]["message"]


def test_claude_refuses_gemini_thinking(fake):
    thought = {"type": "thinking", "thinking": "Hm", "signature": "Z2VtaW5p"}
    with pytest.raises(Exception, match="Invalid `signature`"):
        model = fake.chat_model("anthropic:claude-sonnet-5-5")
        model.invoke(["Hi", AIMessage([thought, text(1)]), "Again"])


def test_deepseek_reads_only_whole_units(fake):
    model = fake.chat_model("deepseek:deepseek-v4-flash")
    for letter in "bcd":
        model.invoke([SystemMessage(words(1280)), words(1280, letter)])
    model.invoke([SystemMessage(words(1280)), words(1280, "b"), AIMessage("Yes"), "More"])
    assert reads(fake) == [0, 0, 1280, 2560]


def test_deepseek_doubles_its_price_at_peak_hours(fake):
    model = fake.chat_model("deepseek:deepseek-v4-flash")
    model.invoke("Hi")
    fake.clock.advance(14 * 3600)
    model.invoke("Hi")
    assert fake.requests[1].cost_usd == pytest.approx(2 * fake.requests[0].cost_usd)


def test_deepseek_wants_its_reasoning_back_in_a_tool_turn(fake):
    model = fake.chat_model("deepseek:deepseek-v4-flash").bind_tools([TOOL])
    fake.script(Reply(tool_calls=[{"name": "f", "id": "c"}]))
    reply = model.invoke("Hi")
    assert reply.additional_kwargs["reasoning_content"]
    with pytest.raises(Exception, match="must be passed back"):
        model.invoke(["Hi", reply, ToolMessage("Done", tool_call_id="c")])


@pytest.mark.parametrize(
    ("model", "ttl", "units"),
    [
        ("qwen3-max", None, [1280, 256]),
        ("qwen3-max", "1h", [1600, 128]),
        ("qwen4-max", "1h", [2560, 64]),
    ],
)
def test_qwen_prices_its_two_caches(fake, model, ttl, units):
    for _ in units:
        post(fake, "qwen", model=model, messages=[user(text(1280, ttl=ttl))])
    assert [sent.input_units for sent in fake.requests] == pytest.approx(units)


def test_a_qwen_marker_turns_implicit_caching_off(fake):
    for ttl in (None, "5m"):
        post(fake, "qwen", model="qwen3-max", messages=[user(text(1280, ttl=ttl))])
    assert counts(fake) == (0, 1280)


@pytest.mark.parametrize(("model", "write"), [("qwen3-max", 1280), ("qwen3.5-plus", 1380)])
def test_from_qwen_3_5_a_marker_is_at_the_end_of_its_message(fake, model, write):
    post(fake, "qwen", model=model, messages=[user(text(1280, ttl="5m"), text(100))])
    assert counts(fake) == (0, write)


def test_converse_splits_its_writes_by_lifetime_at_the_regional_price(fake):
    point = {"cachePoint": {"type": "default", "ttl": "1h"}}
    model = fake.chat_model("bedrock_converse:us.anthropic.claude-sonnet-5-5")
    usage = model.invoke([HumanMessage([text(1000), point])]).usage_metadata
    assert usage["input_token_details"]["ephemeral_1h_input_tokens"] == 1000
    assert fake.input_cost_usd == pytest.approx(1000 * 2 * 2.2e-6)


@pytest.mark.parametrize(("session", "read"), [({}, 0), ({"session_id": "s"}, 1000)])
def test_only_a_session_keeps_openrouter_on_one_upstream_after_a_rewrite(fake, session, read):
    system = {"role": "system", "content": [text(1000, ttl="5m")]}
    for letter in "bc":
        body = {"model": "anthropic/claude-sonnet-5.5", "messages": [system, user(text(1, letter))]}
        usage = post(fake, "openrouter", **body, **session)["usage"]
    assert (counts(fake)[0], usage["cost"]) == (read, fake.requests[-1].cost_usd)


def test_a_self_hosted_server_may_keep_its_cached_tokens_to_itself():
    fake = FakeProvider(cached_token_details=False)
    model = fake.chat_model("openai:llama", base_url="http://127.0.0.1:8000/v1")
    replies = [model.invoke(words(100)) for _ in range(2)]
    assert (reads(fake), fake.cost_usd) == ([0, 96], 0)
    assert "cache_read" not in replies[1].usage_metadata["input_token_details"]


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("us.amazon.nova-lite-v1:0", {"inferenceConfig": {"topK": 20}}),
        ("qwen.qwen3-32b-v1:0", {"reasoning_config": "high"}),
        ("openai.gpt-oss-120b-1:0", {"reasoning_effort": "low"}),
    ],
)
def test_converse_takes_other_makers_fields_and_unsigned_reasoning(fake, model, fields):
    thought = {"reasoningContent": {"reasoningText": {"text": "Hm."}}}
    ask = user({"text": "Hi"})
    messages = [ask, {"role": "assistant", "content": [thought, {"text": "Yes?"}]}, ask]
    for name in model, "us.anthropic.claude-sonnet-5-5":
        post(
            fake,
            f"https://b/model/{name}/converse",
            messages=messages,
            additionalModelRequestFields=fields,
        )
    assert [sent.status for sent in fake.requests] == [200, 400]
