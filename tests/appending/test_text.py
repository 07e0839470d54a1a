"""What varies in a system prompt goes last, whole."""

import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from langcache import LangCache
from langcache.testing import FakeProvider, Fault
from tests.appending.chat import OPUS, RULES, SONNET, Chat, blocks, strings
from tests.engine.applications import as_text, with_metadata
from tests.helpers import markers, text
from tests.providers.routes import ROUTES

CITIES = ["Oslo", "Lima", "Cairo", "Seoul", "Quito", "Accra"]


def remembering(city):
    return f"{RULES}\nMemories:\n- Likes tea.\n- Lives in {city}.\n\nBe brief."


def at(minute):
    return f"{RULES}The time is 09:{minute:02}.\nBe brief."


@pytest.mark.parametrize("store", [list, as_text])
@pytest.mark.parametrize("route", sorted(ROUTES.keys() - {"bedrock-as-converse"}))
def test_every_route_gets_the_current_block_in_the_latest_turn_only(route, store, fake):
    chat = Chat(fake, store=store)
    chat.model = ROUTES[route].model(fake)
    sent = [chat.turn(text(4500, "more") + "\n" + remembering(city), size=1500) for city in CITIES]
    assert blocks(sent[-1]) == ["Memories:\n- Likes tea.\n- Lives in Accra."]
    assert not any(city.encode() in sent[-1].raw for city in CITIES[:-1])
    assert chat.calls[-1].appended == "system prompt"
    assert sent[-1].read_tokens > 0.6 * sent[-1].input_tokens or "nova" in route


def test_the_block_stands_before_the_users_words_and_after_the_marker(fake):
    chat = Chat(fake)
    sent = [chat.turn(remembering(city)) for city in CITIES][-1]
    block, question = sent.body["messages"][-1]["content"]
    tag = block["text"].partition(">")[0] + ">"
    assert question == {"type": "text", "text": chat.history[-2].content}
    assert tag in sent.body["system"][0]["text"]
    assert any(path.startswith("messages.9.") for path in markers(sent.body))
    assert [call.miss for call in chat.calls[2:]] == [None] * 4


def test_in_a_tool_loop_the_block_follows_the_results_which_are_cached(fake):
    chat = Chat(fake)
    before, sent = [chat.turn(remembering(c), ["lookup"], calls=True) for c in CITIES][-2:]
    result, block = sent.body["messages"][-1]["content"]
    assert ("cache_control" in result, "cache_control" in block) == (True, False)
    assert sent.read_tokens == before.read_tokens + before.write_tokens


def test_on_gpt_a_worker_reads_the_turn_that_another_has_marked(fake):
    chat = Chat(fake, "openai:gpt-6.2-sol", workers=2)
    before, sent = [chat.turn(remembering(c), ["lookup"], calls=True) for c in CITIES * 2][-2:]
    assert sent.read_tokens == before.read_tokens + before.write_tokens


def test_a_block_that_changes_on_every_turn_costs_one_refusal_in_all(fake):
    chat = Chat(fake, SONNET)
    for _ in range(3):
        chat.start_again()
        for city in CITIES[:3]:
            chat.turn(remembering(f"{city} {chat.seed}"))
    assert len(fake.refusals) == 1


def test_a_site_that_is_known_to_change_moves_from_the_first_turn(fake):
    chat = Chat(fake)
    for city in CITIES[:3]:
        chat.turn(remembering(city))
    chat.start_again()
    first = chat.turn(remembering("Rome"))
    assert (len(blocks(first)), first.read_tokens > 1400) == (1, True)


def test_clock_readings_stay_in_their_turns_and_keep_the_thinking(fake):
    chat = Chat(fake, SONNET, workers=3)
    sent = [chat.turn(at(minute), ["lookup"], calls=True) for minute in range(8)]
    assert blocks(sent[-1]) == [f"The time is 09:0{minute}." for minute in range(3, 8)]
    assert (len(sent[-1].thinking), sent[-1].read_tokens) == (4, sent[-2].input_tokens)
    record = chat.history[-1].response_metadata["langcache_appended"]
    assert record["clock"] == ["09:07"]
    assert "time" not in json.dumps({**record, "sealed": ""})


