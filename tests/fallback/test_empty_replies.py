import json

import httpx2
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI

from langcache import EmptyReplyError
from langcache.testing import Fault
from tests.fallback.hosts import Host, completion, events
from tests.fallback.routes import ORPHAN, call, route

STYLES = ["invoke", "ainvoke", "stream", "astream"]


def chat(finish, text="", name="local"):
    return Host("http://127.0.0.1/v1", name, lambda body: completion(body, text, finish)).model


def gemini(reply):
    def answer(request):
        return events(reply) if "stream" in request.url.path else httpx2.Response(200, json=reply)

    arguments = {"transport": httpx2.MockTransport(answer)}
    return ChatGoogleGenerativeAI(
        model="gemini-3.5-flash", api_key="dummy", vertexai=False, client_args=arguments
    )


def claude(stop):
    usage = {"input_tokens": 20, "output_tokens": 0}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "claude-fable-5"}
    message |= {"content": [], "usage": usage}

    def answer(request):
        if not json.loads(request.content).get("stream"):
            return httpx2.Response(200, json=message | {"stop_reason": stop})
        return events(
            {"type": "message_start", "message": message},
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
            {"type": "message_stop"},
        )

    client = httpx2.Client(transport=httpx2.MockTransport(answer))
    return ChatAnthropic(model="claude-fable-5", api_key="dummy", http_client=client)


def candidate(reason, *parts):
    return {"candidates": [{"finishReason": reason, "content": {"parts": list(parts)}}]}


FAILURES = [
    (lambda: claude("refusal"), "refusal", True),
    (lambda: claude("model_context_window_exceeded"), "model_context_window_exceeded", False),
    (lambda: gemini(candidate("MALFORMED_FUNCTION_CALL")), "MALFORMED_FUNCTION_CALL", False),
    (lambda: gemini(candidate("RECITATION")), "RECITATION", True),
    (lambda: gemini({"promptFeedback": {"blockReason": "OTHER"}}), "OTHER", True),
    (lambda: chat("content_filter"), "content_filter", True),
    (
        lambda: chat("function_call_filter: MALFORMED_FUNCTION_CALL"),
        "MALFORMED_FUNCTION_CALL",
        False,
    ),
    (lambda: chat("insufficient_system_resource"), "insufficient_system_resource", False),
    (lambda: chat("error"), "error", False),
]


@pytest.mark.parametrize("style", ["invoke", "stream"])
@pytest.mark.parametrize(("primary", "reason", "refused"), FAILURES)
async def test_classify_sees_it_and_only_a_refusal_stays(
    fake, cache, primary, reason, refused, style
):
    seen = []
    model = cache.fallback(primary(), route(fake, "vertex"), classify=seen.append, max_wait=0)
    reply = await call(model, style)
    assert [(type(e), e.reason, e.refused) for e in seen] == [(EmptyReplyError, reason, refused)]
    assert bool(reply.text) == bool(fake.requests) == (not refused)


@pytest.mark.parametrize("style", STYLES)
async def test_a_user_may_send_a_refusal_to_the_backup(fake, cache, style):
    routes = chat("content_filter"), route(fake, "vertex")
    assert (await call(cache.fallback(*routes, classify=lambda error: "unknown"), style)).text


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("fault", [Fault(529), Fault(401), Fault(400, message=ORPHAN)])
@pytest.mark.parametrize("finish", ["malformed_function_call", "error"])
async def test_if_no_route_does_better_the_empty_reply_is_returned(
    fake, cache, finish, fault, style
):
    fake.fail(fault)
    reply = await call(cache.fallback(chat(finish), route(fake, "vertex")), style)
    assert fake.requests and reply.response_metadata["finish_reason"] == finish


@pytest.mark.parametrize(
    "kind", [None, "transient", "denied", "overflow", "malformed", "interrupt", "unknown"]
)
def test_of_several_empty_replies_the_first_routes_is_returned(cache, kind):
    routes = chat("other"), chat("content_filter", name="backup")
    reply = cache.fallback(*routes, classify=lambda error: kind).invoke("Hello.")
    assert reply.response_metadata["finish_reason"] == "other"


@pytest.mark.parametrize(("finish", "text"), [("stop", ""), ("length", ""), ("other", "Half")])
def test_other_replies_are_answers(fake, cache, finish, text):
    routes = chat(finish, text), route(fake, "vertex")
    assert cache.fallback(*routes, classify=lambda error: "unknown").invoke("Hello.").text == text
    assert not fake.requests


def test_thinking_alone_is_no_answer(fake, cache):
    primary = gemini(candidate("MALFORMED_FUNCTION_CALL", {"text": "Hm.", "thought": True}))
    assert cache.fallback(primary, route(fake, "vertex")).invoke("Hello.").text


def test_one_flawed_reply_does_not_move_the_conversation(fake, cache):
    host = Host(
        "http://127.0.0.1/v1",
        "local",
        lambda body: completion(body, "", "other") if len(body["messages"]) == 1 else None,
    )
    model = cache.fallback(host.model, route(fake, "vertex"))
    assert model.invoke(["Hello.", model.invoke("Hello."), "Go on."]).text == "Forty."
