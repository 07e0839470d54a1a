"""Claude's signed thinking, and what it is bound to."""

import base64
import json
import re

import pytest
from langchain_core.messages import HumanMessage, SystemMessage

from langcache.testing import Assumptions, FakeProvider, Reply
from tests.testing.bodies import URLS, assistant, counts, post, text, user

BOUND = "bound to a different conversation"
BETA = {"anthropic-beta": "thinking-binding-controls-2026-08-01"}
F, G = ({"name": name, "input_schema": {"type": "object"}} for name in "fg")
VERTEX = "https://v/publishers/anthropic/models/{}:rawPredict"


def send(fake, *messages, api="claude", headers=BETA, **body):
    usual = {"model": "claude-sonnet-5-5", "max_tokens": 2000}
    return post(fake, api, headers, messages=messages, **usual | body)


def follow_up(fake, before, after):
    history = [user(text(1))]
    history += [assistant(*send(fake, *history, **before)["content"]), user(text(1))]
    return history, send(fake, *history, **{**before, **after})


def on_mismatch(behavior):
    return {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": behavior}}


@pytest.mark.parametrize(
    ("model", "binds"),
    [
        ("claude-sonnet-5", False),
        ("claude-opus-5", False),
        ("claude-2.1", False),
        ("claude-sonnet-5-5", True),
        ("claude-haiku-5-5", True),
        ("claude-haiku-10", True),
        ("claude-ballad-6", True),
    ],
)
def test_which_models_bind_their_thinking(fake, model, binds):
    _, response = follow_up(fake, {"model": model, "system": "A"}, {"system": "B"})
    assert (BOUND in str(response)) == binds


@pytest.mark.parametrize(
    ("spec", "refused"),
    [
        ("anthropic:claude-sonnet-5-5", True),
        ("vertex:claude-sonnet-5-5", True),
        ("bedrock:us.anthropic.claude-sonnet-5-5", True),
        ("bedrock_converse:us.anthropic.claude-haiku-5-5", True),
        ("anthropic_bedrock:us.anthropic.claude-sonnet-5-5", True),
        ("openrouter:anthropic/claude-sonnet-5.5", False),
    ],
)
def test_dividing_a_text_is_a_change_on_every_platform_that_checks(fake, spec, refused):
    model, system = fake.chat_model(spec, max_tokens=100), SystemMessage("Be brief.")
    whole = HumanMessage("One.Two.")
    divided = HumanMessage([{"type": "text", "text": part} for part in ("One.", "Two.")])
    rest = [model.invoke([system, whole]), HumanMessage("More.")]
    model.invoke([system, whole, *rest])
    assert b"signature" in fake.requests[-1].raw
    if refused:
        with pytest.raises(Exception, match=BOUND):
            model.invoke([system, divided, *rest])
    else:
        assert model.invoke([system, divided, *rest]).text


@pytest.mark.parametrize(
    ("after", "accepted"),
    [
        ({"tools": [G, F]}, False),
        ({"tools": [dict(reversed(F.items())), G]}, True),
        ({"tools": [F, G, {**F, "name": "h", "defer_loading": True}]}, True),
        ({"system": "A\n"}, True),
        ({"tools": [F]}, False),
        ({"tools": [F, {**G, "description": "New."}]}, False),
    ],
)
def test_what_counts_as_a_change(fake, after, accepted):
    _, response = follow_up(fake, {"tools": [F, G], "system": "A"}, after)
    assert (BOUND not in str(response)) == accepted


@pytest.mark.parametrize(
    ("model", "mode", "tools", "opening"),
    [
        ("claude-sonnet-5-5", "disabled", [], None),
        ("claude-sonnet-5-5", "between_tools", [], "text"),
        ("claude-sonnet-5-5", "between_tools", [F], "thinking"),
        ("claude-sonnet-5-6", "between_tools", [], None),
        ("claude-haiku-5-5", "disabled", [], "text"),
    ],
)
def test_turning_thinking_down(fake, model, mode, tools, opening):
    response = send(fake, user(text(1)), model=model, thinking={"type": mode}, tools=tools)
    assert opening == (None if fake.refusals else response["content"][0]["type"])


def test_a_reply_may_skip_thinking(fake):
    fake.script(Reply("Yes.", skips_thinking=True))
    assert send(fake, user(text(1)))["content"] == [{"type": "text", "text": "Yes."}]


def test_an_older_account_reads_unbound_thinking_unless_the_check_applies():
    fake = FakeProvider(assume=Assumptions(enforces_bound_thinking=False))
    _, response = follow_up(fake, {"system": "A"}, {"system": "B"})
    assert [each["type"] for each in response["input_transformations"]] == [
        "thinking_mismatch_allowed"
    ]
    follow_up(fake, {"system": "A"}, {})
    assert fake.requests[1].input_tokens == fake.requests[3].input_tokens
    always = [{"model": f"claude-{name}"} for name in ("sonnet-5-6", "mythos-5-1", "fable-5-2")]
    for before in {"thinking": on_mismatch("error")}, *always:
        assert BOUND in str(follow_up(fake, {"system": "A", **before}, {"system": "B"})[1])


def test_drop_block_spares_the_thinking_that_came_after_the_change(fake):
    after = {"system": "B", "thinking": on_mismatch("drop_block")}
    history, response = follow_up(fake, {"system": "A"}, after)
    later = send(fake, *history, assistant(*response["content"]), user(text(1)), **after)
    dropped = {"type": "thinking_dropped", "reason": "prefix_binding_mismatch"}
    assert later["input_transformations"] == [{**dropped, "path": "messages.1.content.0"}]
    del history[1]["content"][0]
    send(fake, *history, assistant(*response["content"]), user(text(1)), system="B")
    assert len(fake.requests[-1].thinking) == 1


def test_dropped_thinking_is_free_and_the_cache_is_lost_from_there(fake):
    marked = {"cache_control": {"type": "ephemeral"}}
    history = [user(text(1000, ttl="5m"), text(1))]
    history += [assistant(*send(fake, *history)["content"]), user(text(500))]
    send(fake, *history, **marked)
    send(fake, *history, thinking=on_mismatch("drop_block"), **marked)
    whole = fake.requests[-1].input_tokens
    assert counts(fake) == (whole, 0)

    history[0] = user(text(1000, ttl="5m"), text(1, "b"))
    send(fake, *history, thinking=on_mismatch("drop_block"), **marked)
    assert counts(fake) == (1000, whole - 1000 - 7)
    del history[1]["content"][0]
    send(fake, *history, **marked)
    assert counts(fake) == (whole - 7, 0)


@pytest.mark.parametrize(
    ("model", "read"), [("sonnet-5-5", 2000), ("sonnet-5", 2000), ("sonnet-4-6", 0)]
)
def test_stating_adaptive_thinking_keeps_the_cache_where_it_is_the_default(fake, model, read):
    for body in {}, {"thinking": {"type": "adaptive"}}:
        send(fake, user(text(2000, ttl="5m")), model=f"claude-{model}", **body)
    assert counts(fake)[0] == read


def test_thinking_that_was_left_out_cannot_be_put_back(fake):
    ask = user(text(1))
    thought, answer = send(fake, ask)["content"]
    later = assistant(*send(fake, ask, assistant(answer), ask)["content"])
    assert "content" in send(fake, ask, assistant(answer), ask, later, ask)
    error = send(fake, ask, assistant(thought, answer), ask, later, ask)["error"]["message"]
    assert error.startswith("messages.3.content.0") and BOUND in error


@pytest.mark.parametrize(
    ("model", "config", "headers", "error"),
    [
        ("sonnet-5-5", {"type": "adaptive"}, None, "adaptive.block_binding: Extra"),
        ("sonnet-5-5", {"type": "between_tools"}, BETA, "between_tools.block_binding: Extra"),
        ("haiku-5-5", {"type": "disabled"}, BETA, "disabled.block_binding: Extra"),
        ("sonnet-5-5", {}, BETA, "thinking.type: Field required"),
        ("sonnet-5-5", {"type": "enabled", "budget_tokens": 1024}, BETA, "is not supported"),
        ("sonnet-4-5", {"type": "adaptive"}, BETA, "adaptive thinking is not supported"),
        ("sonnet-4-5", {"type": "enabled", "budget_tokens": 1024}, BETA, ""),
    ],
)
def test_what_block_binding_needs(fake, model, config, headers, error):
    config = {**config, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    send(fake, user(text(1)), model=f"claude-{model}", thinking=config, headers=headers)
    assert error in fake.requests[0].error if error else not fake.refusals


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (lambda s: {"signature": s[:-1]}, ": Invalid `signature` in `thinking` block"),
        (
            lambda s: {"signature": s[:30] + "x" + s[31:]},
            ": Invalid `signature` in `thinking` block",
        ),
        (lambda s: {"signature": "Gemini"}, ": Invalid `signature` in `thinking` block"),
        (lambda s: {"signature": ""}, ": Invalid `signature` in `thinking` block"),
        (lambda s: {"thinking": "Edited."}, ": Invalid `signature` in `thinking` block"),
        (lambda s: {"signature": None}, ".thinking.signature: Field required"),
        (
            lambda s: {"signature": "", "thinking": ""},
            ".thinking: each thinking block must contain thinking",
        ),
    ],
)
def test_drop_block_does_not_cover_a_damaged_block(fake, damage, error):
    ask = user(text(1))
    thought, answer = send(fake, ask)["content"]
    reply = assistant(thought | damage(thought["signature"]), answer)
    send(fake, ask, reply, ask, thinking=on_mismatch("drop_block"))
    assert fake.requests[-1].error == f"messages.1.content.0{error}"


