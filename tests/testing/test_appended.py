"""Changes that are appended to a conversation: what they keep, and when they are refused."""

import pytest
from langchain_core.messages import HumanMessage, SystemMessage

from tests.testing.bodies import assistant, counts, post, text, user, words

CHANGES, INLINE = "mid-conversation-tool-changes-2026-07-01", "inline-tools-2026-09-15"
CLEAR = "mid-conversation-system-clear-at-2026-08-21"
EFFORT = "mid-conversation-output-config-2026-07-01"
VERTEX = "https://v/publishers/anthropic/models/claude-sonnet-5-5:rawPredict"
BEDROCK = "https://b/model/us.anthropic.claude-sonnet-5-5"
F, G, H = ({"name": name, "input_schema": {"type": "object"}} for name in "fgh")
TOOLS = [F, {**G, "defer_loading": True}]
ASK, ANSWER = user(text(1)), assistant(text(1))


def system(*content, **fields):
    return {"role": "system", "content": list(content), **fields}


def change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


def define(tool):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}


NOTE = system(text(100), clear_at="next_user_message")
LOW = system(output_config={"effort": "low"})
FORMS = {
    "text": (system(text(5)), "", ["f"]),
    "addition": (system(change("addition", "g")), CHANGES, ["f", "g"]),
    "removal": (system(change("removal", "f")), CHANGES, []),
    "definition": (system(define(H), change("removal", "f")), INLINE, ["h"]),
    "turn-scoped": (NOTE, CLEAR, ["f"]),
    "effort": (LOW, EFFORT, ["f"]),
}


def claude(fake, *messages, betas=(CHANGES, INLINE, CLEAR, EFFORT), api="claude", **body):
    usual = {"model": "claude-sonnet-5-5", "max_tokens": 99, "tools": TOOLS}
    usual |= {"cache_control": {"type": "ephemeral"}}
    return post(fake, api, {"anthropic-beta": ",".join(betas)}, messages=messages, **usual | body)


@pytest.mark.parametrize("api", ["claude", VERTEX])
@pytest.mark.parametrize("form", FORMS)
def test_claude_keeps_its_cache_and_its_thinking(fake, form, api):
    update, beta, offered = FORMS[form]
    history = [user(text(1000))]
    for appended in [], [update], []:
        history += appended
        response = claude(fake, *history, betas=[beta] * (update in history), api=api)
        if appended and (api, beta) == (VERTEX, INLINE):
            assert INLINE in fake.refusals[0].error
            return
        history += [assistant(*response["content"]), ASK]
    first, second, third = fake.requests
    assert second.read_tokens == first.input_tokens
    assert third.read_tokens == second.read_tokens + second.write_tokens
    assert (first.tools, third.tools, len(third.thinking)) == (["f"], offered, 2)
    history.remove(update)
    assert (
        "bound to a different" in claude(fake, *history, betas=[beta], api=api)["error"]["message"]
    )


@pytest.mark.parametrize("form", [form for form in FORMS if FORMS[form][1]])
def test_each_form_needs_its_beta(fake, form):
    claude(fake, ASK, FORMS[form][0], betas=[])
    assert len(fake.refusals) == 1


@pytest.mark.parametrize(
    ("messages", "body", "error"),
    [
        ([ASK, system(text(1))], {"model": "claude-sonnet-5"}, "not supported"),
        ([ASK, LOW], {"model": "claude-fable-5"}, "per-turn effort"),
        ([ASK, LOW], {"thinking": {"type": "between_tools"}}, "cannot change"),
        (
            [ASK, LOW],
            {"model": "claude-haiku-5-5", "thinking": {"type": "disabled"}},
            "cannot change",
        ),
        ([ASK], {"tools": TOOLS[1:]}, "at least one tool"),
        ([ASK, system(text(1)), ASK], {}, "must follow"),
        ([ASK, ANSWER, LOW, system(text(1)), ASK], {}, "must follow"),
        ([ASK, system()], {}, "needs content"),
        ([user(change("removal", "f"))], {}, "belongs in"),
        ([ASK, system(change("addition", "h"))], {}, "tool_reference_unresolved"),
        ([ASK, system(define({"name": "f", "type": "bash_20250124"}))], {}, "tool_name_conflict"),
        ([ASK, {**NOTE, "content": [change("removal", "f")]}], {}, "text blocks only"),
        ([ASK, {**NOTE, "content": [text(1, ttl="5m")]}], {}, "cache_control is not"),
        ([ASK, {**NOTE, **LOW, "content": "a"}], {}, "output_config is not"),
    ],
)
def test_claudes_refusals(fake, messages, body, error):
    assert error in str(claude(fake, *messages, **body)["error"])


def test_effort_alone_may_stand_anywhere_but_not_for_sonnet_on_bedrock(fake):
    messages = [LOW, ASK, ANSWER, LOW, ASK]
    assert "content" in claude(fake, *messages)
    body = {"messages": messages, "max_tokens": 9, "anthropic_beta": [EFFORT]}
    assert "per-turn effort" in post(fake, f"{BEDROCK}/invoke", **body)["message"]


def test_cleared_text_is_free_and_a_deferred_tool_is_billed_when_offered(fake):
    for update in [], [NOTE], [system(change("addition", "g"))]:
        claude(fake, ASK, *update, ANSWER, ASK)
    plain, cleared, offered = (sent.input_tokens for sent in fake.requests)
    assert plain == cleared < offered - 20


def test_the_first_tool_of_all_costs_one_miss(fake):
    claude(fake, user(text(1000)), tools=[])
    claude(fake, user(text(1000)), system(define(H)), tools=[])
    assert counts(fake)[0] == 0


