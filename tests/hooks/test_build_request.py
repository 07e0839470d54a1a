"""A request that is built for a quote must be the one that the model would send."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from pydantic import BaseModel

from langcache.engine.sender import Sender
from langcache.hooks.pipeline import unbound
from langcache.hooks.sdk_patches import build_request
from langcache.providers.base import without
from langcache.providers.model_classes import model_class_of
from tests.fallback.routes import SPECS, route
from tests.helpers import LOOKUP, SYSTEM

IMAGE = {"type": "image", "base64": "bGVhZg==", "mime_type": "image/png"}
HISTORY = [
    SYSTEM,
    HumanMessage([{"type": "text", "text": "What is this?"}, IMAGE]),
    AIMessage("", tool_calls=[{"name": "lookup", "args": {"query": "leaf"}, "id": "call_1"}]),
    ToolMessage("A leaf.", tool_call_id="call_1"),
    AIMessage("A leaf."),
    HumanMessage("Of what?"),
]
VARIANTS = {name: (name, {}) for name in SPECS} | {
    "azure_chat": ("azure", {"use_responses_api": False}),
    "bedrock_by_converse": ("invoke_model", {"beta_use_converse_api": True}),
}


class Plant(BaseModel):
    """A plant."""

    name: str


BINDINGS = {
    "tools": lambda model: model.bind_tools([LOOKUP]).bind(stop=["END"]),
    "schema": lambda model: model.with_structured_output(Plant).first,
}


def essentials(request):
    body = without(request.body, "stream", "stream_options")
    return request.api, request.url, request.model, request.account, body


@pytest.fixture
def sent(monkeypatch):
    requests, send = [], Sender.send
    monkeypatch.setattr(
        Sender, "send", lambda self, *args: requests.append(self.request) or send(self, *args)
    )
    return requests


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("variant", VARIANTS)
async def test_the_built_request_is_the_one_sent(fake, cache, sent, variant, binding):
    name, options = VARIANTS[variant]
    bound = BINDINGS[binding](route(fake, name, **options))
    model, arguments = unbound(bound)
    if getattr(model, "use_responses_api", None):
        arguments.pop("stop", None)
    history = HISTORY if binding == "tools" and name != "deepseek" else [SYSTEM, HISTORY[-1]]
    built = build_request(model_class_of(type(model)), model, history, arguments)
    assert not fake.requests
    cache.wrap(model).invoke(history, **arguments)
    await cache.wrap(model).ainvoke(history, **arguments)
    assert [essentials(request) for request in sent] == [essentials(built)] * 2


async def test_a_model_with_only_an_async_client(fake, cache, sent):
    async def key():
        return "fake-key"

    model = route(fake, "chat", api_key=key)
    assert model.root_client is None
    built = build_request(model_class_of(type(model)), model, HISTORY, {})
    await cache.wrap(model).ainvoke(HISTORY)
    assert essentials(sent[0]) == essentials(built)


@pytest.mark.parametrize("name", ["converse", "invoke_model"])
def test_building_for_bedrock_runs_no_subclass_s_method_and_logs_no_error(fake, name, caplog):
    model = route(fake, name, streaming=True) if name == "invoke_model" else route(fake, name)
    client = model.client

    class SendsItsOwnWay(type(model)):
        def _generate(self, *args, **kwargs):
            raise AssertionError("This might have sent a request.")

    object.__setattr__(model, "__class__", SendsItsOwnWay)
    built = build_request(model_class_of(SendsItsOwnWay), model, [SYSTEM, HISTORY[-1]], {})
    assert built.body["messages"] and model.client is client
    assert not fake.requests and not caplog.records
