import json
import subprocess
import sys
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    RemoveMessage,
    messages_from_dict,
)
from langchain_core.output_parsers import StrOutputParser
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from langcache import Compaction, LangCache
from langcache.compaction.record import digest
from langcache.records.stamps import COMPACTION
from tests.compaction.helpers import GIST, SMALL, THREAD, chat, records, summaries
from tests.helpers import SYSTEM, text

ROOT = Path(__file__).parents[2]
WORKER = """
import sys
from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver
from langcache import Compaction, LangCache
from langcache.testing import FakeProvider

url, path = sys.argv[1:]
model = FakeProvider().chat_model("anthropic:claude-sonnet-5-6", via=url, max_tokens=2048)
with SqliteSaver.from_conn_string(path) as saver:
    middleware = [LangCache().middleware(compact=Compaction(8_000, 1_500))]
    agent = create_agent(model, middleware=middleware, checkpointer=saver)
    agent.invoke({"messages": "And now?"}, {"configurable": {"thread_id": "t"}})
"""


def test_another_process_resumes_with_a_hit(fake, cache, model, tmp_path):

    path = str(tmp_path / "threads.db")
    with SqliteSaver.from_conn_string(path) as saver:
        middleware = [cache.middleware(compact=SMALL)]
        agent = create_agent(model, middleware=middleware, checkpointer=saver)
        for turn in range(9):
            agent.invoke({"messages": text(1000, turn)}, THREAD)
    before = fake.requests[-1]

    with fake.serve() as url:
        subprocess.run([sys.executable, "-c", WORKER, url, path], check=True, cwd=ROOT)

    assert len(summaries(fake)) == 1 and fake.requests[-1] is not before
    assert fake.requests[-1].read_tokens == before.input_tokens


def test_a_thread_stored_in_format_1_is_sent_as_it_was(fake, cache, model):
    stored = json.loads((Path(__file__).parent / "format_1.json").read_text())
    LangCache(mode="off").wrap(model, compact=Compaction()).invoke(
        messages_from_dict(stored["messages"])
    )

    assert [r.body["messages"] for r in fake.requests] == [stored["sent"]]


def test_the_hash_ignores_what_a_round_trip_changes():
    def reply(args, **fields):
        return [AIMessage("", tool_calls=[{"name": "f", "args": args, "id": "c"}], **fields)]

    original = digest(reply({"a": (1, 2), "b": 3}))
    assert original == digest(reply({"b": 3, "a": [1, 2]}, id="x", response_metadata={"k": 1}))
    assert original != digest(reply({"a": [1, 2], "b": 4}))


def test_an_edit_in_place_discards_the_summary(fake, cache, model):
    send = cache.wrap(model, compact=SMALL).invoke
    history = chat(send, 6)
    history[1].content = "Actually, something else. " + history[1].content

    chat(send, 2, history)

    assert len(summaries(fake)) == 2 and b"Actually" in summaries(fake)[1].raw


def test_an_earlier_record_serves_when_only_the_latest_is_stale(fake, cache, model):
    send = cache.wrap(model, compact=SMALL).invoke
    history = chat(send, 9)
    first, second = records(history)
    edited = next(m for m in history[first["saw"] + 1 :] if m.type == "human")
    edited.content = "Actually, no."

    chat(send, 1, history)

    assert second["dropped"] > first["dropped"]
    assert all(words in summaries(fake)[-1].raw for words in (b"Actually", GIST.encode()))


@pytest.mark.parametrize(
    "damage",
    [
        {"format": 4},
        {"saw": 1},
        {"key": "00"},
        {"dropped": -1},
        {"task": 10**6},
        {"hash": 1},
        {"encrypted_summary": "A"},
        {"saw_system": False},
    ],
)
def test_a_record_that_cannot_be_read_is_ignored(fake, cache, model, damage):
    history = chat(cache.wrap(model, compact=SMALL).invoke, 5)
    history[-1].response_metadata[COMPACTION] |= damage

    chat(LangCache().wrap(model, compact=SMALL).invoke, 1, history)

    assert len(summaries(fake)) == 2


def test_a_discarded_reply_does_not_cost_a_summary_on_every_call(fake, cache, model):
    chain = cache.wrap(model | StrOutputParser(), compact=SMALL)

    chat(lambda history: AIMessage(chain.invoke(history)), 9)

    assert len(summaries(fake)) == 2
    assert sum(call.repinned for call in cache.report().calls) == 2


def test_a_note_that_the_thread_does_not_keep_changes_nothing(fake, cache, model):
    plain = fake.chat_model("anthropic:claude-sonnet-5")
    send = cache.wrap(plain, compact=SMALL).invoke

    history = chat(lambda h: send([*h, HumanMessage(f"Step {len(h)}.")]), 9)

    assert len(summaries(fake)) == len(records(history)) == 2


def test_time_travel_and_removal_show_the_model_what_the_thread_holds(fake, cache):
    model = fake.chat_model("anthropic:claude-sonnet-5")
    node = cache.wrap(lambda s: {"messages": model.invoke([SYSTEM, *s["messages"]])}, compact=SMALL)
    builder = StateGraph(MessagesState).add_node("agent", node).add_edge(START, "agent")
    graph, points = builder.compile(checkpointer=InMemorySaver()), []
    for turn in range(6):
        state = graph.invoke({"messages": text(1000, turn)}, THREAD)
        points.append(graph.get_state(THREAD).config)

    graph.update_state(THREAD, {"messages": [RemoveMessage(m.id) for m in state["messages"][:6]]})
    graph.invoke({"messages": "After removal."}, THREAD)
    graph.invoke({"messages": "Back then."}, points[2])

    assert len(summaries(fake)) == 1
    assert [len(r.body["messages"]) for r in fake.requests[-2:]] == [7, 7]
    assert not any(GIST.encode() in r.raw for r in fake.requests[-2:])


def test_openais_own_copy_of_the_history_is_left_behind(fake, cache):
    model = fake.chat_model("openai:gpt-5.6-sol", use_previous_response_id=True)
    history = [SYSTEM]
    for turn in range(6):
        history += [HumanMessage(text(1000, turn))]
        history += [AIMessage("Noted.", response_metadata={"id": f"resp_{turn}"})]

    cache.wrap(model, compact=Compaction(8000, 1500, "trim")).invoke(
        [*history, HumanMessage("So?")]
    )

    assert "previous_response_id" not in fake.requests[0].body
