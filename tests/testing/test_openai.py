"""OpenAI's cache rules, before and from GPT-5.6."""

import pytest
from langchain_core.messages import AIMessage, ToolMessage

from tests.testing.bodies import counts, post, text, user, words

EXPLICIT = {"mode": "explicit"}


def part(tokens, letter="a", ttl=None, kind="input_text"):
    marker = {"prompt_cache_breakpoint": {**EXPLICIT, "ttl": ttl}} if ttl else {}
    return {"type": kind, "text": words(tokens, letter), **marker}


def send(fake, *parts, options=EXPLICIT, **body):
    messages = [user(each) for each in parts]
    body = {"model": "gpt-5.6-sol", "prompt_cache_options": options, **body}
    return post(fake, "responses", input=messages, **body)


def bill(fake, *parts, **body):
    send(fake, *parts, **body)
    return counts(fake)


@pytest.mark.parametrize(
    ("cached", "first", "second", "read", "short", "long"),
    [
        (None, "12h", "30m", 0, 3000, 2000),
        (None, "30m", "12h", 0, 0, 5000),
        ("30m", "30m", "12h", 0, 0, 5000),
        ("12h", "12h", "30m", 2000, 3000, 0),
    ],
)
def test_the_documented_table_of_mixed_lifetimes(fake, cached, first, second, read, short, long):
    send(fake, part(2000, ttl=cached))
    usage = send(fake, part(2000, ttl=first), part(3000, ttl=second))["usage"]
    split = usage["input_tokens_details"]["cache_write_tokens_details"]
    assert (counts(fake)[0], *split.values()) == (read, short, long)
    assert fake.requests[-1].input_units == pytest.approx(0.1 * read + 1.25 * short + 2.5 * long)


def test_lookup_is_only_at_the_boundaries_in_the_request(fake):
    send(fake, part(2000, ttl="30m"))
    assert bill(fake, part(2000), part(10, ttl="30m")) == (0, 2010)
    assert bill(fake, part(2000, ttl="30m"), part(10, "b", "30m")) == (2000, 10)
    assert bill(fake, part(2000)) == (0, 0)


@pytest.mark.parametrize(("turns", "read"), [(20, 2000), (21, 0)])
def test_implicit_mode_looks_at_twenty_earlier_message_ends(fake, turns, read):
    assert bill(fake, part(2000), options=None) == (0, 2000)
    assert bill(fake, part(2000), *[part(1)] * turns, options=None)[0] == read


def test_only_the_latest_four_breakpoints_are_written(fake):
    send(fake, part(2000, ttl="30m"), *[part(1, ttl="30m")] * 4)
    assert bill(fake, part(2000, ttl="30m")) == (0, 2000)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"prompt_cache_key": "k"}, "prompt_cache_key_changed"),
        ({"reasoning": {"effort": "low"}}, "reasoning_effort_changed"),
        ({"instructions": "New"}, "input_changed"),
    ],
)
def test_a_change_misses_and_is_diagnosed(fake, change, reason):
    options = {"comparison_response_id": send(fake, part(2000, ttl="30m"))["id"]}
    response = send(fake, part(2000, ttl="30m"), options=options, **change)
    assert (counts(fake)[0], response["prompt_cache_diagnostics"]["reason"]) == (0, reason)


def test_prewarm_writes_and_says_nothing(fake):
    assert send(fake, part(2000), options={"prewarm": True})["output"] == []
    assert bill(fake, part(2000), options=None) == (2000, 0)


def test_a_stored_response_can_be_continued(fake):
    previous = send(fake, part(2000), options=None)["id"]
    assert bill(fake, part(10), options=None, previous_response_id=previous)[0] == 2000


def test_a_history_that_reuses_a_call_id_is_accepted(fake):
    call = AIMessage("", tool_calls=[{"name": "f", "args": {}, "id": "c"}])
    history = ["Hi", *[call, ToolMessage("Done", tool_call_id="c")] * 2]
    assert fake.chat_model("openai:gpt-5.6-sol", use_responses_api=True).invoke(history).text


def older(fake, content, model="gpt-4.1", **body):
    post(fake, "chat", model=model, messages=[{"role": "user", "content": content}], **body)
    return counts(fake)[0]


@pytest.mark.parametrize(("model", "read"), [("gpt-4.1", 2944), ("gpt-5.5", 2048)])
def test_older_models_read_a_common_prefix_in_steps(fake, model, read):
    assert [older(fake, words(3000) + words(500, end), model) for end in "bc"] == [0, read]


def test_a_busy_key_spills_to_a_cold_machine(fake):
    reads = [older(fake, words(1024), prompt_cache_key="k") for _ in range(16)]
    assert reads == [0, *[1024] * 14, 0]


@pytest.mark.parametrize(("retention", "read"), [("in_memory", 0), ("24h", 1024)])
def test_retention(fake, retention, read):
    older(fake, words(1024), prompt_cache_retention=retention)
    fake.clock.advance(900)
    assert older(fake, words(1024)) == read


@pytest.mark.parametrize(
    ("content", "body", "error"),
    [
        (part(1, ttl="30m", kind="text"), {"model": "gpt-5.5"}, "breakpoint is not supported"),
        (text(1), {"model": "gpt-5.5", "prompt_cache_options": EXPLICIT}, "not supported"),
        (text(1), {"model": "gpt-4o", "prompt_cache_retention": "24h"}, "not supported"),
        (text(1), {"prompt_cache_options": {"prewarm": True}}, "Unknown parameter"),
        (part(1, ttl="12h", kind="text"), {}, "supported values are 30m"),
        (text(1, ttl="5m"), {}, "content[0].cache_control"),
        (text(1), {"cache_control": {"type": "ephemeral"}}, "Unknown parameter"),
    ],
)
def test_refusals_on_chat_completions(fake, content, body, error):
    response = post(fake, "chat", **{"model": "gpt-5.6-sol", "messages": [user(content)], **body})
    assert error in response["error"]["message"]


def test_another_vendors_encrypted_reasoning_is_refused(fake):
    options = {"use_responses_api": True, "reasoning": {"effort": "low"}}
    reply = fake.chat_model("azure_openai:gpt-5.6-sol", **options).invoke("Hi")
    with pytest.raises(Exception, match="could not be verified"):
        fake.chat_model("openai:gpt-5.6-sol", **options).invoke(["Hi", reply, "Again"])


@pytest.mark.parametrize(("model", "read"), [("gpt-5.6-sol", 5000), ("gpt-6.2-sol", 2000)])
def test_newer_models_never_cache_top_level_instructions(fake, model, read):
    for _ in range(2):
        post(fake, "responses", model=model, instructions=words(3000), input=words(2000))
    assert (fake.requests[-1].input_tokens, counts(fake)) == (5000, (read, 0))


@pytest.mark.parametrize(
    ("following", "accepted"),
    [
        (lambda message: [message], True),
        (lambda message: [{**message, "id": None}], True),
        (lambda message: [{"role": "assistant", "content": "Rewritten."}], False),
        (lambda message: [{"type": "message", **user(part(1))}], False),
        (lambda message: [], False),
    ],
)
def test_reasoning_needs_the_item_that_followed_it(fake, following, accepted):
    thought, message = send(fake, part(1), reasoning={"effort": "low"})["output"]
    post(
        fake, "responses", model="gpt-5.6-sol", input=[user(part(1)), thought, *following(message)]
    )
    error = fake.requests[-1].error
    assert error is None if accepted else "without its required following item" in error
