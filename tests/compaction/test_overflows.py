"""Refusals for size that no list of wordings foresees, and limits that are not in tokens."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_openai import ChatOpenAI
from openai import BadRequestError

from langcache import Compaction, CompactionError
from tests.compaction.helpers import GIST, chat, imported, records, summaries
from tests.helpers import openai_http

IMAGE = {"type": "image", "base64": "aW1hZ2U=", "mime_type": "image/png"}


def host(fake, refuses, wording, **options):
    def handle(request):
        if refuses(request.read()):
            return openai_http.Response(400, json={"error": {"message": wording}})
        return fake.transport.handle_request(request)

    client = openai_http.Client(transport=openai_http.MockTransport(handle))
    url = "https://llm.example.test/v1"
    return ChatOpenAI(model="house", api_key="dummy", base_url=url, http_client=client, **options)


@pytest.mark.parametrize("strategy", ["summarize", "trim"])
@pytest.mark.parametrize("wording", ["Prompt exceeds max length", "Over our limit", "输入过长", ""])
def test_a_chat_goes_on_whatever_the_wording(fake, cache, wording, strategy):
    model = host(fake, lambda body: len(body) > 48_000, wording)

    history = chat(cache.wrap(model, compact=Compaction(strategy=strategy)).invoke, 14)

    assert records(history)


def test_a_history_of_several_unknown_windows_is_summarized_whole(fake, cache):
    model = host(fake, lambda body: len(body) > 48_000, "Bad request")

    cache.wrap(model, compact=Compaction(90_000, 1_500)).invoke(imported(30))

    shown = b"".join(r.raw for r in fake.requests)
    assert all(f"Reply {n}.".encode() in shown for n in range(30))


@pytest.mark.parametrize(
    "wording", ["Too much media: 0 document pages + 6 images > 5", "No more than 5 pictures: limit"]
)
@pytest.mark.parametrize("count", [6, 30])
def test_a_limit_on_images_is_an_overflow(fake, cache, wording, count):
    model = host(fake, lambda body: body.count(b"aW1hZ2U=") > 5, wording)
    history = [HumanMessage([IMAGE]), AIMessage("Seen.")] * count

    reply = cache.wrap(model, compact=Compaction()).invoke([*history, HumanMessage("So?")])

    assert records([reply]) and GIST.encode() in fake.requests[-1].raw
    assert sum(r.raw.count(b"aW1hZ2U=") for r in fake.requests) >= count


def test_too_many_images_in_one_message_are_not_reported_as_tokens(fake, cache):
    model = host(fake, lambda body: body.count(b"aW1hZ2U=") > 5, "Too much media: 6 images > 5")

    with pytest.raises(CompactionError, match="limit on images and documents"):
        cache.wrap(model, compact=Compaction()).invoke([HumanMessage([IMAGE] * 6)])


def test_a_refusal_that_names_another_cause_costs_no_summary(fake, cache):
    model = host(fake, lambda body: b"So?" in body, "The prompt was flagged by our content policy")

    with pytest.raises(BadRequestError):
        cache.wrap(model, compact=Compaction()).invoke(imported(8))
    assert not fake.requests


def test_a_wrong_guess_raises_the_providers_error_and_compacts_nothing(fake, cache):
    model = cache.wrap(host(fake, lambda body: b"So?" in body, "Bad"), compact=Compaction())

    for _ in range(8):
        with pytest.raises(BadRequestError):
            model.invoke(imported(8))
    model.invoke([*imported(8)[:-1], HumanMessage("Well?")])

    assert len(summaries(fake)) == 4 and GIST.encode() not in fake.requests[-1].raw
