"""The report compares like with like, and its rows stay exact in bounded memory."""

import random
import re
from collections import Counter

import pytest

from langcache.ledger import ledger
from langcache.ledger.labels import MAX_VALUE_CHARS, check_labels, labels_of
from langcache.ledger.totals import OTHER
from tests.ledger.records import broken, observed, record, report_of, unpriced, warm


def test_the_forecast_is_against_what_was_paid():
    report = report_of([observed(stock_input_cost_usd=0.03), observed(), unpriced()])
    expected = {"stock": 0.055, "optimize": 0.04, "append_only": 0.01}
    assert report.forecast == pytest.approx(expected | {"keep_alive": None, "compaction": None})
    assert (report.stock_input_cost_usd, report.saved_vs_stock_usd) == pytest.approx((0.055, 0.005))
    assert [usd for usd, _ in report.savings] == pytest.approx([0.048, 0.04, 0.01])
    assert "The fix for system_changed" in report.savings[0].change


def test_a_call_without_an_estimate_leaves_no_whole_comparison():
    refused = record(error="RateLimitError", cost_usd=0.0)
    assert report_of([observed(), refused]).saved_vs_stock_usd == 0
    report = report_of([observed(), broken()])
    assert report.saved_vs_stock_usd is report.stock_input_cost_usd is None
    assert report.comparisons["optimize"] == (0.025, 0.02, False)
    assert report.where(mode="observe").forecast["optimize"] == 0.02


def test_a_negligible_forecast_is_no_advice():
    close = {"optimize_input_cost_usd": 0.0248, "append_only_input_cost_usd": 0.0247}
    assert report_of([observed(miss=None, **close)]).savings == []
    assert report_of([record(written=9000, cause="compacted")]).savings == []
    alike = report_of([observed(miss=None, append_only_input_cost_usd=0.0199)])
    assert ["append_only" in change for _, change in alike.savings] == [False]


def test_our_summaries_output_counts_against_the_saving():
    summary = warm(kind="summary", features=("compaction",), stock_input_cost_usd=0.0)
    theirs = warm(kind="summary", stock_input_cost_usd=0.0034)
    report = report_of([warm(stock_input_cost_usd=0.01), summary, theirs])
    assert report.saved_vs_stock_usd == pytest.approx(0.01 - 0.0034 - summary.cost_usd)
    assert re.search(r"summaries' output +\$0\.0010.*\* +\$0\.0134 +\+19\.6%", str(report), re.S)


def test_a_missing_estimate_is_explained():
    lacking = observed(stock_input_cost_usd=None, no_estimate="it would not fit")
    text = str(report_of([observed(), lacking]))
    assert "Calls with no estimate for stock (it would not fit): 1." in text
    assert "Some calls carry no estimate" not in text


def test_costs_that_are_estimated_or_unknown_are_told_apart():
    text = str(report_of([warm(estimated=True), unpriced(input_tokens=None)]))
    assert "~$0.0044+" in text and "counts never came" in text and "prices=" not in text
    assert "prices=" in str(report_of([unpriced()]))


def test_an_empty_report_says_what_is_never_counted():
    assert str(report_of([])).index("embeddings") < str(report_of([])).index("handler")


def test_the_text_fits_80_columns():
    name = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/" + "x" * 40
    large = {"input_tokens": 10**11, "cost_usd": 2e6, "uncached_input_cost_usd": 3e6}
    text = str(report_of([observed(model=name, source=name, **large), broken(), unpriced()]))
    assert max(map(len, text.splitlines())) <= 80
    assert "$2,000,000+" in text and "…" not in text


def test_any_key_narrows_and_groups():
    calls = [
        warm(n * 86_400, agent=f"a{n % 2}", source="app.py:1", labels={"self": str(n // 2)})
        for n in range(4)
    ]
    report = report_of([*calls, warm()], ["self"])
    counts = {value: len(part.calls) for value, part in report.by("self").items()}
    assert counts == {"0": 2, "1": 2, None: 1}
    assert list(report.where(self=1, agent="a0").by("day")) == ["2027-01-17"]
    assert report.where(source=None).totals.calls == 1
    with pytest.raises(ValueError, match=r"month, self, or name it in LangCache\(labels"):
        report.by("customer")


def test_a_label_that_never_repeats_spoils_no_other(monkeypatch):
    monkeypatch.setattr(ledger, "KEPT_CELLS", 200)
    rng = random.Random(0)
    calls = [
        warm(n, thread=f"t{n}", labels={"customer": f"c{rng.randrange(9)}", "id": f"r{n % 900}"})
        for n in range(3000)
    ]
    report = report_of(calls, ["customer", "id"])
    assert len(report.by("id")) < 200 and report.totals.calls == 3000
    for key in "customer", "id":
        truth = Counter(call.labels[key] for call in calls)
        named = {value: part for value, part in report.by(key).items() if value != OTHER}
        assert all(part.totals.calls == truth[value] for value, part in named.items())
    assert report.closed_keys() == ["id"]
    assert report.where(id="r899").cost_usd is None


def test_old_days_make_room_for_new_ones(monkeypatch):
    monkeypatch.setattr(ledger, "KEPT_CELLS", 20)
    days = report_of(warm(n * 21_600 - 8 * 3600) for n in range(400)).by("day")
    assert days.pop(ledger.EARLIER_DAYS).totals.calls == 400 - 4 * len(days)
    assert max(days) == "2027-04-24"


def test_values_are_short_distinct_and_encodable():
    metadata = {"a": "x" * 10**6, "b": "x" * 10**6 + "y", "c": "\ud800", "d": 0, "e": None}
    labels = labels_of(metadata, "abcdef")
    assert labels.pop("a") != (long := labels.pop("b")) and len(long) == MAX_VALUE_CHARS
    assert labels == {"c": "\\ud800", "d": "0"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [("customer", "must be a list"), ([3], "name of a metadata key"), (["month"], "built-in key")],
)
def test_bad_label_keys_are_named(keys, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_labels(keys)
