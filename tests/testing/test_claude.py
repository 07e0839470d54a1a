"""Claude's cache rules, refusals and prices."""

import pytest

from langcache.testing import Assumptions, FakeProvider, Reply
from tests.testing.bodies import assistant, counts, post, text, user, words

MARKER = {"type": "ephemeral"}
CALL = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "r"}
TOOLS = [{"name": "f", "input_schema": {"type": "object"}}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def send(fake, *messages, api="claude", **body):
    usual = {"model": "claude-sonnet-5-5", "max_tokens": 2000}
    return post(fake, api, messages=messages, **{**usual, **body})


def bill(fake, *messages, **body):
    send(fake, *messages, **body)
    return counts(fake)


def test_mixed_lifetimes_are_billed_by_the_documented_formula(fake):
    prompt = user(text(1000, ttl="1h"), text(500, ttl="5m"), text(100))
    usage = send(fake, prompt)["usage"]
    assert usage["input_tokens"] == 100
    assert list(usage["cache_creation"].values()) == [500, 1000]
    assert bill(fake, prompt) == (1500, 0)
    assert [sent.input_units for sent in fake.requests] == pytest.approx([2725, 175])
    assert fake.cost_usd == pytest.approx(2900 * 2e-6 + 28 * 10e-6)


def test_a_string_is_one_block_and_a_divided_block_is_another_prefix(fake):
    bill(fake, user(text(1000, ttl="5m")))
    assert bill(fake, {"role": "user", "content": words(1000)}, cache_control=MARKER) == (1000, 0)
    assert bill(fake, user(text(400), text(600, ttl="5m"))) == (0, 1000)
    assert bill(fake, user(text(1000))) == (0, 0)


@pytest.mark.parametrize(("model", "least"), [("sonnet-5-5", 512), ("haiku-4-5-20251001", 4096)])
def test_minimum(fake, model, least):
    assert bill(fake, user(text(least - 1, ttl="5m")), model=f"claude-{model}") == (0, 0)
    assert bill(fake, user(text(least, ttl="5m")), model=f"claude-{model}") == (0, least)


@pytest.mark.parametrize(("gap", "read"), [(19, 1000), (20, 0)])
def test_lookback(fake, gap, read):
    bill(fake, user(text(1000, ttl="5m")))
    assert bill(fake, user(text(1000), *[text(1)] * gap), cache_control=MARKER)[0] == read


@pytest.mark.parametrize(
    ("api", "read"),
    [("claude", 1000), ("https://v/publishers/anthropic/models/claude-sonnet-5-5:rawPredict", 0)],
)
def test_only_the_direct_api_counts_a_run_of_tool_blocks_once(fake, api, read):
    calls = assistant(*({**CALL, "id": f"c{n}"} for n in range(15)))
    results = user(*({**RESULT, "tool_use_id": f"c{n}"} for n in range(15)))
    bill(fake, user(text(1000, ttl="5m")), api=api)
    assert bill(fake, user(text(1000)), calls, results, api=api, cache_control=MARKER)[0] == read


def test_the_lifetime_runs_from_the_start_of_the_last_request():
    fake, reads = FakeProvider(latency=100), []
    for pause in (0, 200, 200, 201):
        fake.clock.advance(pause)
        reads.append(bill(fake, user(text(1000, ttl="5m")))[0])
    assert reads == [0, 1000, 1000, 0]


def test_a_short_hit_does_not_count_if_a_later_long_marker_misses(fake):
    bill(fake, user(text(1000, ttl="1h"), text(500, ttl="5m")))
    assert bill(fake, user(text(1000), text(500), text(100, ttl="1h"))) == (1000, 600)
    assert fake.requests[-1].long_write_tokens == 600
    fake.clock.advance(3000)
    assert bill(fake, user(text(1000), text(500), text(100, ttl="1h"))) == (1600, 0)


def test_a_long_marker_on_a_short_entry_reads_it_and_renews_it_for_five_minutes(fake):
    bill(fake, user(text(1000, ttl="5m")))
    assert bill(fake, user(text(1000, ttl="1h"))) == (1000, 0)
    fake.clock.advance(301)
    assert bill(fake, user(text(1000, ttl="1h"))) == (0, 1000)


@pytest.mark.parametrize(("lenient", "read"), [(False, 0), (True, 1000)])
def test_a_hit_does_not_renew_the_entries_inside_it(lenient, read):
    fake = FakeProvider(assume=Assumptions(markers_behind_hit_are_kept=lenient))
    for letter in "bbc":
        bill(fake, user(text(1000, ttl="5m"), text(10, letter, "5m")))
        fake.clock.advance(200)
    assert counts(fake)[0] == read


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ({"output_config": {"effort": "high"}, "temperature": 0.5}, 0),
        ({"tool_choice": {"type": "none"}}, 1000),
        ({"output_config": {"effort": "low"}}, None),
        ({"speed": "fast"}, None),
        ({"tools": []}, None),
        ({"model": "claude-sonnet-5"}, None),
    ],
)
def test_what_a_setting_invalidates(fake, change, lost):
    body = {"tools": TOOLS, "system": [text(1000, ttl="5m")]}
    size = sum(bill(fake, user(text(1000, ttl="5m")), **body))
    found = bill(fake, user(text(1000, ttl="5m")), **{**body, **change})[0]
    assert found == (0 if lost is None else size - lost)


