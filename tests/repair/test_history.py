import copy
import re

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langcache import LangCache
from langcache.testing import Fault, Reply
from tests.fallback.hosts import Host
from tests.fallback.routes import call, route
from tests.helpers import LOOKUP, SYSTEM

GOOGLE = "https://generativelanguage.googleapis.com/v1beta/openai"
KIMI, MISTRAL = "https://api.moonshot.ai/v1", "https://api.mistral.ai/v1"
DEEPSEEK, GATEWAY = "https://api.deepseek.com", "http://127.0.0.1/v1"
SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
TOP, ASK, SAID = SystemMessage("Be brief."), HumanMessage("Go."), AIMessage("Done.")
NOTE = SystemMessage("Two steps remain.")


def used(*ids):
    calls = [{"name": "lookup", "args": {"query": "q"}, "id": each} for each in ids]
    return [AIMessage("", tool_calls=calls), *(ToolMessage("Found.", tool_call_id=i) for i in ids)]


def replies(body):
    return [message for message in body["messages"] if message["role"] == "assistant"]


def has_reasoning(body):
    return [each.get("reasoning_content") for each in replies(body)] == [None, " ", " ", " "]


def is_signed(body):
    calls = [each for reply in replies(body) for each in reply.get("tool_calls", ())]
    return [each.get("extra_content") for each in calls] == [SIGNATURE, None, SIGNATURE]


def has_short_ids(body):
    ids = [each["id"] for reply in replies(body) for each in reply.get("tool_calls", ())]
    results = [each["tool_call_id"] for each in body["messages"] if each["role"] == "tool"]
    valid = all(re.fullmatch("[a-zA-Z0-9]{9}", each) for each in ids)
    return valid and ids == results and len(set(ids)) == len(ids)


HOSTS = [
    (DEEPSEEK, "deepseek-v4-pro", has_reasoning),
    (KIMI, "kimi-k2.6", has_reasoning),
    (GOOGLE, "gemini-3.6-flash", is_signed),
    (MISTRAL, "mistral-large-latest", has_short_ids),
]
LOOP = [TOP, ASK, SAID, ASK, *used("toolu_01a", "toolu_01b"), SAID, ASK, *used("toolu_01a")]


@pytest.mark.parametrize("style", ["invoke", "ainvoke", "stream", "astream"])
@pytest.mark.parametrize("way", ["alone", "primary", "backup"])
@pytest.mark.parametrize(("url", "name", "takes"), HOSTS)
async def test_each_host_gets_a_tool_loop_in_its_form(
    fake, cache, warnings, url, name, takes, way, style
):
    host, other, before = Host(url, name), route(fake, "claude"), copy.deepcopy(LOOP)
    fake.fail(Fault(401))
    routes = (host.model, other) if way == "primary" else (other, host.model)
    model = cache.wrap(host.model) if way == "alone" else cache.fallback(*routes)
    for end in 2, 7, len(LOOP):
        await call(model.bind_tools([LOOKUP]), style, LOOP[:end])
    first, second, third = (body["messages"] for body in host.bodies)
    assert takes(host.bodies[-1]) and before == LOOP
    assert first == third[:2] and second == third[:7]
    assert [bool(c.repaired) for c in cache.report().calls[-3:]] == [False, True, True]
    assert sum("would have refused" in each for each in warnings()) == (way == "alone")


@pytest.mark.parametrize("options", [{"repair": False}, {"mode": "observe"}, {"mode": "off"}])
@pytest.mark.parametrize(("url", "name", "takes"), HOSTS)
def test_repairs_can_be_turned_off(fake, url, name, takes, options):
    host = Host(url, name)
    LangCache(clock=fake.clock, **options).wrap(host.model).invoke(LOOP)
    host.model.invoke(LOOP)
    assert host.bodies[0] == host.bodies[1]


