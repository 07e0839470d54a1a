"""Each attempt's record has the id that its provider gave it in a header."""

from dataclasses import replace

import pytest

from langcache.testing import FakeProvider, Fault
from tests.providers.routes import ROUTES

HEADERS = {
    "anthropic": ["request-id"],
    "vertex": ["request-id"],
    "openai-chat": ["x-request-id"],
    "openai-responses": ["x-request-id"],
    "azure-chat": ["apim-request-id", "x-request-id"],
    "converse": ["x-amzn-RequestId"],
    "invoke-model": ["x-amzn-RequestId"],
    "anthropic-bedrock": ["x-amzn-RequestId"],
}


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("route", HEADERS)
def test_answered_retried_and_failed_attempts_have_theirs(route, streams, cache, monkeypatch):
    handle = FakeProvider.handle

    def with_ids(self, *request):
        delivery = handle(self, *request)
        others = {k: v for k, v in delivery.headers.items() if "request" not in k}
        ids = {name: f"{name} {len(self.requests)}" for name in HEADERS[route]}
        return replace(delivery, headers=others | ids)

    monkeypatch.setattr(FakeProvider, "handle", with_ids)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    fake = FakeProvider()
    model = cache.wrap(ROUTES[route].model(fake, max_retries=1))
    call = (lambda: list(model.stream("Hi"))) if streams else lambda: model.invoke("Hi")
    fake.fail(Fault(500), times=1)
    call()
    fake.fail(Fault(401), times=1)
    with pytest.raises(Exception, match="Invalid API key"):
        call()
    ids = [record.request_id for record in cache.report().calls]
    assert ids == [f"{HEADERS[route][0]} {n}" for n in (1, 2, 3)]