def test_an_image_invalidates_the_messages(fake):
    bill(fake, user(text(1000, ttl="5m")))
    assert bill(fake, user(text(1000, ttl="5m"), IMAGE)) == (0, 1000)


@pytest.mark.parametrize(
    ("messages", "body", "error"),
    [
        ([user(*[text(1, ttl="5m")] * 5)], {}, "Found 5"),
        ([user(*[text(1, ttl="5m")] * 4)], {"cache_control": MARKER}, "Found 5"),
        ([user(text(1, ttl="5m"), text(1, ttl="1h"))], {}, "must not come after"),
        ([user(text(1, ttl="1h"))], {"cache_control": MARKER}, "differs"),
        ([user(text(1, ttl="30m"))], {}, "'5m' or '1h'"),
        ([user(text(0, ttl="5m"))], {}, "cannot be set for empty text"),
        ([user(text(1, "\n"))], {}, "non-whitespace"),
        ([user({**text(1), "prompt_cache_breakpoint": {}})], {}, "Extra inputs"),
        ([user(text(1))], {"prompt_cache_key": "k"}, "Extra inputs"),
        ([user(text(1)), assistant(CALL)], {}, "without `tool_result`"),
        ([user(text(1)), assistant(CALL), user(text(1), RESULT)], {}, "without `tool_result`"),
        ([user(RESULT)], {}, "unexpected `tool_use_id`"),
        ([user(text(1)), assistant({**CALL, "id": "a.b"})], {}, "should match pattern"),
        ([assistant(CALL), user({**RESULT, "content": [text(1, ttl="5m")]})], {}, "within"),
        ([assistant({"type": "thinking", "thinking": "", "signature": "x"})], {}, "`signature`"),
        ([{"role": "system", "content": "s"}, user(text(1))], {}, "must follow"),
        ([user(text(1))], {"max_tokens": 0, "stream": True}, "max_tokens: 0"),
        ([user(text(1))], {"tools": TOOLS, "tool_choice": {"type": "any"}}, "not supported"),
        ([user(text(200_001))], {"model": "claude-haiku-4-5"}, "prompt is too long"),
        ([{"role": "user"}], {}, "content: Field required"),
    ],
)
def test_refusals(fake, messages, body, error):
    assert error in send(fake, *messages, **body)["error"]["message"]
    assert (len(fake.refusals), fake.cost_usd) == (1, 0)


def test_white_space_may_stand_beside_a_tool_call(fake):
    space = {"type": "text", "text": " "}
    assert "content" in send(fake, user(text(1)), assistant(space, CALL), user(RESULT))


def test_only_tool_results_may_follow_an_open_server_call(fake):
    code = {"type": "server_tool_use", "id": "s", "name": "code_execution", "input": {}}
    done = {"type": "code_execution_tool_result", "tool_use_id": "s", "content": {}}
    history = [user(text(1)), assistant(code, CALL)]
    assert "content" in send(fake, *history, user(RESULT), assistant(done), user(text(1)))
    assert "without a corresponding" in str(send(fake, *history, user(RESULT, text(1))))


def test_a_warming_request_has_no_output_and_takes_no_scripted_reply(fake):
    fake.script("Kept")
    assert send(fake, user(text(1000, ttl="5m")), max_tokens=0)["content"] == []
    assert send(fake, user(text(1000, ttl="5m")))["content"][-1]["text"] == "Kept"
    assert (fake.requests[0].output_tokens, counts(fake)) == (0, (1000, 0))


def test_a_tier_reprices_the_whole_request(fake):
    for size in (100_000, 100_001):
        send(fake, user(text(size)), model="claude-haiku-5-5")
    assert [sent.input_units for sent in fake.requests] == pytest.approx([100_000, 500_005])


@pytest.mark.parametrize(
    ("first", "removed", "accepted"),
    [
        (text(1, ttl="5m"), [], True),
        (text(1), [1], True),
        (text(1), [5], True),
        (text(1), [3], False),
        (text(1, "b"), [], False),
        (text(1, "b"), [1, 3, 5], True),
    ],
)
def test_thinking_is_bound_to_its_prefix(fake, first, removed, accepted):
    history = [user(text(1))]
    for _ in range(3):
        reply = send(fake, *history, model="claude-sonnet-5-6")
        history += [assistant(*reply["content"]), user(text(1))]
    history[0] = user(first)
    for index in removed:
        del history[index]["content"][0]
    send(fake, *history, model="claude-sonnet-5-6")
    error = fake.requests[-1].error
    assert error is None if accepted else "bound to a different conversation" in error


def test_older_models_lose_the_cache_from_their_old_thinking(fake):
    body = {"model": "claude-sonnet-4-5", "cache_control": MARKER, "tools": TOOLS}
    fake.script(Reply(thinking="Hm", tool_calls=[{"name": "f", "id": "a"}]))
    history = [user(text(2000))]
    history += [assistant(*send(fake, *history, **body)["content"]), user(RESULT)]
    opening = bill(fake, *history, **body)[0]
    assert bill(fake, *history, assistant(text(1)), user(text(1)), **body)[0] == opening


def test_diagnostics_name_the_first_change(fake):
    first = send(fake, user(text(1000)), system="A", diagnostics={"previous_message_id": None})
    second = send(fake, user(text(1)), system="B", diagnostics={"previous_message_id": first["id"]})
    assert second["diagnostics"]["cache_miss_reason"]["type"] == "system_changed"