@pytest.mark.parametrize("store", [as_text, with_metadata])
def test_without_records_no_reading_stays(store, fake):
    chat = Chat(fake, store=store)
    sent = [chat.turn(at(minute)) for minute in range(5)]
    assert blocks(sent[-1]) == ["The time is 09:04."]
    assert sent[-1].read_tokens == sent[-2].read_tokens + sent[-2].write_tokens


def test_old_readings_never_appear_beside_new_words(fake):
    chat = Chat(fake)
    for minute, mood in enumerate(["calm", "calm", "calm", "cross", "glad"]):
        sent = chat.turn(f"{RULES}At 09:0{minute} the user is {mood}.")
    assert blocks(sent) == ["At 09:04 the user is glad."]


def test_a_date_that_is_not_the_present_leaves_nothing_behind(fake):
    chat = Chat(fake)
    sent = [chat.turn(f"{RULES}\nDate of birth: 196{n}-03-04") for n in range(4)]
    assert blocks(sent[-1]) == ["Date of birth: 1963-03-04"]
    assert "clock" not in chat.history[-1].response_metadata["langcache_appended"]


def test_one_agents_readings_never_reach_another(fake):
    chat = Chat(fake)
    model = chat.cache.wrap(chat.model)
    for hour, node in enumerate("aaabbb", 11):
        chat.history.append(HumanMessage(text(300, hour)))
        system = SystemMessage(f"{RULES}The time is {hour}:00.")
        chat.history.append(
            model.invoke([system, *chat.history], {"metadata": {"langgraph_node": node}})
        )
    assert blocks(fake.requests[-1]) == ["The time is 15:00.", "The time is 16:00."]


def test_a_head_that_many_conversations_share_stays_in_place(fake):
    chat, document = Chat(fake), text(6000, "document")
    for city in CITIES:
        chat.turn(remembering(city))
    for _ in range(3):
        chat.start_again()
        sent = chat.turn(remembering(document))
    assert (blocks(sent), sent.read_tokens > 7000) == ([], True)


def without_metadata(replies):
    return [AIMessage(each.content) for each in replies]


@pytest.mark.parametrize("mode", ["optimize", "observe", "off"])
def test_a_steady_prompt_goes_on_in_any_mode_though_replies_lose_their_records(mode, fake):
    chat = Chat(fake, SONNET, store=without_metadata, repair=False)
    for minute in range(3):
        chat.turn(at(minute))
    chat.start_again()
    kept = [len(chat.turn(at(7)).thinking) for _ in range(3)]
    chat.cache.mode = mode
    assert (kept, chat.turn(at(7)).status) == ([0, 1, 2], 200)


def test_with_bound_thinking_a_block_stays_in_place_while_it_holds(fake):
    chat = Chat(fake, SONNET, workers=2)
    for city in CITIES[:3]:
        chat.turn(remembering(city), ["lookup"])
    refusals = len(fake.refusals)
    sent = [chat.turn(remembering("Cairo"), ["lookup"], calls=n < 2) for n in range(4)]
    assert [len(each.thinking) for each in sent] == [1, 2, 3, 4]
    assert "Cairo" in str(sent[-1].body["messages"][4])
    assert len(fake.refusals) <= refusals + 1  # the other worker's first


UNITS = {
    "tags": ("<memories>\n[1] tea\n[2] {}\n[3] jam\n</memories>", None),
    "inline tags": ("<city>{}</city>", None),
    "heading": ("## The user\nThey live in {}.", None),
    "heading and blank": ("## The user\n\nThey live in {}.", None),
    "label": ("City: {}", None),
    "numbered list": ("Facts:\n1. tea\n2. {}\n3. jam", None),
    "code fence": ("Page:\n```\nfirst.\n{}.\nlast.\n```", None),
    "nested tags": (
        "<untrusted>\n<doc id=1>\none.\n{}.\n</doc>\n<doc>\ntwo.\n</doc>\n</untrusted>",
        None,
    ),
    "windows": ("Memories:\r\n- tea\r\n- {}", None),
    "sentence": (
        text(200, 1).replace("\n", " ") + ". They live in {}. Be kind.",
        "They live in {}.",
    ),
    "large tag": (
        f"<notes>\n{text(900, 2)}.\nThey live in {{}}.\n</notes>",
        "<notes>\nThey live in {}.\n</notes>",
    ),
}


