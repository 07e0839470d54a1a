"""Finds text that a prompt repeats from an earlier one, wherever in either it stands."""

from collections import Counter
from collections.abc import Sequence
from heapq import nsmallest
from itertools import groupby
from typing import NamedTuple

from langcache.planning.division import common_prefix
from langcache.planning.prompt import CHARS_PER_TOKEN, Block, Section
from langcache.planning.records import Digests
from langcache.planning.rules import HOUR
from langcache.planning.tables import PRIVATE, Snapshot, Table

LEAST_RUN = 200
"""Characters. Unrelated texts have shorter runs in common, such as a greeting or a licence line."""
CHARS_PER_SAMPLE = 512
"""The shortest text that any model caches then holds about four sampled chunks."""
MOSTLY = 0.75
"""One run of this share is what the request is about. Two of four passages are not."""
NEARLY_ALL = 0.9
"""Searches for different questions seldom return so much of the same text."""
MOST_SAMPLES = 128
"""One huge prompt must not push all others out of the table."""


class Overlap(NamedTuple):
    """How much of some sections was in earlier ones."""

    tokens: int = 0
    fixed: int = 0
    """Those that look like a template or the request's subject, and not a passage found twice."""
    longest: int = 0
    """The tokens of the longest run."""
    section: Section | None = None
    """The one that holds that run."""
    run: int = 0
    """A hash of that run."""


class Sent(NamedTuple):
    """A first request that missed a lot, for later ones to be compared with."""

    at: float
    site: bytes
    source: str | None
    digests: Digests
    run: int
    """See `Overlap.run`: what it repeated in its turn."""


SENT = Table("sent", Sent, capacity=50_000, lifetime=HOUR)
"""By hashes of chunks of its text. These could be guessed, so they stay in the process."""


def overlap(
    now: Sequence[Section], before: Sequence[Section], skip: int = 0, earlier_run: int = 0
) -> Overlap:
    """Measure what `now` repeats of `before`, seeking the longest run after `skip` tokens.

    `earlier_run` is the run that `before` itself repeated. What comes a third time is fixed.
    """
    ours, theirs = _block_hashes(now), _block_hashes(before)
    gone = [block for each in before for block in each.blocks if block.own not in ours]
    known = set(_chunks(*[block.text for block in gone]))
    total, fixed, base, best = 0, 0, 0, Overlap()
    for section in now:
        repeated = steady = 0
        for index, block in enumerate(section.blocks):
            start = section.tokens_before(index)
            if block.own in theirs:
                runs = [(0, block.tokens - start, block.own, True)]
            else:
                runs = _runs(block, known, gone[0].text) if gone else []
            for offset, tokens, run, at_edge in runs:
                repeated += tokens
                if at_edge or tokens >= MOSTLY * section.tokens or run == earlier_run != 0:
                    steady += tokens
                if tokens > best.longest and base + start + offset + tokens // 2 > skip:
                    best = Overlap(longest=tokens, section=section, run=run)
        base, total = base + section.tokens, total + repeated
        fixed += repeated if repeated >= NEARLY_ALL * section.tokens else steady
    return best._replace(tokens=total, fixed=fixed)


def _block_hashes(sections: Sequence[Section]) -> set[int]:
    return {block.own for each in sections for block in each.blocks}


def _runs(block: Block, known: set[str], first: str) -> list[tuple[int, int, int, bool]]:
    """Each repeated run's offset and size in tokens, its hash, and if both have it at an edge."""
    text = block.text
    # Both ends are compared exactly, which also serves a text without punctuation.
    head, tail = common_prefix(text, first), 0
    if first.endswith(text[-LEAST_RUN:]):
        tail = common_prefix(text[head:][::-1], first[max(head, len(first) - len(text)) :][::-1])
    spans, at, chunks = [(0, head)], 0, _chunks(text)
    enough = len(".".join(filter(known.__contains__, chunks))) + 1 >= LEAST_RUN
    for repeated, group in groupby(chunks if enough else (), known.__contains__):
        start, at = at, min(len(text), at + len(".".join(group)) + 1)
        if repeated and at - start >= LEAST_RUN:
            spans.append((start, at))
    if tail >= LEAST_RUN:
        spans.append((len(text) - tail, len(text)))
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    runs = []
    for start, end in merged:
        run = text[start:end]
        opens = start <= LEAST_RUN and run[:LEAST_RUN] in first[: 2 * LEAST_RUN]
        at_edge = opens or (end == len(text) and tail >= LEAST_RUN)
        runs.append(
            (start // CHARS_PER_TOKEN, len(run) // CHARS_PER_TOKEN, _run_hash(run), at_edge)
        )
    return runs


def _chunks(*texts: str) -> list[str]:
    """What lies between punctuation, so that a text has the same chunks whatever precedes it."""
    return ".".join(texts).replace("\n", ".").replace(",", ".").replace("。", ".").split(".")


def _run_hash(run: str) -> int:
    """The same wherever exactly the run begins and ends."""
    return min(map(hash, filter(None, _chunks(run)[1:-1])), default=0)


def sample_keys(scope: bytes, sections: Sequence[Section]) -> list[bytes]:
    """Keys of `SENT` for the chunks with the least hashes, which similar texts tend to share."""
    texts = [block.text for section in sections for block in section.blocks]
    hashes = set(map(hash, filter(None, _chunks(*texts))))
    count = min(MOST_SAMPLES, sum(map(len, texts)) // CHARS_PER_SAMPLE + 1)
    return [PRIVATE + scope + each.to_bytes(8, signed=True) for each in nsmallest(count, hashes)]


def most_alike(keys: list[bytes], snapshot: Snapshot) -> Sent | None:
    """Find the earlier request that has most of these chunks."""
    votes = Counter(filter(None, (snapshot.get(SENT, key) for key in keys)))
    return max(votes, key=votes.__getitem__, default=None)
