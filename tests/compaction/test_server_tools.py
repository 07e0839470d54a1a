"""A server tool's call and its result may be in different replies."""

import random

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langcache.compaction.sizes import Sizes, ends_in_open_call
from tests.compaction.helpers import SMALL, summaries
from tests.helpers import SYSTEM, text

FORMS = {
    "anthropic": ("server_tool_use", "web_search_tool_result", "tool_use_id"),
    "mcp": ("mcp_tool_use", "mcp_tool_result", "tool_use_id"),
    "standard": ("server_tool_call", "server_tool_result", "tool_call_id"),
}


def loop(searches, form="anthropic"):
    """Each step calls a client's tool, and those in `searches` a server's too."""
    call, result, link = FORMS[form]
    history = [HumanMessage("Research tulips.")]
    for step, searched in enumerate(searches):
        blocks = [{"type": "text", "text": "Looking."}]
        if step and searches[step - 1]:
            blocks.insert(0, {"type": result, link: f"srvtoolu_{step - 1}", "content": []})
        if searched:
            blocks.append(
                {"type": call, "id": f"srvtoolu_{step}", "name": "web_search", "input": {}}
            )
        history += [
            AIMessage(blocks, tool_calls=[{"name": "look", "args": {}, "id": f"toolu_{step}"}]),
            ToolMessage(text(1000, step), tool_call_id=f"toolu_{step}"),
        ]
    return history


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(5))
def test_no_cut_parts_a_call_from_its_result(form, seed):
    searches = random.Random(seed).choices([True, False], k=12)
    history = loop(searches, form)

    expected = [1 + 2 * step for step in range(12) if not (step and searches[step - 1])]
    assert Sizes(0, [], history, 1, None).boundaries() == expected
    assert ends_in_open_call(history) == searches[-1]


def test_a_summary_is_asked_for_where_no_call_is_open(fake, cache):
    model = fake.chat_model("anthropic:claude-sonnet-5")
    history, send = loop([False] * 3 + [True] * 6), cache.wrap(model, compact=SMALL).invoke

    for end in range(1, len(history) + 1, 2):
        send([SYSTEM, *history[:end]])

    assert summaries(fake)
    for request in fake.requests:
        opened = request.raw.count(b'"server_tool_use"') - request.raw.count(b"search_tool_result")
        assert opened == 0 if request in summaries(fake) else opened in (0, 1)


def test_a_run_of_code_stays_open_while_it_calls_the_clients_tools():
    history = loop([False, True, False, False, False])
    history[5].content.pop(0)  # the result has not come
    for reply in history[5::2]:
        caller = {"type": "code_execution_20250825", "tool_id": "srvtoolu_1"}
        reply.content.append({"type": "tool_use", "id": "toolu", "input": {}, "caller": caller})

    assert Sizes(0, [], history, 1, None).boundaries() == [1, 3]
    assert ends_in_open_call(history)