def test_the_error_merges_messages_and_the_list_of_drops_does_not(fake):
    history = [user(text(1)), user(text(1)), {"role": "system", "content": "Be brief."}]
    history += [assistant(*send(fake, *history)["content"]), user(text(1))]
    error = send(fake, *history, system="B")["error"]["message"]
    assert error.startswith("messages.1.content.0") and "anthropic-beta" not in error
    assert "anthropic-beta" in send(fake, *history, system="B", headers=None)["error"]["message"]
    response = send(fake, *history, system="B", thinking=on_mismatch("drop_block"))
    assert response["input_transformations"][0]["path"] == "messages.3.content.0"


@pytest.mark.parametrize(
    ("author", "reader", "api", "cause"),
    [
        ("sonnet-5", "opus-5-5", VERTEX, None),
        ("opus-5-5", "opus-5-5", VERTEX, None),
        ("fable-5-1", "opus-5-5", "claude", "model"),
        ("sonnet-5-5", "sonnet-5-5", VERTEX, "organization"),
    ],
)
def test_who_reads_thinking_from_elsewhere(fake, author, reader, api, cause):
    after = {"model": f"claude-{reader}", "api": api.format(f"claude-{reader}")}
    _, response = follow_up(
        fake, {"model": f"claude-{author}", "thinking": {"type": "adaptive"}}, after
    )
    reasons = [each["reason"] for each in response["input_transformations"]]
    assert reasons == ([f"{cause}_binding_mismatch"] if cause else [])
    assert len(fake.requests[-1].thinking) == (cause is None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["claude", "vertex", "invoke", "converse"])
