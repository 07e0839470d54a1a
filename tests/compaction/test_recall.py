"""The tool that fetches what compaction left out."""

import gzip
import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import (
    AIMessage,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from langcache import Compaction, CompactionError, LangCache
from langcache.compaction.recall import ASK_AGAIN
from langcache.compaction.record import CompactionRecord
from langcache.compaction.search import PAGE_CHARS, left_out, search
from langcache.compaction.sizes import Sizes
from langcache.compaction.view import RECALL, kept
from langcache.testing import Reply
from tests.compaction.helpers import GIST, THREAD, asks_for_summary, turns
from tests.helpers import SYSTEM, text
from tests.needs import shared

STRATEGIES = ["summarize", "clear_tool_results", "trim"]


@tool
def read(page: int) -> str:
    """Read a page."""
    return f"{text(500, page)}\nThe code on page {page} is K{page}Z.\n{text(500, -page)}"


def script(fake, *steps):
    """Have the model make these calls, one in each step, and then answer."""
    left = iter(steps)

    def reply(request):
        if asks_for_summary(request):
            return GIST
        name, args = next(left, (None, None))
        return Reply(tool_calls=[{"name": name, "args": args}]) if name else "Done."

    fake.respond = reply


def reads(count):
    return [("read", {"page": page}) for page in range(count)]


def agent_of(cache, model, *others, strategy="summarize", tools=(read,), **options):
    ours = cache.middleware(compact=Compaction(9_000, 1_500, strategy, recall=True))
    return create_agent(model, tools, system_prompt=SYSTEM, middleware=[ours, *others], **options)


def recalled(state):
    return [m.text for m in state["messages"] if m.type == "tool" and m.name == RECALL]


@pytest.mark.parametrize("way", ["invoke", "astream"])
@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_the_agent_fetches_what_was_left_out(fake, cache, model, strategy, way):
    script(fake, *reads(9), (RECALL, {"text": "the CODE on page 1"}), (RECALL, {"text": "K8Z"}))
    agent, question = agent_of(cache, model, strategy=strategy), {"messages": "Audit."}
    if way == "invoke":
        state = agent.invoke(question)
    else:
        items = [item async for item in agent.astream(question, stream_mode=["messages", "values"])]
        state = items[-1][1]
    before, after = turns(fake)[-3:-1]

    assert b"K1Z" not in before.raw and b"K1Z" in after.raw
    assert before.raw.count(RECALL.encode()) > 1
    assert "K8Z" not in recalled(state)[1]  # the model can still see that
    assert not any("K1Z" in repr(m.response_metadata) for m in state["messages"])


def test_the_tool_is_offered_from_the_first_call(fake, cache, model):
    script(fake, (RECALL, {"text": "a"}), *reads(9))

    state = agent_of(cache, model).invoke({"messages": "Audit."})

    offered = [{t["name"]: t["input_schema"] for t in r.body["tools"]} for r in fake.requests]
    assert all(each == offered[0] for each in offered)
    assert offered[0][RECALL]["required"] == ["text"]
    assert offered[0][RECALL]["properties"].keys() == {"text", "page"}
    assert recalled(state) == ["Nothing has been left out of this conversation yet."]


def test_it_cannot_undo_a_redaction(fake, cache, model):
    @wrap_model_call
    def redact(request, handler):
        messages = [
            m.model_copy(update={"content": m.text.replace("K1Z", "[redacted]")})
            if m.type == "tool"
            else m
            for m in request.messages
        ]
        return handler(request.override(messages=messages))

    script(fake, *reads(9), (RECALL, {"text": "code on page 1"}))

    (page,) = recalled(agent_of(cache, model, redact).invoke({"messages": "Audit."}))

    assert "page 1 is [redacted]" in page and "K1Z" not in page


def test_another_worker_runs_the_tool_but_not_for_another_thread(fake, model):
    def worker():
        cache = LangCache(clock=fake.clock)
        return agent_of(cache, model, checkpointer=saver, interrupt_before=["tools"])

    saver, other = InMemorySaver(), {"configurable": {"thread_id": "other"}}
    script(fake, *reads(9), (RECALL, {"text": "code on page 1"}))
    state = worker().invoke({"messages": "Audit."}, THREAD)
    for _ in range(9):
        state = worker().invoke(None, THREAD)
    worker().update_state(other, state, as_node="model")

    assert "K1Z" in recalled(worker().invoke(None, THREAD))[0]
    assert recalled(worker().invoke(None, other)) == [ASK_AGAIN]


def test_bad_arguments_go_back_to_the_model(fake, cache, model):
    script(
        fake, *reads(9), (RECALL, {}), (RECALL, {"text": " "}), (RECALL, {"text": "K", "page": 0})
    )

    pages = recalled(agent_of(cache, model).invoke({"messages": "Audit."}))

    assert "text" in pages[0] and "K1Z" not in pages[0]
    assert pages[1:] == ["Give some text to look for.", "There is no page 0."]


def test_only_the_middleware_can_add_the_tool(cache, model):
    with pytest.raises(ValueError, match=r"needs cache\.middleware"):
        cache.wrap(model, compact=Compaction(recall=True))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("calls", [1, 4])
def test_results_that_cannot_fit_are_shortened(fake, cache, strategy, calls):
    @tool
    def dump(page: int) -> str:
        """Read it all."""
        return (
            f"{text(150_000 // calls, page)} needle{page} {text(150_000 // calls, page)} The end."
        )

    asked = [{"name": "dump", "args": {"page": n}, "id": f"call{n}"} for n in range(calls)]
    replies = iter(
        [
            Reply(tool_calls=asked),
            Reply(tool_calls=[{"name": RECALL, "args": {"text": "needle0"}}]),
            Reply(tool_calls=[{"name": RECALL, "args": {"text": "call0", "page": 2}}]),
            "Done.",
        ]
    )
    fake.respond = lambda request: GIST if asks_for_summary(request) else next(replies)
    model = fake.chat_model("anthropic:claude-haiku-4-5", max_retries=0)
    ours = cache.middleware(compact=Compaction(strategy=strategy, recall=True))

    state = create_agent(model, [dump], middleware=[ours]).invoke({"messages": "Go."})

    first, second = recalled(state)
    assert "needle0" in first and "characters 12,000 to 24,000" in second
    assert len(fake.refusals) == 1 and len(state["messages"][2].text) > 10**6 // calls
    assert (
        fake.requests[-1].raw.count(b"left out here")
        == calls
        == fake.requests[-1].raw.count(b"The end.")
    )


def test_without_the_tool_the_error_says_so(fake, cache):
    call = AIMessage("", tool_calls=[{"name": "dump", "args": {}, "id": "c"}])
    history = [HumanMessage("Go."), call, ToolMessage(text(300_000, 0), tool_call_id="c")]
    model = fake.chat_model("anthropic:claude-haiku-4-5", max_retries=0)

    with pytest.raises(CompactionError, match="recall=True"):
        cache.wrap(model, compact=Compaction()).invoke(history)


def find(history, wanted, page=1):
    record = CompactionRecord(format=1, dropped=len(history))
    return search(left_out(history, record), wanted, page)


@pytest.mark.parametrize(
    "message",
    [
        SystemMessage("hush"),
        ChatMessage("hush", role="developer"),
        AIMessage([{"type": "thinking", "thinking": "hush", "signature": "s"}]),
        AIMessage([{"type": "reasoning", "summary": [{"type": "summary_text", "text": "hush"}]}]),
        AIMessage([{"type": "reasoning_content", "reasoning_content": {"text": "hush"}}]),
        AIMessage([{"type": "non_standard", "value": {"type": "thinking", "thinking": "hush"}}]),
        AIMessage("", additional_kwargs={"reasoning_content": "hush"}),
        ToolMessage("", tool_call_id="c", artifact="hush"),
        HumanMessage([{"type": "image", "base64": "hush", "mime_type": "image/png"}]),
    ],
)
def test_instructions_thinking_and_attachments_are_never_returned(message):
    history = [HumanMessage("Hello."), message, HumanMessage("Bye.")]

    assert find(history, "hush").startswith("That is not in")


def test_pages_are_bounded_and_hold_every_match_once_at_least():
    history = [HumanMessage(f"{text(2000, n)} (a+b)* #{n}. {text(2000, n)}") for n in range(23)]

    pages = [find(history, "(a+b)*", page) for page in range(1, 7)]

    assert max(map(len, pages)) < PAGE_CHARS + 1000 and "#22." in pages[0]
    assert all(f"#{n}." in "".join(pages) for n in range(23))
    assert "ask for page 5" in pages[3] and "ask for" not in pages[4]
    assert pages[5] == "There is no page 6."


def test_code_is_found_in_a_calls_arguments_and_words_in_any_order():
    code = 'def f():\n    return "é"'
    history = [AIMessage("", tool_calls=[{"name": "write", "args": {"body": code}, "id": "c"}])]

    assert code in find(history, code) and code in find(history, "return def")


def test_the_text_that_recorded_edits_quote_is_returned():
    with gzip.open(shared("data/conversations/pi_coding_agent.jsonl.gz")) as lines:
        sessions = [convert_to_messages(json.loads(line)["messages"])[1:] for line in lines]
    needed = 0
    for messages in sessions:
        for index, message in enumerate(messages):
            for call in getattr(message, "tool_calls", ()):
                if not isinstance(quoted := call["args"].get("oldText"), str):
                    continue
                history = messages[:index]
                dropped = Sizes(0, [], history, 1, None).cut(20_000)
                if any(quoted in each.text for each in history[:dropped]):
                    needed += 1
                    passages = left_out(history, CompactionRecord(format=1, dropped=dropped))
                    pages = (search(passages, quoted, page) for page in (1, 2, 3))
                    assert any(quoted in page for page in pages)

    assert needed > 20


HUGE = text(30_000) + " needle42 " + text(30_000, 1)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "search_result", "source": "s", "title": "t", "content": [{"text": HUGE}]},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": HUGE}},
        {"type": "json", "json": {"rows": HUGE}},
    ],
    ids=lambda block: block["type"],
)
def test_a_result_is_shortened_and_searched_in_any_form_of_text(block):
    history = [ToolMessage([block], tool_call_id="a")]

    limit, end = Sizes(0, [], history, 1, None).shortening(2000)
    record = CompactionRecord(format=1, shortened=end, limit=limit)

    assert len(str(kept(history, record, recall=True)[0].content)) < 10_000
    assert "needle42" in search(left_out(history, record), "needle", 1)


def test_a_host_that_repeats_its_ids_hides_no_result():
    history = []
    for name, result in (RECALL, "An old page."), ("read", "The code is K1Z."):
        call = {"name": name, "args": {}, "id": "call_0"}
        history += [AIMessage("", tool_calls=[call]), ToolMessage(result, tool_call_id="call_0")]

    found = str(left_out(history, CompactionRecord(format=1, dropped=4)))

    assert "K1Z" in found and "An old page" not in found
