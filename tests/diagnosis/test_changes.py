"""What a change looks like, and how much text two prompts share."""

import pytest

from langcache.diagnosis.advice import Finding, UnusedFeatures, explain
from langcache.diagnosis.changes import Change, find_change
from langcache.diagnosis.misses import Cause, Likeness
from langcache.diagnosis.repeats import MOST_SAMPLES, overlap, sample_keys
from langcache.planning.prompt import Block, Section
from langcache.planning.tables import PRIVATE
from tests.helpers import text

RULES = text(1000, "rules")


def section(*texts):
    """Blocks that begin with "ai:" are replies."""
    made = Section(digest=b"")
    for item, words in enumerate(texts):
        made.digest += hash(words).to_bytes(8, signed=True)
        made.tokens += len(words) // 4
        if reply := words.startswith("ai:"):
            made.replies.append(item)
        made.blocks.append(
            Block(item, 0, "text", reply, hash(words), made.digest, made.tokens, words, None, 1, 1)
        )
    return made


def documents(*numbers):
    return "".join(f"<document id={n}>\n{text(300, n)}\n</document>\n" for n in numbers)


@pytest.mark.parametrize(
    ("before", "now", "looks_like"),
    [
        ("Step 3 of 9", "Step 4 of 9", "a number"),
        ("At 09:00:01\nStep 3", "At 09:00:02\nStep 4", "a timestamp"),
        ("Memory 17: likes tea", "Memory 23: has a dog", None),
        ("2027-01-02 likes tea", "2027-01-05 has a dog", None),
        ("1. Likes tea", "1. Likes tea\n2. Has a dog", "an addition"),
        ("Likes tea\nHas a dog", "Has a dog", "a removal"),
        ("Likes tea\nHas a dog", "Has a dog\nLikes tea", "reordering"),
        (documents(1, 2), documents(3, 4), None),
    ],
)
def test_only_a_value_that_was_filled_in_looks_like_one(before, now, looks_like):
    change = find_change("system", section(f"{now}\n{RULES}"), section(f"{before}\n{RULES}"))
    assert change.looks_like == looks_like


@pytest.mark.parametrize(
    ("extra", "looks_like"),
    [("Remember to be brief.", "an unsaved note"), (documents(1), "context for one call")],
)
def test_a_note_is_told_from_retrieved_context(extra, looks_like):
    now, before = section("Why?", "ai: Because.", "How?"), section(f"{extra}\nWhy?")
    assert find_change("messages", now, before).looks_like == looks_like


@pytest.mark.parametrize("rules", [RULES, RULES.replace("\n", " ")])
def test_a_repeated_text_is_found_between_varying_ends(rules):
    now, before = (section(f"{text(n, n)} {rules} {text(n, -n - 1)}") for n in (50, 90))
    assert overlap([now], [before]).fixed == pytest.approx(1000, rel=0.1)


def test_a_text_without_punctuation_is_found_at_the_end():
    assert overlap([section("b" + "x" * 4000)], [section("a" + "x" * 4000)]).fixed == 1000


def test_a_short_phrase_in_common_is_no_repeat():
    now, before = (section(f"{n}{text(99, n)}\nKind regards.\n{text(99, -n)}{n}") for n in (1, 20))
    assert overlap([now], [before]).tokens == 0


def test_a_passage_is_fixed_only_when_it_comes_a_third_time():
    first, second, third = (section(documents(n, n + 1, 0, n + 2, n + 3)) for n in (10, 20, 30))
    twice = overlap([second], [first], 10)
    assert twice.fixed < 20 and twice.tokens == pytest.approx(300, rel=0.2)
    assert overlap([third], [second], 10, twice.run).fixed == pytest.approx(300, rel=0.2)


def test_a_template_with_several_fields_is_all_fixed():
    parts = [text(500, part) for part in "abcd"]
    now, before = (section(f"\nField: {name}\n".join(parts)) for name in ("Ann", "Bob"))
    assert overlap([now], [before]).fixed == pytest.approx(2000, rel=0.05)


def test_samples_are_bounded_and_stay_in_the_process():
    keys = sample_keys(b"route", [section(text(50_000))])
    assert len(keys) == MOST_SAMPLES and all(key.startswith(PRIVATE) for key in keys)


@pytest.mark.parametrize(
    ("change", "in_conversation", "advised"),
    [
        (Change(Cause.SYSTEM_CHANGED, looks_like=Likeness.TIMESTAMP), True, True),
        (Change(Cause.TOOLS_CHANGED, looks_like=Likeness.ADDITION), True, True),
        (Change(Cause.SYSTEM_CHANGED, looks_like=Likeness.TIMESTAMP), False, False),
        (Change(Cause.SYSTEM_CHANGED, looks_like=Likeness.REMOVAL), True, False),
        (Change(Cause.HISTORY_CHANGED, looks_like=Likeness.TIMESTAMP), True, False),
        (Change(Cause.HAND_OFF), True, False),
    ],
)
def test_append_only_is_advised_only_where_it_applies(change, in_conversation, advised):
    finding = Finding(change, 1000, in_conversation=in_conversation)
    assert (
        "append_only" in explain(finding, UnusedFeatures(append_only=tuple(Cause))).fix
    ) == advised
    assert "append_only" not in explain(finding, UnusedFeatures()).fix


def test_instructions_between_a_name_and_a_longer_context_are_fixed():
    now, before = (section(f"Help {who}.\n{RULES}\n{text(3000, who)}") for who in ("Ann", "Bob"))
    assert overlap([now], [before]).fixed == pytest.approx(1000, rel=0.05)
