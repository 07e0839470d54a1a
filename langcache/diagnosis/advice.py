"""Says what would have prevented a miss, and what that would have saved."""

from typing import NamedTuple

from langcache.diagnosis.changes import Change
from langcache.diagnosis.misses import Cause, Likeness, Miss
from langcache.planning.costs import Rates
from langcache.planning.rules import TTL_NAMES

_FIXES: dict[Cause, str] = {
    Cause.COLD: "Nothing had written this prefix yet.",
    Cause.UNMARKED: 'No marker wrote or reached this prefix. Mode "optimize" places the markers.',
    Cause.EXPIRED: "The pause outlasted the entry.",
    Cause.BELOW_MINIMUM: "The model caches nothing this short.",
    Cause.TOOLS_CHANGED: "Send the same tools on every call, and restrict them in other ways.",
    Cause.SYSTEM_CHANGED: "Move what changes into the last message, after all that stays the same.",
    Cause.HISTORY_CHANGED: "Send earlier messages as they were, and leave shrinking to Compaction.",
    Cause.SETTINGS_CHANGED: "Keep this setting the same throughout a conversation.",
    Cause.COMPACTED: "A compaction rewrites the history once. Compact rarely, in large steps.",
    Cause.MODEL_CHANGED: "Each model has a cache of its own. Switch when it is cold anyway.",
    Cause.PROVIDER_MISS: "The same prefix was sent in time, and the provider did not find it.",
    Cause.HAND_OFF: "This history was sent behind other tools or instructions. Give the steps that "
    "share it the same ones, and state each one's role in a last message.",
    Cause.SHARED_TEXT: "Another prompt has the same long text after a different preamble. "
    "Begin both with that text, and put their own instructions after it.",
}
_FIXES_BY_LIKENESS: dict[Likeness | None, str] = {
    Likeness.REORDERING: "Send them in a fixed order.",
    Likeness.UNSAVED: "Save it with the history, or keep it last and in a block of its own.",
    Likeness.CONTEXT: "Keep it last and in a block of its own, so that all before it can be read.",
    Likeness.LAST_PART: "Put what varies in a block or message of its own, after the rest.",
    Likeness.OPENING: "Put the text that repeats first, and what varies after it.",
    Likeness.ONE_OFF: "No two calls share enough of it to cache, so it is never read.",
    Likeness.ATTACHMENT: "Send the same bytes, file id or URL each time. "
    "A URL that is signed again counts as a new file.",
    Likeness.FLAPPING: "Bind the whole list on every call, even while a tool's server is away.",
    Likeness.OLD_THINKING: "Older Claude models drop it at each new user turn. Newer ones keep it.",
    Likeness.FAILOVER: "Each model has a cache of its own, and a fallback moved this conversation. "
    "The application need not change.",
    Likeness.OUR_CHOICE: "langcache did not expect this text again, and so had not written it. "
    "The application need not change.",
}
_APPENDABLE = {
    Cause.SYSTEM_CHANGED: (Likeness.TIMESTAMP, Likeness.ID, Likeness.NUMBER, Likeness.ADDITION),
    Cause.TOOLS_CHANGED: (Likeness.ADDITION,),
}
_UNAVOIDABLE = (Cause.COLD, Cause.BELOW_MINIMUM, Cause.COMPACTED, Cause.PROVIDER_MISS)
NOT_THE_APPLICATIONS = (Likeness.OLD_THINKING, Likeness.OUR_CHOICE, Likeness.FAILOVER)
"""The misses that no change to the application would have prevented."""


class UnusedFeatures(NamedTuple):
    """Which of langcache's features would work on a request, and are not yet in use."""

    keep_alive: bool = False
    append_only: tuple[Cause, ...] = ()
    """The causes whose change this route could take as an appended update."""


class Finding(NamedTuple):
    """A shortfall and its cause."""

    change: Change
    lost: int = 0
    """Tokens that were not read."""
    resent: int | None = None
    """Those of them that could have been read but for the cause, if not all."""
    lapsed: bool = False
    """The entry would have expired even without the change."""
    in_conversation: bool = False
    pause: float = 0.0
    """For an entry that expired: the seconds since its last use."""
    ttl: int = 0
    """That entry's lifetime."""
    other_source: str | None = None
    """The line of code that sent the same text before."""

    @property
    def avoidable(self) -> int:
        """The tokens that would have been read but for the cause."""
        return self.lost if self.resent is None else self.resent


def explain(
    finding: Finding,
    unused: UnusedFeatures,
    rates: Rates | None = None,
    paid: float = 0.0,
    ttls: tuple[int, ...] = (),
) -> Miss:
    """Turn a finding into a miss, with its cost and its fix.

    `paid` is the price of each token that was not read, and `ttls` those on offer.
    """
    change = finding.change
    cause, looks_like = change.cause, change.looks_like
    fix = _FIXES_BY_LIKENESS.get(looks_like, _FIXES[cause])
    tokens = finding.avoidable
    lost = saved = max(0.0, paid - rates.read) if rates else 0.0
    if cause in _UNAVOIDABLE or looks_like in NOT_THE_APPLICATIONS or finding.lapsed:
        saved = 0.0
    if cause == Cause.EXPIRED:
        options = _against_expiry(finding, unused, rates, ttls)
        options = {name: cost for name, cost in options.items() if cost < lost or not rates}
        saved = lost - min(options.values(), default=lost)
        fix += f" Consider {' or '.join(options)}." if options else ""
    elif finding.other_source:
        fix += f" The other is sent from {finding.other_source}."
    elif (
        cause in unused.append_only
        and finding.in_conversation
        and looks_like in _APPENDABLE.get(cause, ())
    ):
        fix += " Or set append_only=True."
    return Miss(
        cause=cause,
        place=change.place,
        offset=change.offset,
        looks_like=looks_like and looks_like.value,
        lost_tokens=finding.lost,
        lost_usd=tokens * lost if rates else None,
        saving_usd=tokens * saved if rates else None,
        fix=fix,
    )


def _against_expiry(
    finding: Finding, unused: UnusedFeatures, rates: Rates | None, ttls: tuple[int, ...]
) -> dict[str, float]:
    """The settings that would have bridged the pause, with what each costs for a token."""
    options = {}
    if unused.keep_alive and rates and finding.ttl:
        options["keep_alive=True"] = finding.pause // finding.ttl * rates.read
    if longer := next((ttl for ttl in ttls if ttl > max(finding.pause, finding.ttl)), None):
        premium = rates.write(longer) - rates.write(finding.ttl) if rates else 0.0
        if longer in TTL_NAMES:
            options[f'ttl="{TTL_NAMES[longer]}"'] = premium
    return options