@pytest.mark.parametrize(
    ("url", "name", "options", "history"),
    [
        (DEEPSEEK, "deepseek-chat", {}, LOOP),
        (DEEPSEEK, "deepseek-v4-pro", {"extra_body": {"thinking": {"type": "disabled"}}}, LOOP),
        (DEEPSEEK, "deepseek-v4-pro", {}, [ASK, SAID, ASK]),
        ("https://api.novita.ai/openai", "deepseek/deepseek-v4-pro", {}, LOOP),
        (KIMI, "kimi-k2-0905-preview", {}, LOOP),
        (GOOGLE, "gemini-2.5-flash", {}, LOOP),
        (GATEWAY, "gemini-3.6-flash", {}, LOOP),
        (MISTRAL, "mistral-large-latest", {}, [TOP, ASK, NOTE, *used("abcDEF123")]),
    ],
)
def test_what_a_host_accepts_is_left_alone(cache, url, name, options, history):
    host = Host(url, name, **options)
    cache.wrap(host.model).invoke(history)
    host.model.invoke(history)
    assert host.bodies[0] == host.bodies[1] and cache.report().calls[0].repaired is None


@pytest.mark.parametrize(
    ("dialect", "host"),
    list(zip(["moonshotai", "google_genai", "mistral"], HOSTS[1:], strict=True)),
)
def test_a_gateway_whose_dialect_is_named_gets_its_repairs(fake, dialect, host):
    gateway = Host(GATEWAY, host[1])
    LangCache(clock=fake.clock, dialects={GATEWAY: dialect}).wrap(gateway.model).invoke(LOOP)
    assert host[2](gateway.bodies[0])


def test_ids_that_collide_are_kept_apart(cache):
    host = Host(MISTRAL, "mistral-large-latest")
    model, history = cache.wrap(host.model), [ASK, *used("call_0", "call_0")]
    model.invoke(history)
    taken = host.bodies[0]["messages"][-1]["tool_call_id"]
    model.invoke([*history, *used(taken)])
    assert has_short_ids(host.bodies[1])
    assert host.bodies[1]["messages"][:4] == host.bodies[0]["messages"]


def test_mistral_gets_a_misplaced_system_message_as_the_users(cache):
    host = Host(MISTRAL, "mistral-large-latest")
    cache.wrap(host.model).invoke([TOP, ASK, SAID, NOTE, ASK, NOTE])
    roles = [message["role"] for message in host.bodies[0]["messages"]]
    assert roles == ["system", "user", "assistant", "user", "user", "user"]


@pytest.mark.parametrize("style", ["invoke", "astream"])
async def test_deepseek_gets_its_own_reasoning_back_and_reads_its_cache(fake, cache, style):
    model, history = cache.wrap(route(fake, "deepseek")).bind_tools([LOOKUP]), [SYSTEM, ASK]
    for thought in "One.", "Two.", "Three.":
        fake.script(Reply(thinking=thought, tool_calls=[{"name": "lookup"}] * 2))
        history.append(reply := await call(model, style, history))
        history += [ToolMessage("Found.", tool_call_id=each["id"]) for each in reply.tool_calls]
    *_, before, last = fake.requests
    assert [each["reasoning_content"] for each in replies(last.body)] == ["One.", "Two."]
    assert last.read_tokens > before.input_tokens - 128


@pytest.mark.parametrize("name", ["claude", "invoke_model", "vertex"])
@pytest.mark.parametrize("author", ["gemini", "converse", "responses"])
def test_claude_alone_takes_over_another_providers_tool_loop(fake, cache, author, name):
    fake.script(Reply(thinking="Theirs.", text="Looking.", tool_calls=[{"name": "lookup"}]))
    reply = route(fake, author).bind_tools([LOOKUP]).invoke([TOP, ASK])
    history = [TOP, ASK, reply, ToolMessage("Found.", tool_call_id=reply.tool_calls[0]["id"])]
    before = copy.deepcopy(history)
    cache.wrap(route(fake, name)).bind_tools([LOOKUP]).invoke(history)
    sent = fake.requests[-1].raw
    assert not fake.refusals and history == before
    assert b"Looking." in sent and b"Found." in sent and b"Theirs." not in sent
    accepted_as_it_was = author == "responses" and name != "invoke_model"
    assert (cache.report().calls[0].repaired is None) == accepted_as_it_was


