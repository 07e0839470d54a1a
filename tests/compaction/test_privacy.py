"""Who can read a summary, and whose calls it serves."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from time import sleep
from types import SimpleNamespace

import pytest
from langchain.agents import create_agent
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, messages_from_dict
from langgraph.checkpoint.memory import InMemorySaver

from langcache import Compaction, LangCache
from langcache.engine.io import IO
from langcache.hooks.sdk_patches.common import account_of
from langcache.records.stamps import PROMPT
from langcache.testing import FakeProvider, Fault
from tests.compaction.helpers import (
    GIST,
    SMALL,
    THREAD,
    asks_for_summary,
    chat,
    imported,
    records,
    respond,
    summaries,
)
from tests.helpers import SYSTEM, text

OLD, NEW = "6f1c0b7e52d94a38a1c5", "d83b7a20c4e1965f0b7c"
ALICE, BOB = (SystemMessage(f"The user is {who}.") for who in ("Alice, account 4411", "Bob"))


@pytest.fixture
def model(fake):
    """Newer models refuse their thinking once the system prompt has changed."""
    fake.respond = lambda r: respond(r) + " 4411" * (asks_for_summary(r) and b"4411" in r.raw)
    return fake.chat_model("anthropic:claude-sonnet-5", max_retries=0, max_tokens=2048)


@pytest.mark.parametrize("way", ["stream", "events", "graph", "graph events"])
async def test_no_stream_holds_the_summary_and_another_worker_has_it(fake, cache, model, way):
    history, wrapped = imported(8), cache.wrap(model, compact=SMALL)
    agent, state = create_agent(wrapped), {"messages": history}
    modes = ["messages", "updates", "values"]
    streams = {
        "stream": lambda: wrapped.astream(history),
        "events": lambda: wrapped.astream_events(history),
        "graph": lambda: agent.astream(state, stream_mode=modes),
        "graph events": lambda: agent.astream_events(state),
    }
    items = [item async for item in streams[way]()]
    last = items[-1]
    replies = {
        "stream": lambda: sum(items[1:], items[0]),
        "events": lambda: last["data"]["output"],
        "graph": lambda: last[1]["messages"][-1],
        "graph events": lambda: last["data"]["output"]["messages"][-1],
    }

    other = LangCache(clock=fake.clock).wrap(model, compact=SMALL)
    other.invoke([*history, replies[way](), HumanMessage("And?")])

    assert "GIST" not in repr(items)
    assert len(summaries(fake)) == 1 and GIST.encode() in fake.requests[-1].raw


def test_reading_a_summary_takes_the_system_prompt_the_history_and_the_secret(fake, model):
    cache = LangCache(clock=fake.clock, secret=OLD)
    history = chat(cache.wrap(model, compact=SMALL).invoke, 5)

    assert LangCache(secret=OLD).read_summary(history) == GIST
    assert LangCache().read_summary(history) is None
    assert cache.read_summary(history[1:]) is cache.read_summary([SYSTEM, *history[3:]]) is None


@pytest.mark.parametrize("stored", [False, True])
def test_a_summary_does_not_follow_a_history_to_another_system_prompt(fake, cache, model, stored):
    send, ticket = cache.wrap(model, compact=SMALL).invoke, imported(10)[1:]
    reply = send([ALICE, *ticket])
    assert b"4411" in json.dumps(fake.requests[-1].body["messages"]).encode()
    before = len(fake.requests)

    send([BOB, *ticket, *[reply, HumanMessage("Who am I?")] * stored])

    assert not any(b"4411" in request.raw for request in fake.requests[before:])
    assert GIST.encode() in fake.requests[-1].raw


@pytest.mark.parametrize(("stored", "expected"), [(True, 3), (False, 4)])
def test_a_system_prompt_that_always_changes_needs_no_summary_for_each_call(
    fake, cache, model, stored, expected
):
    wrapped = cache.wrap(model, compact=SMALL)

    def send(history):
        reply = wrapped.invoke([SystemMessage(f"It is {len(history)} o'clock."), *history])
        return reply if stored else AIMessage(reply.text)

    chat(send, 22, [])

    assert len(summaries(fake)) == expected


def test_markers_on_a_system_prompt_do_not_make_it_another(fake, cache, model):
    saver, ours = InMemorySaver(), cache.middleware(compact=SMALL)
    for middleware, turns in ([ours], 5), ([AnthropicPromptCachingMiddleware(), ours], 1):
        options = {"middleware": middleware, "checkpointer": saver}
        agent = create_agent(model, system_prompt=SYSTEM.content, **options)
        for turn in range(turns):
            agent.invoke({"messages": text(1000, turn)}, THREAD)

    assert len(summaries(fake)) == 1 and GIST.encode() in fake.requests[-1].raw


def test_a_thread_stored_in_format_2_opens(fake):
    stored = json.loads((Path(__file__).parent / "format_2.json").read_text())

    assert LangCache().read_summary(messages_from_dict(stored["messages"])) == stored["summary"]


def test_a_thread_stored_in_format_2_opens_once_a_secret_is_set(fake):
    stored = json.loads((Path(__file__).parent / "format_2.json").read_text())

    summary = LangCache(secret=[NEW, OLD]).read_summary(messages_from_dict(stored["messages"]))

    assert summary == stored["summary"]


def test_a_thread_stored_in_format_3_opens(fake):
    stored = json.loads((Path(__file__).parent / "format_3.json").read_text())

    assert LangCache(secret=OLD).read_summary(messages_from_dict(stored)) == GIST


def test_without_a_secret_a_summary_takes_the_api_key(fake, cache, model):
    history = chat(cache.wrap(model, compact=SMALL).invoke, 5)
    other_account = fake.chat_model("anthropic:claude-sonnet-5", api_key="another")

    assert cache.read_summary(history) == GIST
    assert LangCache().read_summary(history, model=model.bind_tools([])) == GIST
    assert LangCache().read_summary(history, model=other_account) is None
    assert LangCache().read_summary(history) is None


def test_no_field_of_a_reply_is_the_same_under_another_key(fake, model):
    def hashes(secret):
        history = chat(LangCache(secret=secret).wrap(model, compact=SMALL).invoke, 5)
        return history[-1].response_metadata[PROMPT]["system"], records(history)[0]["hash"]

    (first, none), (second, _) = hashes(OLD), hashes(NEW)

    assert first != second and not none


@pytest.mark.parametrize("store", [None, "sqlite"])
def test_a_model_with_no_api_key_takes_the_stores_key_or_else_warns(store, tmp_path, caplog):
    url = store and f"sqlite:///{tmp_path / 'state.db'}"
    writer = GenericFakeChatModel(messages=cycle([GIST]))
    with LangCache(store=url) as first, LangCache(store=url) as second:
        history = chat(first.wrap(writer, compact=SMALL).invoke, 9)

        assert first.read_summary(history) == GIST
        assert second.read_summary(history) == (store and GIST)
    assert caplog.text.count("will serve this process alone") == (store is None)


def test_a_public_name_of_an_account_is_no_key():
    client = SimpleNamespace(project_id="my-project")

    assert account_of(SimpleNamespace(client=client)) == "public:my-project"
    assert asyncio.run(LangCache()._engine.key_material("public:x", IO(None, False))) is None


@pytest.mark.parametrize("api_key", ["EMPTY", "ollama"])
def test_a_self_hosted_servers_placeholder_is_no_key(api_key):
    assert asyncio.run(LangCache()._engine.key_material(api_key, IO(None, False))) is None


@pytest.mark.parametrize(("second", "written"), [([NEW, OLD], 1), (NEW, 2)])
def test_a_list_of_secrets_allows_rotation(fake, model, second, written, caplog):
    history = chat(LangCache(secret=OLD).wrap(model, compact=SMALL).invoke, 5)

    chat(LangCache(secret=second).wrap(model, compact=SMALL).invoke, 1, history)

    assert len(summaries(fake)) == written
    assert ("a key that this worker lacks" in caplog.text) == (written == 2)
    assert "start of a history" not in caplog.text


@pytest.mark.parametrize("secret", ["", b"", " ", [], [OLD, ""]])
def test_an_empty_secret_is_refused(secret):
    with pytest.raises(ValueError, match="secret is empty"):
        LangCache(secret=secret)


@pytest.mark.parametrize("secret", ["a", "x" * 40, "the same on every worker", OLD, [OLD, "a"]])
def test_a_weak_secret_gets_a_warning(secret, caplog):
    LangCache(secret=secret)

    assert ("short or predictable" in caplog.text) == (OLD not in secret)


@pytest.mark.parametrize(("tenant", "redacts"), [("a", True), ("b", False), ("a", False)])
def test_a_summary_serves_only_its_tenant_and_what_its_writer_saw(fake, model, tenant, redacts):
    def send(history, tenant="a"):
        worker = LangCache(clock=fake.clock).wrap(model, compact=SMALL)
        return worker.invoke(history, {"metadata": {"langcache_tenant": tenant}})

    history = chat(send, 3)
    history += [HumanMessage(text(1000, "kept") + " 4411")]
    history = chat(send, 1, [*history, send(history)])
    assert b"4411" in summaries(fake)[0].raw and records(history)[0]["dropped"] <= 6
    if redacts:
        history[7] = HumanMessage(text(1000, "kept"))

    send([*history, HumanMessage("So?")], tenant)

    assert len(summaries(fake)) == 1 + (redacts or tenant == "b")
    assert (b"4411" in fake.requests[-1].raw) != redacts


@pytest.mark.parametrize("stored", [True, False])
def test_edits_of_recent_messages_need_no_summary_for_each_call(fake, cache, model, stored):
    wrapped = cache.wrap(model, compact=Compaction(12_000, 5_000))

    def send(history):
        """Each turn is tagged while it is among the latest two."""
        tagged = [HumanMessage("New: " + m.text) if m.type == "human" else m for m in history[-3:]]
        reply = wrapped.invoke([*history[:-3], *tagged], THREAD)
        return reply if stored else AIMessage(reply.text)

    chat(send, 24)

    assert 3 <= len(summaries(fake)) <= 10


def branches():
    return [[*imported(8)[:-1], HumanMessage(f"Angle {n}.")] for n in range(5)]


@pytest.mark.parametrize("fails", [False, True])
async def test_parallel_branches_pay_for_one_summary(fails):
    fake = FakeProvider(latency=1, generation_time=2)
    fake.respond = respond
    fake.fail(Fault(500), times=int(fails)) if fails else None
    model = fake.chat_model("anthropic:claude-sonnet-5-5", max_retries=0)

    replies = await LangCache(clock=fake.clock).wrap(model, compact=SMALL).abatch(branches())

    assert [r.status for r in summaries(fake)] == [500] * fails + [200]
    assert len(records(replies)) == 5 - fails


def test_so_do_threads(fake, cache, model):
    fake.respond = lambda request: sleep(0.05 * asks_for_summary(request)) or respond(request)

    with ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(cache.wrap(model, compact=SMALL).invoke, branches()))

    assert len(summaries(fake)) == 1 and len(records(replies)) == 5


async def test_a_cancelled_branch_holds_up_no_other():
    fake = FakeProvider(latency=1, generation_time=2)
    fake.respond = respond
    model = fake.chat_model("anthropic:claude-sonnet-5-5")
    send = LangCache(clock=fake.clock).wrap(model, compact=SMALL).ainvoke
    began, (first, second) = (
        fake.clock.now(),
        [asyncio.create_task(send(b)) for b in branches()[:2]],
    )
    await fake.clock.asleep(0.5)
    first.cancel()

    assert records([await second]) and fake.clock.now() - began < 20


def test_a_summary_serves_no_other_instruction(fake, cache, model):
    cache.wrap(model, compact=SMALL).invoke(imported(8))
    other = Compaction(8_000, 1_500, instruction="Write a summary of the conversation for Bob.")
    cache.wrap(model, compact=other).invoke(imported(8))

    assert len(summaries(fake)) == 2