@pytest.mark.parametrize("ending", ["", "\n\nBe brief."])
@pytest.mark.parametrize("unit", UNITS)
def test_a_whole_unit_moves(unit, ending, fake):
    chat, (written, moved) = Chat(fake), UNITS[unit]
    sent = [chat.turn(f"{RULES}\n{written.format(city)}{ending}") for city in CITIES[:4]]
    assert blocks(sent[-1]) == [(moved or written).format("Seoul")]
    assert sent[-1].body["system"] == sent[-2].body["system"]


@pytest.mark.parametrize("apart", [False, True], ids=["one message", "two messages"])
def test_a_section_may_come_and_go(apart, fake):
    chat = Chat(fake)
    for memory in "- tea", "- jam", "", "- figs", "":
        section = [f"Memories:\n{memory}"] * bool(memory)
        sent = chat.turn([RULES, *section] if apart else "\n".join([RULES, *section]))
    assert (blocks(sent), sent.read_tokens > 2000) == (["none"], True)


def test_another_users_neighbouring_lines_do_not_hide_a_span(fake):
    chat = Chat(fake)
    for user in "Ann", "Bob":
        chat.start_again()
        for minute in range(2):
            chat.turn(f"{RULES}This is {user}.\nTime: 09:0{minute}\n{user} likes tea.")
    assert [call.appended for call in chat.calls] == [None, *["system prompt"] * 3]


def test_two_spans_have_a_pointer_and_a_block_each(fake):
    chat = Chat(fake, store=as_text)
    sent = [chat.turn(f"Time: 09:0{n}\n{remembering(c)}") for n, c in enumerate(CITIES)][-1]
    assert blocks(sent) == ["Time: 09:05", "Memories:\n- Likes tea.\n- Lives in Accra."]
    assert sent.body["system"][0]["text"].count("<context-") == 2


@pytest.mark.parametrize(
    ("prompts", "reason"),
    [
        ([f"You are the {role}.\n{RULES}" for role in ("clerk", "critic")], "another agent"),
        ([f"{RULES}Mode:\n{text(900, n // 12)}" for n in range(13)], "would have cost more"),
        ([f"Be brief.\nCity: {city}" for city in CITIES[:2]], "too short"),
    ],
)
def test_where_nothing_moves_the_record_says_why(prompts, reason, fake):
    chat = Chat(fake)
    sent = [chat.turn(prompt, size=20) for prompt in prompts][-1]
    assert (blocks(sent), chat.calls[-1].appended) == ([], None)
    assert reason in chat.calls[-1].rebuilt
    assert reason in " ".join(str(chat.cache.report()).split())


def test_a_span_that_stops_changing_goes_back(fake):
    chat = Chat(fake)
    sent = [chat.turn(f"{RULES}Mode:\n{text(600, min(n, 1))}") for n in range(20)]
    assert (len(blocks(sent[1])), len(blocks(sent[-1]))) == (1, 0)


def test_text_that_holds_the_tag_gets_the_prompt_as_written(fake):
    chat = Chat(fake)
    sent = [chat.turn(remembering(city)) for city in CITIES[:2]][-1]
    chat.history[0].content += sent.body["messages"][-1]["content"][0]["text"]
    assert remembering("Cairo") in strings(chat.turn(remembering("Cairo")).body["system"])
    assert "tag" in chat.calls[-1].rebuilt


