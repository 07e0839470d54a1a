"""The ledger matches the invoice, and says what it does not know."""

import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage

from langcache import Call, LangCache, Price
from langcache.ledger import booking, ledger
from langcache.ledger.log import CallLog, read_log
from langcache.planning.usage import Usage
from langcache.testing import FakeProvider, Fault
from tests.helpers import SYSTEM, converse, openai_http, text
from tests.ledger.records import in_trial, new_ledger

PROMPT = [SYSTEM, HumanMessage("Hello")]


def claude_reporting(model, usages):
    def respond(request):
        reply = {"type": "message", "role": "assistant", "id": "m", "model": model}
        content = [{"type": "text", "text": "Yes."}]
        return openai_http.Response(200, json=reply | {"content": content, "usage": next(usages)})

    client = openai_http.Client(transport=openai_http.MockTransport(respond))
    return ChatAnthropic(model=model, api_key="dummy", http_client=client)


@pytest.mark.parametrize(
    ("model", "prices"),
    [
        ("claude-sonnet-4-6", None),
        ("in-house", {"in-house": Price(input=3, output=15, write=3.75, read=0.30)}),
        ("claude-opus-5", {"anthropic:claude-opus-5": {"input": 3}}),
    ],
)
def test_ten_questions_on_a_101k_prefix(model, prices):
    counts = {"input_tokens": 2200, "output_tokens": 500}
    usages = [counts | {"cache_creation_input_tokens": 101_000, "cache_read_input_tokens": 0}]
    usages += [counts | {"cache_read_input_tokens": 101_000}] * 9
    cache = LangCache(prices=prices)
    converse(cache.wrap(claude_reporting(model, iter(usages))), 10)
    report = cache.report()
    assert round(report.cost_usd, 2) == 0.79
    assert round(report.cost_usd + report.saved_usd, 2) == 3.17
    assert report.hit_rate == pytest.approx(909_000 / 1_032_000)
    assert report.effective_input_price == pytest.approx(0.71745 / 1.032)
    assert [call.expected_miss_usd for call in report.calls[:2]] == pytest.approx([0, 0.34845])


def test_an_unknown_price_is_not_zero():
    cache = LangCache()
    cache.wrap(
        claude_reporting("in-house", iter([{"input_tokens": 9, "output_tokens": 1}]))
    ).invoke("Hi")
    report = cache.report()
    assert (report.calls[0].cost_usd, report.cost_usd, report.saved_usd) == (None, None, None)
    assert "unknown" in str(report)
    assert "$0.0" not in str(report)


@pytest.mark.parametrize(
    ("spec", "options", "tokens"),
    [
        ("anthropic:claude-haiku-5-5", {"thinking": {"type": "adaptive"}}, 60_000),
        ("openai:gpt-5.6-sol", {"service_tier": "priority"}, 2000),
        ("openai:gpt-5.6-sol", {"service_tier": "flex", "use_responses_api": False}, 2000),
        ("openai:gpt-4o", {}, 2000),
    ],
)
@pytest.mark.parametrize("streaming", [False, True])
def test_tiers_are_billed_as_the_provider_bills(spec, options, tokens, streaming, fake, cache):
    converse(cache.wrap(fake.chat_model(spec, streaming=streaming, **options)), 3, tokens=tokens)
    costs = [call.cost_usd for call in cache.report().calls]
    assert costs == pytest.approx([request.cost_usd for request in fake.requests])


def test_a_missing_write_count_is_said(fake, cache):
    converse(cache.wrap(fake.chat_model("openai:gpt-4o")), 2)
    assert [call.write_tokens for call in cache.report().calls] == [None, None]
    assert "reports no writes" in str(cache.report())


def test_a_cut_stream_is_a_failed_attempt_with_what_it_announced(claude, fake, cache):
    fake.fail(Fault(cut_after=3, ending="drop"), times=1)
    with pytest.raises(Exception, match=r"."):
        list(claude.stream(PROMPT))
    abandoned = claude.stream(PROMPT)
    next(abandoned), abandoned.close()
    cut, closed = cache.report().calls
    assert cut.error and cut.write_tokens == fake.requests[0].write_tokens > 0
    assert cut.incomplete and closed.incomplete and cache.report().totals.failed == 1
    assert not closed.error and closed.read_tokens == fake.requests[1].read_tokens > 0


def test_a_lost_connection_has_an_unknown_cost(claude, fake, cache):
    fake.fail(Fault(connection=True))
    with pytest.raises(Exception, match="Connection"):
        claude.invoke(PROMPT)
    assert [(call.input_tokens, call.cost_usd) for call in cache.report().calls] == [(None, None)]


def test_records_carry_their_timing_and_the_estimate():
    fake = FakeProvider(latency=2, generation_time=3)
    cache = LangCache(clock=fake.clock)
    converse(cache.wrap(fake.chat_model("anthropic:claude-sonnet-5", streaming=True)), 3)
    call = cache.report().calls[-1]
    assert (call.first_token_s, call.duration_s, call.waited_s) == (2, 5, 0)
    assert call.expected_input_cost_usd == pytest.approx(call.input_cost_usd, rel=0.05)