CALL, RESULT, OTHER_RESULT = used("toolu_a", "toolu_b")
PLACES = {
    "last": [TOP, ASK, SAID, ASK, NOTE],
    "after a reply": [TOP, ASK, SAID, NOTE, ASK],
    "between the user's": [TOP, ASK, NOTE, ASK],
    "before an empty reply": [TOP, ASK, NOTE, AIMessage(""), ASK],
    "before results": [TOP, ASK, CALL, NOTE, RESULT, OTHER_RESULT],
    "among results": [TOP, ASK, CALL, RESULT, NOTE, OTHER_RESULT],
    "after results": [TOP, ASK, CALL, RESULT, OTHER_RESULT, NOTE],
    "in blocks": [TOP, ASK, SAID, SystemMessage([{"type": "text", "text": NOTE.text}]), ASK],
}


def notes_in_place(request):
    return str(request.body.get("messages") or request.body["contents"]).count(NOTE.text)


@pytest.mark.parametrize("history", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize(
    ("name", "model"),
    [("claude", "claude-sonnet-4-6"), ("claude", "claude-opus-5"), ("invoke_model", None)],
)
def test_claude_alone_takes_a_system_message_anywhere(fake, cache, name, model, history):
    cache.wrap(route(fake, name, model)).bind_tools([LOOKUP]).invoke(history)
    assert not fake.refusals and notes_in_place(fake.requests[0]) == 1


@pytest.mark.parametrize("history", [*PLACES.values(), [ASK, NOTE]], ids=[*PLACES, "with no top"])
@pytest.mark.parametrize("name", ["vertex", "invoke_model", "converse", "gemini"])
def test_a_backup_gets_a_system_message_in_its_place(fake, cache, name, history):
    fake.fail(Fault(401), provider="openai")
    cache.fallback(route(fake, "chat"), route(fake, name)).bind_tools([LOOKUP]).invoke(history)
    assert not fake.refusals and notes_in_place(fake.requests[-1]) == 1


@pytest.mark.filterwarnings("ignore:A non-leading")
@pytest.mark.parametrize(
    ("name", "history"),
    [("claude", [ASK, SAID, NOTE, ASK]), *((n, PLACES["last"]) for n in ("converse", "gemini"))],
)
def test_a_system_message_that_the_class_moves_up_is_left_to_it(fake, cache, name, history):
    cache.wrap(route(fake, name)).invoke(history)
    assert notes_in_place(fake.requests[0]) == 0 and NOTE.text.encode() in fake.requests[0].raw


def test_a_system_message_that_claude_takes_keeps_its_role(fake, cache):
    model = route(fake, "claude", "claude-opus-5")
    if not (model.profile or {}).get("mid_conversation_system_messages"):
        pytest.skip("needs an integration that sends one in place")
    cache.wrap(model).invoke([TOP, ASK, NOTE, SAID, NOTE, ASK, NOTE])
    roles = [message["role"] for message in fake.requests[0].body["messages"]]
    assert roles == ["user", "system", "assistant", "user", "system"]


@pytest.mark.parametrize("name", ["claude", "converse"])
def test_a_reminder_in_each_turn_does_not_cost_a_backup_its_cache(fake, cache, name):
    fake.fail(Fault(401), provider="openai")
    backup = route(fake, name, "claude-sonnet-4-6" if name == "claude" else None)
    model, history = cache.fallback(route(fake, "chat"), backup), [SYSTEM]
    for _ in range(3):
        history += [ASK, NOTE]
        history.append(model.invoke(history))
    assert fake.requests[-1].read_tokens >= fake.requests[-2].input_tokens


def test_without_repair_the_class_raises_its_own_error(fake):
    cache = LangCache(clock=fake.clock, repair=False)
    with pytest.raises(ValueError, match="system message"):
        cache.wrap(route(fake, "claude", "claude-sonnet-4-6")).invoke(PLACES["last"])