def test_the_tag_follows_the_key_that_workers_share():
    def tag(**arguments):
        options = {"api_key": arguments.pop("api_key")}
        chat = Chat(FakeProvider(), options=options, **arguments)
        sent = [chat.turn(remembering(city)) for city in CITIES[:2]][-1]
        return sent.body["messages"][-1]["content"][0]["text"].partition(">")[0]

    secret = "s" * 32
    assert tag(api_key="a") == tag(api_key="a") != tag(api_key="b")
    assert tag(api_key="a", secret=secret) == tag(api_key="b", secret=secret) != tag(api_key="a")


def test_a_refused_form_is_avoided_for_an_hour(fake, warnings):
    chat = Chat(fake)
    chat.turn(remembering("Rome"))
    fake.fail(Fault(400), times=1)
    sent = [chat.turn(remembering(city)) for city in CITIES][-1]
    assert (blocks(sent), chat.calls[-1].rebuilt) == ([], "the provider refused the request")
    assert sum("refused appended text" in warning for warning in warnings()) == 1


def test_an_older_claude_keeps_its_tool_turns_thinking(fake):
    options = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 4000}
    chat = Chat(fake, "anthropic:claude-sonnet-4-5", options)
    sent = [chat.turn(remembering(city), ["lookup"], calls=True) for city in CITIES][-1]
    assert (len(sent.thinking), blocks(sent)[0][-6:]) == (5, "Accra.")
    assert "Accra" in str(sent.body["messages"][0])


@pytest.mark.parametrize("spec", [OPUS, "openai:gpt-6.2-sol"])
@pytest.mark.parametrize("prompt", [at, lambda number: remembering(text(40, number))])
def test_the_forecast_is_near_what_the_option_costs(spec, prompt):
    def report(**settings):
        chat = Chat(FakeProvider(), spec, **settings)
        for number in range(24):
            chat.start_again() if number == 12 else None
            chat.turn(prompt(number), ["lookup"], calls=number % 3 < 2, size=800)
        return chat.cache.report()

    forecast = report(append_only=False, mode="observe").forecast["append_only"]
    assert forecast == pytest.approx(report().input_cost_usd, rel=0.05)


def test_on_request_shows_what_was_sent_and_cannot_change_it(fake):
    shown = []
    chat = Chat(fake, on_request=lambda body: shown.append(body.pop("messages")))
    assert [chat.turn(at(minute)).body["messages"] for minute in range(2)] == shown


def test_a_thread_goes_on_once_the_option_is_off(fake):
    chat = Chat(fake, SONNET)
    for minute in range(3):
        chat.turn(at(minute))
    chat.workers = [LangCache(clock=fake.clock, mode="off")]
    assert blocks(chat.turn(at(2))) == []


@pytest.mark.parametrize("calls", [False, True])
def test_a_block_that_stays_beside_a_stamp_is_sent_again_as_it_was(calls, fake):
    chat, cities = Chat(fake, SONNET), [*CITIES[:3], *["Cairo"] * 3]
    prompts = [f"Time: 09:0{n}\n{remembering(city)}" for n, city in enumerate(cities)]
    sent = [chat.turn(prompt, ["lookup"], calls=calls) for prompt in prompts]
    assert [len(each.thinking) for each in sent[3:]] == [1, 2, 3]


@pytest.mark.parametrize("calls", [False, True])
def test_the_blocks_of_a_turn_share_one_closing_sentence(calls, fake):
    chat = Chat(fake)
    for city in CITIES:
        sent = chat.turn(f"Seat: {city[0]}\n{remembering(city)}", ["lookup"], calls=calls)
    assert blocks(sent) == ["Seat: A", "Memories:\n- Likes tea.\n- Lives in Accra."]
    assert sent.raw.count(b"Those lines belong") == 1
    assert sent.raw.count(b"The tool results have ended") == calls


def test_an_empty_span_is_told_from_one_that_says_none(fake):
    chat = Chat(fake)
    for memory in "tea", "jam", "figs":
        chat.turn(f"{RULES}\n{memory}")
    history, sent = chat.history, []
    for memory in "", "none":
        chat.history = list(history)
        sent.append(chat.turn(f"{RULES}\n{memory}"))
    assert blocks(sent[0]) == blocks(sent[1]) == ["none"]
    assert sent[0].raw != sent[1].raw
