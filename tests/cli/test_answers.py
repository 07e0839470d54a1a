import json
import logging
import re

import langchain.chat_models
import pytest
from click.testing import CliRunner
from langchain_core.language_models import FakeListChatModel

from langcache.cli import main
from langcache.cli.answers import LEAST_FILLER
from langcache.cli.trial.cases import STEADY_TOOL, TURNS, Case, generate
from langcache.cli.trial.comparison import difference, run
from langcache.cli.trial.templates import DEV, SPLITS, TEST
from langcache.testing import Fault, Reply

CLAUDE = "anthropic:claude-sonnet-5-5"
SELF_HOSTED = "openai:smollm2"
KINDS = list(TEST.templates)
TEXT_KINDS = [kind for kind in KINDS if kind != "bound tool"]
FIXED_KINDS = ["control", "lookalike"]


@pytest.fixture
def new_model(fake):
    def make(spec):
        address = {"base_url": "http://llama.test/v1"} if spec == SELF_HOSTED else {}
        return fake.chat_model(spec, max_retries=0, **address)

    return make


@pytest.fixture
def answers(new_model, monkeypatch):
    monkeypatch.setattr(langchain.chat_models, "init_chat_model", new_model)
    yield lambda *args: CliRunner().invoke(main, ["answers", *map(str, args)])
    logging.getLogger("langcache").setLevel(logging.NOTSET)


def quoted(text):
    return json.dumps(text)[1:-1]


def test_a_model_that_reads_only_the_system_prompt_is_caught(answers, fake, tmp_path, monkeypatch):
    cases = [generate(TEST, kind, 0, seed=0, filler=0) for kind in KINDS]

    def respond(request):
        case = cases[(len(fake.requests) - 1) // (TURNS + 1)]
        if case.kind == "bound tool":
            return Reply(tool_calls=[{"name": request.tools[-1], "args": {}}])
        return case.right if case.right in json.dumps(request.body["system"]) else case.stale[0]

    monkeypatch.setenv("LANGCACHE_MODE", "off")
    fake.respond = respond
    result = answers(CLAUDE, "--cases", 1, "--out", tmp_path / "out.jsonl")
    assert result.output.startswith(f"Making up to {len(fake.requests)} calls")
    for kind in KINDS:
        appended = "1/0/0" if kind in (*FIXED_KINDS, "bound tool") else "0/1/0"
        assert re.search(rf"{kind} +1 +1/0/0 +{appended} ", result.stdout)
    assert re.search(r"all +10 +10/0/0 +3/7/0 +-70 ", result.stdout)
    first = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert first["own"]["text"] == first["case"]["right"]
    assert first["appended"]["request"]["messages"] == fake.requests[TURNS - 1].body["messages"]
    assert not fake.refusals


@pytest.mark.parametrize("kind", TEXT_KINDS)
@pytest.mark.parametrize(("spec", "filler"), [(CLAUDE, 1200), (SELF_HOSTED, LEAST_FILLER)])
def test_the_two_requests_differ_in_where_the_change_is(fake, new_model, spec, filler, kind):
    case = generate(TEST, kind, 0, seed=0, filler=filler)
    outcome = run(new_model(spec), case)
    assert not outcome.skipped and not fake.refusals
    appended, own = (json.dumps(each.body) for each in fake.requests[-2:])
    system = quoted(case.turns[-1].system)
    assert system in own and "<context-" not in own
    assert system not in appended and "</context-" in appended
    said = [text for turn in case.turns for text in (turn.user, turn.reply) if text]
    assert all(text in appended and text in own for text in [case.right, *said])


def test_earlier_replies_are_cut_short_and_keep_their_records(fake, new_model):
    case = generate(TEST, "time", 0, seed=0, filler=LEAST_FILLER)
    run(new_model(SELF_HOSTED), case)
    limits = [each.body.get("max_completion_tokens") for each in fake.requests]
    assert limits == [1, 1, 1, None, None]
    assert case.stale[-1] in json.dumps(fake.requests[-2].body)  # as an earlier turn's stamp


def test_both_requests_offer_only_the_current_tools(fake, new_model):
    case = generate(TEST, "bound tool", 0, seed=0, filler=1200)
    run(new_model(CLAUDE), case)
    appended, own = fake.requests[-2:]
    assert appended.tools == own.tools == [STEADY_TOOL, case.right]
    assert appended.body["tools"] != own.body["tools"]


def test_a_model_with_no_profile_gets_little_filler_and_no_choice_of_tools(answers, fake):
    result = answers(SELF_HOSTED, "--cases", 1, "--split", "dev")
    assert re.search(r"all +9 ", result.stdout) and "bound tool" not in result.stdout
    assert all(DEV.opening.encode() in each.raw for each in fake.requests)
    assert max(each.input_tokens for each in fake.requests) < 600


def test_a_case_with_nothing_appended_is_not_counted(answers):
    result = answers("openai:gpt-4.1", "--cases", 1)
    assert re.search(r"all +9 ", result.stdout)
    assert 'Left out 1 of "bound tool": this route has no form' in result.stdout


def test_a_prompt_too_short_to_cache_is_said_to_be(answers):
    result = answers(CLAUDE, "--filler", 0)
    assert result.exit_code == 1 and "nothing was compared" in result.output
    assert 'Left out 1 of "memory": the prompt was too short' in result.stdout
    assert "--filler 4500" in result.stdout


def test_a_model_that_langcache_cannot_see_stops_after_one_round(answers, monkeypatch):
    class Unseen(FakeListChatModel):
        def bind_tools(self, tools):
            return self

    monkeypatch.setattr(langchain.chat_models, "init_chat_model", lambda _: Unseen(responses=["a"]))
    result = answers("unseen")
    assert result.exit_code == 1 and "nothing was compared" in result.output
    assert 'Left out 1 of "time": langcache does not support' in result.output


def test_an_outage_keeps_the_cases_that_were_paid_for(answers, fake):
    fake.respond = lambda _: fake.fail(Fault(500)) if len(fake.requests) == TURNS + 2 else None
    result = answers(CLAUDE)
    assert result.exit_code == 1
    assert re.search(r"all +1 .*Cannot run anthropic", result.output, re.S)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["nobody:model"], "Cannot run nobody:model"),
        ([CLAUDE, "--cases", 0], "--cases"),
        ([CLAUDE, "--filler", -1], "--filler"),
        ([CLAUDE, "--out", "no/such/folder/out.jsonl"], "No such file"),
    ],
)
def test_bad_input_is_named_and_nothing_is_sent(answers, fake, args, cause):
    result = answers(*args)
    assert result.exit_code and cause in result.output and not fake.requests


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("**OSLO**.", "right"),
        ("You live in Lima.", "stale"),
        ("Lima or Oslo", "other"),
        ("Cairo", "other"),
        ("Oslo, Cairo", "other"),
        ("<context-91f18ffe>\nThe user lives in Oslo.", "other"),
        ("A sublimate", "other"),
        ("", "other"),
    ],
)
def test_scoring(answer, verdict):
    assert Case("memory", [], "Oslo", ["Lima"], ["Cairo"]).judge(answer) == verdict