def test_totals_stay_exact_when_records_and_threads_are_dropped(fake, monkeypatch):
    monkeypatch.setattr(ledger, "KEPT_CALLS", 3)
    monkeypatch.setattr(ledger, "KEPT_CELLS", 5)
    cache = LangCache(clock=fake.clock)
    for thread in range(6):
        model = fake.chat_model(["anthropic:claude-sonnet-5-5", "openai:gpt-5.6-sol"][thread % 2])
        cache.wrap(model).invoke(PROMPT, {"metadata": {"thread_id": thread}})
    report = cache.report()
    assert [call.thread for call in report.calls] == ["3", "4", "5"]
    assert report.cost_usd == pytest.approx(fake.cost_usd)
    assert set(report.by("thread")) == {"5", ledger.EARLIER_THREADS}
    claude = sum(request.cost_usd for request in fake.requests[::2])
    assert cache.report(provider="anthropic").cost_usd == pytest.approx(claude)
    with pytest.raises(ValueError, match="thread, node, model, provider"):
        report.by("colour")


def test_the_log_holds_each_record_and_no_prompt_text(fake, tmp_path, caplog):
    path = tmp_path / "calls.jsonl"
    path.write_text('{"format":1,"at":17')
    cache = LangCache(log=path, clock=fake.clock)
    model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5"))
    for turn in range(3):
        model.invoke(f"{text(2000)}\nThe password is swordfish{turn}")
    _, *lines = path.read_bytes().splitlines()
    assert [json.loads(line)["format"] for line in lines] == [2, 2, 2]
    assert [call.cost_usd for call in read_log(lines)] == [c.cost_usd for c in cache.report().calls]
    assert "swordfish" not in path.read_text() + caplog.text + str(cache.report())


def test_another_writer_s_torn_line_costs_no_further_record(tmp_path):
    path = tmp_path / "calls.jsonl"
    log = CallLog(path)
    log(Call(at=1, provider="p", model="m", labels={"format": "1"}))
    whole = path.read_bytes()
    path.write_bytes(whole[:50] + whole + whole[:50])  # a race with a torn line, then another
    log(Call(at=2, provider="p", model="m"))
    assert json.loads(path.read_bytes().splitlines()[-1])["at"] == 2
    entries = [getattr(entry, "at", "torn") for entry in read_log(path.open("rb"))]
    assert entries == ["torn", 1, "torn", 2]


def test_a_line_that_is_still_being_written_is_not_taken_for_torn(tmp_path):
    log, call = CallLog(tmp_path / "log"), Call(at=1, provider="p", model="m", reason="x" * 9000)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(log, [call] * 3000))
    assert len(log.path.read_bytes().splitlines()) == 3000


def test_a_trial_s_and_an_invoice_s_fields_survive_the_log(tmp_path):
    log = CallLog(tmp_path / "log")
    log(in_trial("u", False, 1.0, estimated=True, write_tokens_by_ttl={300: 1000}))
    (full,) = read_log(log.path.read_bytes().splitlines())
    assert (full.holdout, full.estimated, full.write_tokens_by_ttl) == (0.5, True, {300: 1000})


@pytest.mark.parametrize(
    ("stated", "ttl", "expected"),
    [
        ({3600: 700, 300: 300}, 300, {3600: 700, 300: 300}),
        ({3600: 700, 300: 0}, 300, {3600: 700, 300: 300}),
        ({}, 1800, {1800: 1000}),
        ({3600: 5000}, 300, {3600: 1000}),
        ({}, None, {}),
    ],
)
def test_writes_are_split_by_the_lifetime_that_was_billed(stated, ttl, expected):
    call = Call(at=1.8e9, provider="anthropic", model="claude-sonnet-5-5", ttl_s=ttl)
    new_ledger().price(call, Usage(2000, read=0, written=1000, written_by_ttl=stated))
    assert call.write_tokens_by_ttl == expected


def test_a_delegated_model_stays_in_its_request_and_trial():
    call, usage = in_trial("u", True, None, request_id="req_1"), Usage(9)
    usage.delegated = {"claude-opus-5": Usage(100)}
    _, other = booking.price(new_ledger(), call, usage, None, "anthropic")
    assert (other.request_id, other.trial_unit, other.held_out) == ("req_1", "u", True)


def _append(path, worker):
    log = CallLog(path)
    for n in range(300):
        log(Call(at=n, provider="p", model=str(worker), reason="x" * 5000))


def test_several_processes_share_a_log(tmp_path):
    path = tmp_path / "calls.jsonl"
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.starmap(_append, [(path, worker) for worker in range(3)])
    assert len({(call.model, call.at) for call in read_log(path.open("rb"))}) == 900


def test_a_full_disk_is_a_fault_of_ours_and_fails_no_call(fake, tmp_path):
    folder = tmp_path / "gone"
    folder.mkdir()
    cache = LangCache(log=folder / "calls.jsonl", clock=fake.clock)
    (folder / "calls.jsonl").unlink(), folder.rmdir()
    converse(cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5")), 2)
    assert len(cache.report().calls) == 2


def test_prompt_text_expires_in_an_idle_process(claude, fake, cache):
    converse(claude, 2)
    sections = list(cache._engine.parser._by_start.values())
    assert any(section() for section in sections)
    fake.clock.advance(3 * 3600)
    assert not any(section() for section in sections)


def test_prewarms_and_calls_out_of_reach_leave_the_comparison_whole(fake):
    cache = LangCache(clock=fake.clock, prices={"in-house": {"input": 2, "output": 2}})
    model = fake.chat_model("anthropic:claude-sonnet-5-5")
    warmed = cache.prewarm(model, PROMPT)
    usage = {"input_tokens": 1000, "output_tokens": 0, "total_tokens": 1000}
    other = GenericFakeChatModel(messages=iter([AIMessage("Yes", usage_metadata=usage)]))
    cache.wrap(other).invoke("Hi", model="in-house")
    assert cache.report().stock_input_cost_usd == pytest.approx(0.002)
    assert cache.report().saved_vs_stock_usd == pytest.approx(-warmed.input_cost_usd)