@pytest.mark.parametrize(("betas", "offered"), [([CHANGES], ["g"]), ([], None)])
def test_converse_changes_tools(fake, betas, offered):
    tools = [{"toolSpec": {"name": name, "inputSchema": {"json": {}}}} for name in "fg"]
    changes = [
        {f"tool{kind}": {"tool": {"name": n}}}
        for kind, n in [("Removal", "f"), ("Removal", "g"), ("Addition", "g")]
    ]
    post(
        fake,
        f"{BEDROCK}/converse",
        messages=[
            user({"text": "Hi"}),
            system(*changes),
            assistant({"text": "Yes"}),
            user({"text": "Go"}),
        ],
        toolConfig={"tools": tools},
        additionalModelRequestFields={"anthropic_beta": betas},
    )
    assert (None if fake.refusals else fake.requests[0].tools) == offered


def test_converse_cannot_end_with_a_system_message(fake):
    response = post(
        fake, f"{BEDROCK}/converse", messages=[user({"text": "Hi"}), system({"text": "Be brief."})]
    )
    assert "must end with a user" in response["message"]


def test_langchains_own_tool_changes_are_accepted(fake):
    model = fake.chat_model("anthropic:claude-sonnet-5-5").bind_tools([F, G])
    model.invoke([HumanMessage("Hi"), SystemMessage([change("removal", "f")])])
    assert fake.requests[0].tools == ["g"]


@pytest.mark.parametrize(
    "spec", ["google_genai:gemini-2.5-flash", "openai:gpt-4o", "openrouter:anthropic/claude-opus-5"]
)
def test_every_api_records_its_tools(fake, spec):
    tool = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
    fake.chat_model(spec).bind_tools([tool]).invoke("Hi")
    assert fake.requests[0].tools == ["f"]


def function(name):
    return {"type": "function", "name": name}


def update(**fields):
    return {"type": "configuration_update", **fields}


def gpt(fake, *items, **body):
    usual = {"model": "gpt-6.2-sol", "tools": [function("f"), function("g")]}
    opening = {"role": "user", "content": words(2000)}
    return post(fake, "responses", input=[opening, *items], **usual | body)


def allow(*names):
    return {"type": "allowed_tools", "mode": "auto", "tools": [*map(function, names)]}


HIGH = update(reasoning={"effort": "high"})
ADDITIONAL = {"type": "additional_tools", "role": "developer", "tools": [function("h")]}


@pytest.mark.parametrize(
    ("items", "body", "offered"),
    [
        ([{"role": "developer", "content": "Be brief."}], {}, "fg"),
        ([HIGH], {}, "fg"),
        ([ADDITIONAL], {}, "fgh"),
        ([ADDITIONAL], {"tool_choice": allow("g", "h")}, "gh"),
        (
            [update(tools={"add": [{"definition": function("h")}], "remove": [function("f")]})],
            {},
            "gh",
        ),
        ([update(tools={"replace": [{"reference": function("g")}]})], {}, "g"),
    ],
)
def test_gpt_keeps_its_cache(fake, items, body, offered):
    gpt(fake)
    gpt(fake, *items, **body)
    assert counts(fake)[0] == fake.requests[0].input_tokens
    assert fake.requests[1].tools == list(offered)


def test_an_older_gpt_takes_additional_tools(fake):
    gpt(fake, ADDITIONAL, model="gpt-5")
    assert fake.requests[0].tools == list("fgh")


def test_a_hosted_tool_search_has_no_call_id_and_offers_what_it_found(fake):
    hosted, tool = (
        {"call_id": None, "execution": "server"},
        {**function("h"), "defer_loading": True},
    )
    call = {"type": "tool_search_call", "arguments": {}, **hosted}
    gpt(fake, call, {"type": "tool_search_output", "tools": [tool], **hosted}, tools=[tool])
    assert fake.requests[0].tools == ["h"]


def test_updates_last_in_a_stored_history(fake):
    response = gpt(fake, ADDITIONAL, HIGH)
    later = gpt(fake, previous_response_id=response["id"])
    assert (fake.requests[-1].tools, later["output"][0]["type"]) == (list("fgh"), "reasoning")


@pytest.mark.parametrize(
    ("items", "body", "error"),
    [
        ([HIGH, HIGH], {}, "adjacent"),
        ([HIGH], {"model": "gpt-5.6-sol"}, "not supported"),
        ([HIGH], {"truncation": "auto"}, "truncation"),
        ([update()], {}, "needs one of"),
        ([update(tools={"replace": [], "add": []})], {}, "'replace'"),
        ([update(tools={"remove": [function("h")]})], {}, "not found"),
        ([{**ADDITIONAL, "role": "user"}], {}, "only 'developer'"),
        ([{**ADDITIONAL, "prompt_cache_breakpoint": {"mode": "explicit"}}], {}, "Unknown"),
        ([], {"tool_choice": allow("h")}, "not found"),
        ([ADDITIONAL], {"model": "gpt-5", "tool_choice": allow("h")}, "not found"),
        ([ADDITIONAL], {"model": "gpt-5.4", "tool_choice": function("h")}, "not found"),
    ],
)
def test_gpts_refusals(fake, items, body, error):
    assert error in gpt(fake, *items, **body)["error"]["message"]


def test_chat_completions_narrows_its_tools(fake):
    f, g = ({"type": "function", "function": {"name": name}} for name in "fg")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [g]}}
    response = post(fake, "chat", model="gpt-5.2", messages=[ASK], tools=[f, g], tool_choice=choice)
    assert response["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "g"
    assert fake.requests[0].tools == ["g"]
    post(
        fake, "openrouter", model="openai/gpt-5.2", messages=[ASK], tools=[f, g], tool_choice=choice
    )
    assert fake.requests[1].tools == ["f", "g"]