def test_every_host_drops_blocks_and_says_so(fake, api, stream):
    model, betas = "claude-opus-5-5", [*BETA.values()]
    thought, answer = send(fake, user(text(1)), model=model)["content"]
    messages = [user(text(2)), assistant(thought, answer), user(text(1))]
    fields = {"thinking": on_mismatch("drop_block")}
    body, headers = {"messages": messages, "max_tokens": 99, **fields}, {}
    url = f"https://b/model/us.anthropic.{model}/{api}"
    if api == "converse":
        reasoning = {"text": thought["thinking"], "signature": thought["signature"]}
        reply = assistant({"reasoningContent": {"reasoningText": reasoning}}, {"text": "Yes."})
        url += "-stream" * stream
        body = {
            "messages": [user({"text": "Hi"}), reply, user({"text": "More"})],
            "additionalModelRequestFields": {**fields, "anthropic_beta": betas},
            "additionalModelResponseFieldPaths": ["/input_transformations"],
        }
    elif api == "invoke":
        url += "-with-response-stream" * stream
        body["anthropic_beta"] = betas
    else:
        url = VERTEX.format(model) if api == "vertex" else URLS[api]
        body, headers = {**body, "model": model, "stream": stream}, BETA
    chunks = fake.handle("POST", url, headers, json.dumps(body).encode()).chunks
    if api == "invoke" and stream:
        chunks = [base64.b64decode(re.search(rb'"bytes":"(.*?)"', chunk)[1]) for chunk in chunks]
    assert sum(b"thinking_dropped" in chunk for chunk in chunks) == 1
    assert fake.requests[-1].thinking == []
