import asyncio
import json

import httpx2
import openai
import pytest
from langgraph.errors import GraphInterrupt

from langcache.providers.failures import Trouble, classify
from langcache.testing import FakeProvider, Fault
from tests import needs
from tests.fallback.routes import SPECS, route


def failure_of(model, prompt="Hello."):
    with pytest.raises(Exception) as raised:
        list(model.stream(prompt))
    return classify(raised.value)


@pytest.mark.parametrize("name", SPECS)
def test_each_sdks_errors(name):
    fake = FakeProvider(context_window=100)
    model = route(fake, name, max_retries=0)
    expected = {
        Fault(529): Trouble.TRANSIENT,
        Fault(500): Trouble.TRANSIENT,
        Fault(429, retry_after=7): Trouble.TRANSIENT,
        Fault(connection=True): Trouble.TRANSIENT,
        Fault(stall=True): Trouble.TRANSIENT,
        Fault(cut_after=3, ending="drop"): Trouble.TRANSIENT,
        Fault(cut_after=3, ending="error"): Trouble.TRANSIENT,
        Fault(401): Trouble.DENIED,
        Fault(403): Trouble.DENIED,
        Fault(404): Trouble.DENIED,
        Fault(quota=True): Trouble.DENIED,
        Fault(400): Trouble.MALFORMED,
    }
    if name == "openrouter":
        # Its SDK would retry for minutes, and an error event ends its stream quietly.
        model.client.sdk_configuration.retry_config = None
        del expected[Fault(cut_after=3, ending="error")]
    for fault, trouble in expected.items():
        fake.fail(fault)
        failure = failure_of(model)
        assert (failure.trouble, failure.retry_after) == (trouble, fault.retry_after), fault
        fake.recover()
    assert failure_of(model, "word" * 200).trouble == Trouble.OVERFLOW


@pytest.mark.parametrize(
    "error",
    [
        ValueError("prompt is too long"),
        GraphInterrupt(),
        asyncio.CancelledError(),
        KeyboardInterrupt(),
    ],
)
def test_other_errors_are_no_providers(error):
    assert classify(error).trouble == Trouble.OTHER


def status_error(status, body, headers=None):
    request = httpx2.Request("POST", "http://127.0.0.1/")
    response = httpx2.Response(status, json=body, headers=headers, request=request)
    return openai.APIStatusError(f"Error code: {status}", response=response, body=body)


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf", "Wed, 21 Oct 2026 07:28:00 GMT"])
def test_an_unusable_retry_after_is_left_out(value):
    assert classify(status_error(429, {}, {"retry-after": value})).retry_after is None


def test_a_missing_item_is_the_requests_fault_and_a_missing_model_the_routes():
    item = status_error(404, {"message": "Item with id 'rs_1' not found."})
    model = status_error(404, {"message": "The model `gpt-9` does not exist."})
    assert [classify(item).trouble, classify(model).trouble] == [Trouble.MALFORMED, Trouble.DENIED]


def test_recorded_errors():
    seen = {}
    for path in needs.shared("data/recordings").glob("*/*.json"):
        for exchange in json.loads(path.read_text())["exchanges"]:
            if (exchange.get("status") or 0) >= 400:
                error = status_error(exchange["status"], exchange["response"])
                seen[path.parent.name, path.stem] = classify(error)
    overflows = {where: f for (where, name), f in seen.items() if "context_length" in name}
    # Azure and Gemini turned the oversized prompt away with their usual rate limit error.
    assert overflows.pop("azure") == (Trouble.TRANSIENT, 429, None)
    assert overflows.pop("gemini") == (Trouble.TRANSIENT, 429, 48)
    assert {failure.trouble for failure in overflows.values()} == {Trouble.OVERFLOW}
    expired = seen["gemini", "rig__prompt_caching_explicit_cache_expired"]
    assert expired.trouble == Trouble.MALFORMED
