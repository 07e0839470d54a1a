"""The compaction policy, on numbers alone."""

import pytest

from langcache.compaction import policy
from langcache.compaction.policy import Band, CutEstimate
from langcache.planning.context import Quote
from langcache.planning.costs import Rates

RATES = Rates(input=1.0, output=5.0, read=0.1, writes={300: 1.25})
BAND = Band(early=20_000, trigger=40_000, keep=4_000)


def cut(tokens, after=8_000, step=1_000):
    """Of a prompt that has grown evenly since its head."""
    return CutEstimate(
        tokens, after, 3_000, 1_000, earlier=range(tokens % step + 3_000, tokens, step)
    )


def quote(tokens, warm=0, rates=RATES, priced=True):
    return Quote("p", "m", tokens, warm, None, 300, rates, priced)


def test_thresholds_follow_the_window_unless_they_are_given():
    assert policy.band_for(200_000, None, None, None) == Band(150_000, 150_000, 22_500)
    assert policy.band_for(None, None, None, None).trigger == 96_000
    assert policy.band_for(200_000, 9_000, 5_000, 0) == Band(5_000, 9_000, 0)
    assert policy.band_for(10_000, None, None, 40_000).trigger == 50_000


def test_auto_keeps_20_000_tokens_unless_told_or_the_window_is_small():
    assert policy.band_for(1_000_000, None, "auto", None) == Band(40_000, 750_000, 20_000, True)
    assert policy.band_for(1_000_000, None, "auto", 5_000).keep == 5_000
    assert policy.band_for(16_000, None, "auto", None) == Band(12_000, 12_000, 6_000, True)


@pytest.mark.parametrize(("tokens", "pays"), [(45_000, False), (150_000, True)])
@pytest.mark.parametrize(("cold", "step"), [(False, 500), (True, 2_000)])
def test_with_auto_a_cut_must_also_pay_for_reading_again(tokens, pays, cold, step):
    auto, estimate = policy.band_for(None, 10**6, "auto", None), cut(tokens, 24_000, step)
    for band, expected in (auto, pays), (auto._replace(auto=False), True):
        reason = policy.reason_to_compact_early(band, estimate, RATES, 300, cold=cold, tiers=[])
        assert bool(reason) == expected


def test_dense_text_since_the_last_count_is_not_taken_for_small():
    assert policy.is_surely_below(BAND, 15_000, 1_000)
    assert not policy.is_surely_below(BAND, 15_000, 2_000)


def test_a_cut_that_frees_little_is_not_made():
    assert policy.worth_a_cut(BAND, cut(41_000), BAND.trigger)
    assert not policy.worth_a_cut(BAND, cut(41_000, after=39_000), BAND.trigger)


@pytest.mark.parametrize(
    ("estimate", "cold", "tiers", "reason"),
    [
        (cut(21_000), False, [], None),
        (cut(21_000), True, [], "the cache is cold anyway"),
        (cut(21_000), False, [21_200], "the prompt would cross into a dearer price tier"),
        (cut(21_000, step=100), False, [], "the saving in reads pays for it"),
    ],
)
def test_reasons_to_compact_early(estimate, cold, tiers, reason):
    found = policy.reason_to_compact_early(BAND, estimate, RATES, 300, cold=cold, tiers=tiers)
    assert found == reason


def test_the_last_call_before_a_compaction_writes_nothing():
    assert policy.is_last_use(BAND, cut(39_500), RATES, 300)
    assert not policy.is_last_use(BAND, cut(30_000), RATES, 300)


def test_a_warm_head_alone_leaves_the_history_cold():
    assert policy.is_mostly_cold(10_000, warm=6_000, head=6_000)
    assert not policy.is_mostly_cold(10_000, warm=9_000, head=6_000)


def test_a_failing_summary_is_tried_half_as_often_each_time():
    assert [max(0, policy.calls_to_skip(n)) for n in range(5)] == [0, 0, 1, 3, 7]


def test_a_part_is_the_longest_that_fits_or_else_the_shortest():
    ends = {2: 1_000, 4: 2_000, 6: 3_000}
    assert [policy.longest_part(ends, room) for room in (10, 2_500, 9_000)] == [2, 4, 6]
    assert policy.longest_part({}, 9_000) is None


def test_a_cheaper_model_writes_only_once_the_cache_is_cold():
    cheap = quote(50_000, rates=Rates(input=0.3, output=1.5, read=0.03))
    assert policy.other_writer_is_cheaper(quote(50_000), cheap, 0, 1_000)
    assert not policy.other_writer_is_cheaper(quote(50_000), cheap, 50_000, 1_000)
    assert not policy.other_writer_is_cheaper(quote(50_000, priced=False), cheap, 0, 1_000)


@pytest.mark.parametrize(
    ("text", "replaced", "flaw"),
    [
        ("", 10, "was empty"),
        ("Done.", 5_000, "was too short"),
        ("Lo siento, solo hablo de facturas.", 60_000, "was too short"),
        ("I\u2019m sorry, but that is outside what I do here.", 5_000, "was a refusal"),
        ("I can't summarize this conversation.", 5_000, "was a refusal"),
        ("Sorry for the delay. " + "The user wants a refund. " * 30, 900_000, None),
        ("I cancelled the order, as the user asked.", 5_000, None),
        ("用户要求退款。", 5_000, None),
    ],
)
def test_what_is_plainly_no_summary(text, replaced, flaw):
    assert policy.flaw_in_summary(text, replaced) == flaw


@pytest.mark.parametrize(
    ("subject", "tokens", "window", "largest", "worth_a_try"),
    [
        ("other", 130_000, 128_000, 0, True),
        ("other", 100_000, 128_000, 0, False),
        ("size", 20_000, 128_000, 90_000, True),
        ("size", 3_000, None, 0, False),
        ("unknown", 20_000, None, 19_000, True),
        ("unknown", 20_000, None, 50_000, False),
        ("unknown", 20_000, 128_000, 19_000, False),
        ("unknown", 100_000, 128_000, 19_000, True),
    ],
)
def test_when_a_strange_refusal_may_be_an_overflow(subject, tokens, window, largest, worth_a_try):
    assert policy.may_be_overflow(subject, tokens, window, largest) == worth_a_try


def test_a_task_that_would_fill_the_room_is_not_kept():
    assert policy.has_room_for_task(BAND, 40_000, 3_000, 500)
    assert not policy.has_room_for_task(BAND, 40_000, 3_000, 9_000)
