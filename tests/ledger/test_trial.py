"""A holdout's result is measured over whole conversations, and claims only what they show."""

import random

import pytest
from langchain_core.messages import HumanMessage

from benchmarks import holdout
from langcache import LangCache
from langcache.ledger import ledger
from tests.helpers import text
from tests.ledger.records import in_trial, report_of, warm


def even(count, **fields):
    """Held-out conversations that cost $2, and as many others that cost $1."""
    return [in_trial(n, n % 2 == 1, 1.0 + n % 2, **fields) for n in range(2 * count)]


def test_there_is_no_trial_without_a_holdout():
    assert report_of([warm()]).trial is None


def test_a_trial_that_no_conversation_can_join_says_why(fake):
    cache = LangCache(holdout=0.1, clock=fake.clock)
    cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5")).invoke("Hello")
    assert cache.report().trial.needed == 200
    assert "could not be told apart" in " ".join(str(cache.report()).split())


def test_too_few_conversations_claim_nothing():
    report = report_of(even(15, share=0.1))
    assert report.trial == ((15, 2.0), (15, 1.0), 0, 50, None, None, None)
    words = " ".join(str(report).split())
    assert words.startswith("The trial claims nothing yet, with 15 held out and 15 not.")
    assert "about 50 more" in words and "$2.0000" not in words


@pytest.mark.parametrize("share", holdout.SHARES)
def test_a_trial_that_shows_no_difference_says_how_many_more_would_tell(share):
    costs = holdout.with_gain(holdout.made_up("exponential"), 1)
    early = holdout.run_trial(costs, share, 1000, seed=0)
    assert f"about {early.needed:,} more conversations to show one of 10%" in early.findings()[0]
    late = holdout.run_trial(costs, share, 1000 + early.needed, seed=0)
    assert late.high / late.ratio == pytest.approx(1.1, abs=0.01)


def test_calls_outside_the_trial_are_counted():
    assert "optimize: 2." in str(report_of([*even(1), warm(), warm()]))
    assert "trial" not in str(report_of([warm()]))


def test_a_real_agent_s_trial_adds_up_to_the_provider_s_bill(fake):
    options = {"holdout": 0.5, "keep_alive": True, "append_only": True}
    with LangCache(clock=fake.clock, **options) as cache:
        model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5"))
        for number in range(50):
            config = {"metadata": {"thread_id": f"t{number}"}}
            history = [HumanMessage(text(1000, number))]
            for pause in 400, 400, 0:
                history += model.invoke(history, config), HumanMessage("Go on.")
                fake.clock.advance(pause)
        report = cache.report()
    trial = report.trial
    assert report.where(kind="ping").cost_usd > 0
    assert trial.held_out.conversations + trial.others.conversations == 50
    assert sum(count * usd for count, usd in trial[:2]) == pytest.approx(fake.cost_usd)
    assert 1 < trial.low < trial.ratio < trial.high and str(report).startswith("Measured")


def test_a_conversation_s_pings_and_summaries_are_part_of_its_cost():
    extra = [in_trial(n, False, 0.5, kind=k) for n in range(0, 40, 2) for k in ("ping", "summary")]
    report = report_of([*even(20), *extra, warm()])
    assert report.trial.others == (20, 2.0) and report.trial.needed == 0
    assert report.trial.low < 1 < report.trial.high < 1.001
    assert "no difference" in " ".join(str(report).split())


def test_a_loss_is_said():
    calls = [in_trial(n, n % 2 == 0, 1.0 + n % 2) for n in range(40)]
    assert "langcache costs more" in report_of(calls).trial.findings()[0]


def test_how_a_conversation_is_divided_into_calls_makes_no_difference():
    rng = random.Random(0)
    costs = [rng.expovariate(1) for _ in range(100)]
    whole = [in_trial(n, n < 40, usd) for n, usd in enumerate(costs)]
    parts = [
        in_trial(n, n < 40, usd / 3, node=node) for n, usd in enumerate(costs) for node in "abc"
    ]
    rng.shuffle(parts)
    assert report_of(parts).trial[-3:] == pytest.approx(report_of(whole).trial[-3:])


def test_all_calls_count_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(ledger, "KEPT_CALLS", 10)
    monkeypatch.setattr(ledger, "KEPT_CELLS", 20)
    calls = [in_trial(n, n % 2 == 1, 1.0 + n % 2, thread=str(n)) for n in range(999) for _ in "ab"]
    assert report_of(calls).trial[:2] == ((499, 4.0), (500, 2.0))


def test_a_conversation_counts_where_it_began():
    acme = even(20, labels={"customer": "acme"})
    later = even(20, at=86_400, labels={"customer": "acme"})
    report = report_of([*acme, *later, in_trial("x", True, 9.0)], ["customer"])
    assert report.where(customer="acme").trial.held_out == (20, 4.0)
    days = {day: part.trial.others for day, part in report.by("day").items()}
    assert days == {"2027-01-15": (20, 2.0), "2027-01-16": (0, None)}


def test_a_share_that_changes_with_the_traffic_shows_no_false_difference():
    cheap = [in_trial(n, n < 100, 1.0, share=0.1) for n in range(1000)]
    dear = [in_trial(n, n < 500, 10.0, at=1, share=0.5) for n in range(1000)]
    report = report_of([*dear, *cheap])
    assert (report.trial.ratio, report.holdout) == pytest.approx((1, 0.5))


def test_unknown_costs_are_counted_and_never_flatter():
    lost = in_trial(0, False, None, input_tokens=None, kind="summary")
    trial = report_of([*even(20), lost]).trial
    assert (trial.ratio, trial.unpriced) == (2, 1)
    for calls in [*even(20), in_trial(0, False, None, kind="summary")], even(20, cost_usd=None):
        trial = report_of(calls).trial
        assert trial.ratio is trial.needed is None and "prices=" in trial.findings()[0]


@pytest.mark.parametrize("share", holdout.SHARES)
@pytest.mark.parametrize("ratio", holdout.RATIOS)
def test_the_interval_holds_the_true_ratio_of_heavy_tailed_costs(share, ratio):
    costs = holdout.with_gain(holdout.made_up("lognormal, sigma 1.5"), ratio)
    held, _ = holdout.coverage(costs, share, held_out=30, trials=100)
    assert held >= 0.9


def test_the_interval_is_narrow_enough_to_show_a_real_gain():
    costs = holdout.with_gain(holdout.made_up("lognormal, sigma 1"), 2)
    assert all(holdout.run_trial(costs, 0.1, 1000, seed).low > 1 for seed in range(10))
