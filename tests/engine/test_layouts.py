"""Texts are divided, and orders kept, only where a thread can still go on without langcache."""

import asyncio
import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langcache import LangCache
from langcache.testing import FakeProvider, Reply
from tests.engine.applications import DOCUMENT, RULES, STYLES, TOOLS, as_jsonb, as_text
from tests.helpers import MARKED, text
from tests.providers.routes import ROUTES

SONNET = "anthropic:claude-sonnet-5-5"
MORE = HumanMessage("And then?")
THREAD = {"metadata": {"thread_id": "1"}}


def pieces(request):
    """The texts of the system prompt, as sent."""
    system = request.body["system"]
    return [system] if isinstance(system, str) else [b["text"] for b in system if "text" in b]


def opening(user):
    return [SystemMessage(f"{RULES}\nUser: {user}"), HumanMessage(f"I am {user}.")]


def has_thinking(reply):
    return any(block["type"] == "reasoning" for block in reply.content_blocks)


@pytest.fixture
def model(fake):
    return fake.chat_model(SONNET, max_retries=0)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("route", ["anthropic", "converse", "invoke-model", "vertex"])
def test_a_call_that_stands_alone_is_divided_and_its_thinking_withheld(route, style, fake, cache):
    model = ROUTES[route].model(fake)
    first, second = (STYLES[style](cache.wrap(model), opening(user)) for user in ("Ann", "Bob"))
    assert [len(pieces(request)) for request in fake.requests] == [1, 2]
    assert (has_thinking(first), has_thinking(second)) == (True, False)
    assert (type(second.content), second.text) == (type(first.content), first.text)
    assert [call.dropped_thinking for call in cache.report().calls] == [0, 1]
    assert not any(key.startswith("langcache") for key in second.response_metadata)
    model.invoke([*opening("Bob"), second, MORE])


def test_a_first_turn_is_left_whole_if_it_has_tools_or_asks_for_thinking(fake, cache, model):
    asks = fake.chat_model(SONNET, thinking={"type": "adaptive"})
    for each in model.bind_tools(TOOLS), asks:
        replies = [cache.wrap(each).invoke(opening(user)) for user in ("Ann", "Bob", "Cy")]
        assert all(map(has_thinking, replies))
    assert {len(pieces(request)) for request in fake.requests} == {1}


def test_a_site_whose_calls_go_on_stops_dividing_them(fake, claude):
    def ask(history):
        return [*history, claude.invoke(history), MORE]

    ask(opening("Ann"))
    under_way = ask(ask(opening("Bob")))
    assert fake.requests[-1].read_tokens >= fake.requests[-2].input_tokens
    ask(ask(opening("Cy")))
    fake.clock.advance(400)  # with its entry gone, nothing speaks for the division any more
    assert has_thinking(ask(under_way)[-2])
    assert [len(pieces(request)) for request in fake.requests] == [1, 2, 2, 1, 1, 1]
    assert not fake.refusals


def batch_bill(marked_by, instructions=2500, document=1500, *, at_once=False):
    fake, rules = FakeProvider(keep_bodies=False, latency=1), text(instructions, "rules") + "\n\n"
    model, documents = fake.chat_model(SONNET), [text(document, n) for n in range(200)]
    prompts = [rules + each for each in documents]
    if marked_by == "hand":
        head = {"type": "text", "text": rules, **MARKED}
        prompts = [[HumanMessage([head, {"type": "text", "text": each}])] for each in documents]
    else:
        model = LangCache(clock=fake.clock).wrap(model)
    if at_once:
        asyncio.run(model.abatch(prompts))
    for prompt in () if at_once else prompts:
        model.invoke(prompt)
    return fake


@pytest.mark.parametrize(("instructions", "document"), [(2500, 1500), (1000, 3000), (5000, 100)])
def test_a_batch_costs_little_more_than_with_a_marker_placed_by_hand(instructions, document):
    ours, by_hand = (batch_bill(who, instructions, document) for who in ("langcache", "hand"))
    assert all(request.read_tokens >= instructions * 0.9 for request in ours.requests[2:])
    assert ours.input_units <= 1.2 * by_hand.input_units


