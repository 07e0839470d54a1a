"""What is read from a reply's body, in the forms that gateways give it."""

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from langcache.testing import FakeProvider
from tests.helpers import openai_http
from tests.providers.routes import ROUTES

GATEWAY = "https://gateway.test/v1"
CLAUDES = {"cache_read_input_tokens": 8000, "cache_creation_input_tokens": 2000}
READ = {"prompt_tokens_details": {"cached_tokens": 8000}}


def answering(status, body):
    transport = openai_http.MockTransport(lambda request: openai_http.Response(status, json=body))
    return {
        "base_url": GATEWAY,
        "api_key": "x",
        "http_client": openai_http.Client(transport=transport),
    }


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 10_100, **CLAUDES},
        {"prompt_tokens": 100, **CLAUDES},
        {"prompt_tokens": 100, "total_tokens": 10_110, **CLAUDES},
        {"prompt_tokens": 8_100, **READ, **CLAUDES},
        {
            "prompt_tokens": 10_100,
            "prompt_tokens_details": {"cached_tokens": 8000, "cache_creation_tokens": 2000},
        },
    ],
)
def test_each_way_of_counting_the_cache_gives_one_bill(usage, cache):
    usage = {"completion_tokens": 10, "total_tokens": usage["prompt_tokens"] + 10} | usage
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "A"}}
    body = {"id": "c", "model": "claude-sonnet-4-6", "choices": [choice], "usage": usage}
    cache.wrap(ChatOpenAI(model="claude-sonnet-4-6", **answering(200, body))).invoke("Hello")
    [call] = cache.report().calls
    assert (call.plain_tokens, call.read_tokens, call.write_tokens) == (100, 8000, 2000)
    assert (call.output_tokens, call.cost_usd) == (10, pytest.approx(0.01035))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("route", ["anthropic", "openai-responses", "gemini", "openrouter-claude"])
def test_with_no_header_the_request_id_is_the_body_s(route, streams, fake, cache, monkeypatch):
    handle, bodies = FakeProvider.handle, []

    def without_ids(self, *request):
        delivery = handle(self, *request)
        for name in [name for name in delivery.headers if "request" in name.lower()]:
            del delivery.headers[name]
        bodies.append(repr(delivery))
        return delivery

    monkeypatch.setattr(FakeProvider, "handle", without_ids)
    model = cache.wrap(ROUTES[route].model(fake))
    list(model.stream("Hi")) if streams else model.invoke("Hi")
    [call] = cache.report().calls
    assert call.request_id and f'"{call.request_id}"' in bodies[0]


def test_a_refusal_s_request_id_is_read_from_its_body(cache):
    error = {"type": "authentication_error", "message": "Invalid API key"}
    options = answering(401, {"type": "error", "error": error, "request_id": "req_1"})
    with pytest.raises(Exception, match="Invalid API key"):
        cache.wrap(ChatAnthropic(model="claude-sonnet-5-5", **options)).invoke("Hi")
    assert cache.report().calls[0].request_id == "req_1"
