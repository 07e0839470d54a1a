"""The model is offered exactly the current tools, and those that change do not cost the cache."""

import json
from itertools import pairwise

import httpx2
import pytest
from langchain_anthropic import ChatAnthropic

from tests.appending.chat import OPUS, RULES, SONNET, Chat, blocks
from tests.engine.applications import as_text

SECRET = "x7Kq-2mVd-9sLp-4hTz"
RESPONSES = {"use_responses_api": True}
WITH_A_FORM = [
    (OPUS, {}),
    ("vertex:claude-opus-4-8", {}),
    ("openai:gpt-6.2-sol", RESPONSES),
    ("openai:gpt-5.5", RESPONSES),
]
GROWING = [["lookup", "a", "b", "c"][:count] for count in (1, 2, 2, 3, 4, 4)]
FLAPPING = [["lookup", *names] for names in ("ab", "cd", "ae", "fb", "gh", "ca")]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(("spec", "options"), WITH_A_FORM)
def test_tools_that_accumulate_stay_where_they_were_first_offered(spec, options, workers, fake):
    secret = SECRET if spec.startswith("vertex") else None  # its token rotates, so is not a key
    chat = Chat(fake, spec, options, workers=workers, secret=secret)
    sent = [chat.turn(RULES * 2, tools, calls=True, size=2500) for tools in GROWING]
    assert [sorted(each.tools) for each in sent] == list(map(sorted, GROWING))
    assert all(b.read_tokens >= a.input_tokens - 2048 for a, b in pairwise(sent))
    assert [call.appended for call in chat.calls] == [None, "+a", None, "+b", "+c", None]


def test_they_keep_the_thinking_too(fake):
    chat = Chat(fake, SONNET)
    sent = [chat.turn(RULES, tools, calls=True) for tools in GROWING]
    assert (len(sent[-1].thinking), fake.refusals) == (5, [])


@pytest.mark.parametrize("store", [list, as_text])
@pytest.mark.parametrize(("spec", "options"), WITH_A_FORM)
def test_tools_that_come_and_go_travel_last(spec, options, store, fake):
    chat = Chat(fake, spec, options, store)
    sent = [chat.turn(RULES * 2, tools, calls=True, size=2500) for tools in FLAPPING]
    assert [sorted(each.tools) for each in sent] == list(map(sorted, FLAPPING))
    assert sent[-1].read_tokens > 0.7 * sent[-1].input_tokens
    assert b'"h"' not in sent[-1].raw


@pytest.mark.parametrize(
    ("spec", "bound"),
    [
        ("anthropic:claude-sonnet-4-6", {}),
        (OPUS, {"tool_choice": "lookup"}),
        ("bedrock_converse:us.anthropic.claude-opus-4-8", {}),
        ("openrouter:openai/gpt-5.6-sol", {}),
        ("deepseek:deepseek-chat", {}),
    ],
)
def test_where_no_form_is_known_to_be_honoured_they_go_as_written(spec, bound, fake):
    chat = Chat(fake, spec)
    for tools in FLAPPING[:3]:
        sent = chat.turn(RULES, tools, **bound)
    assert (sent.tools, fake.refusals) == (FLAPPING[2], [])
    assert chat.calls[-1].rebuilt == "this route has no form for the change"


def test_a_change_of_effort_is_sent_as_written(fake):
    chat = Chat(fake, SONNET)
    sent = [chat.turn(RULES, output_config={"effort": effort}) for effort in ("low", "max")][-1]
    assert sent.body["output_config"] == {"effort": "max"}
    assert all(message["role"] != "system" for message in sent.body["messages"])


def test_the_betas_join_the_callers_own(fake):
    chat = Chat(fake, options={"betas": ["their-own"]})
    sent = [chat.turn(RULES, tools) for tools in GROWING[:2]][-1]
    assert sent.headers["anthropic-beta"].split(",")[0] == "their-own"
    assert "inline-tools" in sent.headers["anthropic-beta"]


def test_nothing_follows_the_results_while_a_server_tool_is_open(fake):
    """Each reply answers the last fetch and asks for another, so counting blocks would balance."""
    bodies = []

    def host(request):
        bodies.append(json.loads(request.content))
        step, error = (
            len(bodies),
            {"type": "web_fetch_tool_result_error", "error_code": "unavailable"},
        )
        content = [
            {"type": "web_fetch_tool_result", "tool_use_id": f"srv_{step - 1}", "content": error},
            {"type": "server_tool_use", "id": f"srv_{step}", "name": "web_fetch", "input": {}},
            {"type": "tool_use", "id": f"call_{step}", "name": "lookup", "input": {}},
        ]
        usage = {"input_tokens": len(request.content) // 4, "output_tokens": 9}
        reply = {"id": "m", "type": "message", "role": "assistant", "model": "claude-opus-4-8"}
        reply |= {"content": content[step == 1 :], "stop_reason": "tool_use", "usage": usage}
        return httpx2.Response(200, json=reply)

    chat = Chat(fake)
    chat.turn("Unused.")
    chat.start_again()
    chat.model = ChatAnthropic(model="claude-opus-4-8", api_key="x")
    chat.model._client._client = httpx2.Client(transport=httpx2.MockTransport(host))
    for minute, tools in enumerate(GROWING[:4]):
        chat.turn(f"{RULES}Time: 09:0{minute}", tools)
    last = bodies[-1]
    assert [block["type"] for block in last["messages"][-1]["content"]] == ["tool_result"]
    assert len(last["tools"]) == 3
    assert blocks(type("Sent", (), {"body": last})) == ["Time: 09:03"]