def test_so_does_a_batch_that_is_sent_all_at_once():
    ours, by_hand = batch_bill("langcache", at_once=True), batch_bill("hand")
    assert ours.input_units <= 1.2 * by_hand.input_units


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("store", [list, as_text])
@pytest.mark.parametrize(("instructions", "document"), [(2500, 1500), (700, 4000)])
def test_a_burst_of_first_turns_that_return_costs_no_more_than_stock(
    instructions, document, store, workers
):
    def bill(ours):
        fake = FakeProvider(keep_bodies=False)
        bare = fake.chat_model(SONNET)
        models = [LangCache(clock=fake.clock).wrap(bare) for _ in range(workers)]
        models = models if ours else [bare.bind(**MARKED)]
        rules = text(instructions, "rules")
        chats = [[HumanMessage(f"{rules}\n\n{text(document, n)}")] for n in range(40)]
        for turn in range(2):
            for number, chat in enumerate(chats):
                chat += store([models[(number + turn) % len(models)].invoke(chat), MORE])
                fake.clock.advance(1)
            fake.clock.advance(80)
        return fake.input_units

    assert bill(True) <= 1.02 * bill(False)


def test_a_system_prompt_that_the_application_changes_is_divided(fake, cache, model):
    history, agent = [], cache.wrap(model.bind_tools(TOOLS))
    for minute in range(4):
        history += [HumanMessage(text(100, minute))]
        history += [agent.invoke([SystemMessage(f"{RULES}\nTime: 9:0{minute}"), *history], THREAD)]
    answered = [request for request in fake.requests if not request.refused]
    assert [len(pieces(request)) for request in answered] == [1, 2, 2, 2]
    assert answered[-1].read_tokens >= len(RULES) // 4
    assert all(map(has_thinking, history[1::2]))


def test_a_change_that_stock_would_survive_leaves_a_tool_loop_removable(fake, cache, model):
    """Finished turns are stored as text, so nothing is refused, but tool loops keep thinking."""
    model, history = model.bind_tools(TOOLS), []
    for minute in range(4):
        system = SystemMessage(f"{RULES}\nTime: 9:0{minute}")
        history += [HumanMessage(text(100, minute))]
        fake.script(
            Reply(tool_calls=[{"name": "lookup", "id": f"c{minute}"}]) if minute > 2 else ""
        )
        history = [*as_text(history), cache.wrap(model).invoke([system, *history], THREAD)]
        history = history if history[-1].tool_calls else [*history[:-1], AIMessage("Noted.")]
    assert has_thinking(history[-1])
    model.invoke([system, *history, ToolMessage("4", tool_call_id="c3")])


def test_shuffled_tools_and_arguments_keep_their_first_order(fake, cache, model):
    arguments = {"query": "x", "by": {"size": 1, "at": 2}}
    history = [SystemMessage(RULES), HumanMessage("Begin.")]
    for number, tools in enumerate([TOOLS, TOOLS[::-1], TOOLS[::-1], TOOLS]):
        fake.script(Reply(tool_calls=[{"name": "lookup", "args": arguments, "id": f"c{number}"}]))
        history.append(cache.wrap(model).bind_tools(tools).invoke(history, THREAD))
        history.append(ToolMessage("4", tool_call_id=f"c{number}"))
    history += [cache.wrap(model).bind_tools(TOOLS).invoke(history, THREAD), MORE]
    cache.wrap(model).bind_tools(TOOLS).invoke(as_jsonb(history), THREAD)
    before, sent = fake.requests[-2:]
    assert all(request.tools == before.tools for request in fake.requests)
    assert sent.raw.count(json.dumps(arguments, separators=(",", ":")).encode()) == 4
    assert (sent.read_tokens >= before.input_tokens, len(sent.thinking)) == (True, 5)


def test_another_users_prompt_behind_the_same_opening_is_no_change(fake, cache, model):
    model, document = model.bind_tools(TOOLS), HumanMessage(DOCUMENT)
    cache.wrap(model).invoke([opening("Ann")[0], document])
    history = [opening("Bob")[0], document]
    history += [model.invoke(history), MORE]
    history += [cache.wrap(model).invoke(history), MORE]
    model.invoke(history)
    assert not fake.refusals


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_other_modes_change_no_byte(mode, fake, cache, model):
    for user in "Ann", "Bob":
        history = [*opening(user), cache.wrap(model).invoke(opening(user)), MORE]
    cache.mode = mode
    cache.wrap(model).invoke(history)
    model.invoke(history)
    assert fake.requests[-2].raw == fake.requests[-1].raw