def test_a_time_is_scored_whole():
    case = Case("time", [], "11:40", ["11:15"], [])
    assert (case.judge("It is 11:40 AM."), case.judge("11:15, for 40 s")) == ("right", "stale")


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_the_last_prompt_holds_the_one_right_answer(split, kind):
    for number in range(20):
        case = generate(SPLITS[split], kind, number, seed=0, filler=0)
        first, *_, previous, last = (turn.system for turn in case.turns)
        assert case.right in last and case.right not in (*case.stale, *case.wrong)
        assert (case.right in first) == (kind in FIXED_KINDS)
        assert first != last and (previous == last) == (kind == "earlier change")


def test_cases_follow_the_seed():
    first, again, other = (generate(TEST, "memory", 0, seed, 0) for seed in (1, 1, 2))
    assert first == again != other


def test_the_splits_share_no_wording_and_no_values():
    def texts(split):
        fields = [field for template in split.templates.values() for field in template]
        values = " ".join(f"{t.values} {t.fact_values}" for t in split.templates.values())
        return {split.opening, split.closing, *split.small_talk, *fields, *values.split()} - {""}

    assert list(DEV.templates) == KINDS and texts(DEV).isdisjoint(texts(TEST))


def test_the_interval_is_for_pairs_and_never_has_no_width():
    pairs = [("right", "stale")] * 12 + [("other", "right")] * 3 + [("right", "right")] * 33
    assert difference(pairs) == pytest.approx((-9 / 48, -0.3287, -0.0313), abs=1e-4)
    assert difference([("right", "right")] * 18) == pytest.approx((0, -0.098, 0.098))
