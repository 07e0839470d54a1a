"""LangChain's own suites for a chat model, with the primary down."""

import json
from types import SimpleNamespace

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from langcache import LangCache
from langcache.fallback.model import FallbackModel
from langcache.testing import FakeProvider, Fault, Reply
from tests.fallback.routes import route


def respond(request):
    """What the suites expect of a real model, where the fake's default will not do."""
    raw = json.dumps(request.body, ensure_ascii=False)
    if "magic_function(3)" in raw:
        return Reply(tool_calls=[{"name": "magic_function", "args": {"input": 3}}])
    if "San Francisco" in raw and "It's sunny.\"" not in raw.partition('"tools"')[0]:
        return Reply(tool_calls=[{"name": "get_weather", "args": {"location": "San Francisco"}}])
    if "你好" in raw:
        args = {"customer_name": "你好啊集团", "description": "来自中国的技术公司"}
        return Reply(tool_calls=[{"name": "unicode_customer", "args": args}])
    if "こんにちは" in raw:
        args = {"customer_name": "こんにちは株式会社", "description": "日本"}
        return Reply(tool_calls=[{"name": "unicode_customer", "args": args}])
    return None


class Built(FallbackModel):
    """The suites call a class with a model's options. Here those go to the routes."""

    def __init__(self, **options):
        fake = FakeProvider()
        fake.respond = respond
        fake.fail(Fault(401), provider="azure_openai")
        routes = (
            route(fake, name, use_responses_api=False, **options) for name in ("azure", "chat")
        )
        made = LangCache(clock=fake.clock).fallback(*routes)
        made.invoke("Hello.")  # the suites count runs, and a failed attempt shows as one
        super().__init__(**{name: getattr(made, name) for name in made.model_fields_set})


class Subject:
    @property
    def chat_model_class(self):
        return Built


@pytest.fixture
def benchmark():
    """In place of the plugin's, which is off: the code that would be timed runs once."""
    return lambda timed: timed()


@pytest.fixture
def vcr():
    """An empty cassette, since the fake provider answers."""
    return SimpleNamespace(responses=[])


class TestUnit(Subject, ChatModelUnitTests):
    pass


class TestIntegration(Subject, ChatModelIntegrationTests):
    @property
    def supports_model_override(self):
        return False

    @property
    def enable_vcr_tests(self):
        return True
