import asyncio
import json
from datetime import UTC, datetime
from email.utils import formatdate

import httpx2
import openai
import pytest
from langgraph.errors import GraphInterrupt

from langcache.planning.failures import ErrorKind
from langcache.providers.failures import classify
from langcache.testing import FakeProvider, Fault
from tests import needs
from tests.fallback.hosts import Host
from tests.fallback.routes import ORPHAN, SPECS, route


def failure_of(model, prompt="Hello."):
    with pytest.raises(Exception) as raised:
        list(model.stream(prompt))
    return classify(raised.value)


@pytest.mark.parametrize("name", SPECS)
def test_each_sdks_errors(name):
    fake = FakeProvider(context_window=100)
    model = route(fake, name, max_retries=0)
    expected = {
        Fault(529): ErrorKind.TRANSIENT,
        Fault(500): ErrorKind.TRANSIENT,
        Fault(429, retry_after=7): ErrorKind.TRANSIENT,
        Fault(connection=True): ErrorKind.TRANSIENT,
        Fault(stall=True): ErrorKind.TRANSIENT,
        Fault(cut_after=3, ending="drop"): ErrorKind.TRANSIENT,
        Fault(cut_after=3, ending="error"): ErrorKind.TRANSIENT,
        Fault(401): ErrorKind.DENIED,
        Fault(403): ErrorKind.DENIED,
        Fault(404): ErrorKind.DENIED,
        Fault(quota=True): ErrorKind.DENIED,
        Fault(400): ErrorKind.UNKNOWN,
        Fault(400, message=ORPHAN): ErrorKind.MALFORMED,
    }
    if name == "qwen":  # DashScope words its limit for a minute so
        expected[Fault(quota=True)] = ErrorKind.TRANSIENT
    if name == "openrouter":
        # Its SDK would retry for minutes, and an error event ends its stream quietly.
        model.client.sdk_configuration.retry_config = None
        del expected[Fault(cut_after=3, ending="error")]
    for fault, trouble in expected.items():
        fake.fail(fault)
        failure = failure_of(model)
        assert (failure.kind, failure.retry_after) == (trouble, fault.retry_after), fault
        fake.recover()
    assert failure_of(model, "word" * 200).kind == ErrorKind.OVERFLOW


@pytest.mark.parametrize(
    "error",
    [
        GraphInterrupt(),
        asyncio.CancelledError(),
        KeyboardInterrupt(),
    ],
)
def test_an_interrupt_is_no_failure(error):
    assert classify(error).kind == ErrorKind.INTERRUPT


def status_error(status, body, headers=None):
    request = httpx2.Request("POST", "http://127.0.0.1/")
    response = httpx2.Response(status, json=body, headers=headers, request=request)
    return openai.APIStatusError(f"Error code: {status}", response=response, body=body)


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf", "Wed, 21 Oct 2015 07:28:00 GMT"])
def test_an_unusable_retry_after_is_left_out(value):
    assert classify(status_error(429, {}, {"retry-after": value})).retry_after is None


@pytest.mark.parametrize(
    "date",
    [
        "Thu, 01 Jan 2026 00:00:07 GMT",
        "Thursday, 01-Jan-26 00:00:07 GMT",
        "Thu Jan  1 00:00:07 2026",
        "Thu, 01 Jan 2026 01:00:07 +0100",
    ],
)
def test_a_retry_after_may_be_a_date(date):
    error = status_error(429, {}, {"retry-after": date})
    assert classify(error, now=datetime(2026, 1, 1, tzinfo=UTC).timestamp()).retry_after == 7


def test_a_route_is_not_asked_again_before_the_date_that_it_gave(fake, cache):
    asked, due = [], int(fake.clock.now()) + 8

    def limit(body):
        asked.append(fake.clock.now())
        headers = {"retry-after": formatdate(due, usegmt=True)}
        return httpx2.Response(429, json={}, headers=headers) if len(asked) == 1 else None

    cache.fallback(Host("http://127.0.0.1/v1", "local", limit).model).invoke("Hello.")
    assert len(asked) == 2 and due <= asked[1] < due + 3


def test_a_missing_item_is_the_requests_fault_and_a_missing_model_the_routes():
    item = status_error(404, {"message": "Item with id 'rs_1' not found."})
    model = status_error(404, {"message": "The model `gpt-9` does not exist."})
    assert [classify(item).kind, classify(model).kind] == [ErrorKind.UNKNOWN, ErrorKind.DENIED]


def test_recorded_errors():
    seen = {}
    for path in needs.shared("data/recordings").glob("*/*.json"):
        for exchange in json.loads(path.read_text())["exchanges"]:
            if (exchange.get("status") or 0) >= 400:
                error = status_error(exchange["status"], exchange["response"])
                seen[path.parent.name, path.stem] = classify(error)
    overflows = {where: f for (where, name), f in seen.items() if "context_length" in name}
    # Azure and Gemini turned the oversized prompt away with their usual rate limit error.
    assert overflows.pop("azure") == (ErrorKind.TRANSIENT, 429, None)
    assert overflows.pop("gemini") == (ErrorKind.TRANSIENT, 429, 48)
    assert {failure.kind for failure in overflows.values()} == {ErrorKind.OVERFLOW}
    expired = seen["gemini", "rig__prompt_caching_explicit_cache_expired"]
    assert expired.kind == ErrorKind.UNKNOWN


@pytest.mark.parametrize(
    ("status", "said", "kind"),
    [
        (429, "insufficient_quota: You exceeded your current quota.", "denied"),
        (429, "insufficient_quota: Allocated quota exceeded.", "transient"),
        (429, "insufficient_quota: see help.aliyun.com for the token limit.", "transient"),
        (400, "Arrearage: see help.aliyun.com.", "denied"),
        (400, "Incorrect API key provided: xa***.", "denied"),
    ],
)
def test_vendors_own_wordings(status, said, kind):
    assert classify(status_error(status, {"message": said})).kind == kind


@pytest.mark.parametrize(("code", "kind"), [(502, "transient"), ("402", "denied"), (7, "unknown")])
def test_an_error_inside_a_200_is_judged_by_its_own_code(code, kind):
    assert classify(ValueError({"code": code, "message": "No."})).kind == kind
