"""The vocabulary of cache misses."""

from enum import StrEnum

from msgspec import Struct


class Cause(StrEnum):
    """The kinds of reason for a miss."""

    COLD = "cold"
    UNMARKED = "unmarked"
    EXPIRED = "expired"
    BELOW_MINIMUM = "below_minimum"
    TOOLS_CHANGED = "tools_changed"
    SYSTEM_CHANGED = "system_changed"
    HISTORY_CHANGED = "history_changed"
    SETTINGS_CHANGED = "settings_changed"
    COMPACTED = "compacted"
    MODEL_CHANGED = "model_changed"
    PROVIDER_MISS = "provider_miss"
    HAND_OFF = "hand_off"
    SHARED_TEXT = "shared_text"


class Likeness(StrEnum):
    """What a change looks like."""

    TIMESTAMP = "a timestamp"
    ID = "an id"
    NUMBER = "a number"
    REORDERING = "reordering"
    ADDITION = "an addition"
    REMOVAL = "a removal"
    FLAPPING = "tools that come and go"
    ATTACHMENT = "a changed attachment"
    DROPPED = "dropped messages"
    UNSAVED = "an unsaved note"
    CONTEXT = "context for one call"
    LAST_PART = "a varying last part"
    OPENING = "a varying opening"
    ONE_OFF = "new text on every call"
    OLD_THINKING = "earlier thinking"
    FAILOVER = "a failover"
    OUR_CHOICE = "langcache's own choice"


class Miss(Struct, frozen=True, kw_only=True):
    """Why a call read less from the cache than it could have. Holds no prompt text."""

    cause: Cause
    place: str | None = None
    """The tool, block or message that changed, such as `messages[3]`."""
    offset: int | None = None
    """The first character that differs there."""
    looks_like: str | None = None
    lost_tokens: int = 0
    lost_usd: float | None = None
    """What reading the text that was sent again would have saved."""
    saving_usd: float | None = None
    """An estimate of what following `fix` would have saved, after what that costs."""
    fix: str = ""
    provider_reason: str | None = None

    def __str__(self) -> str:
        text = str(self.cause)
        if self.place:
            text += f" at {self.place}"
        if self.offset is not None:
            text += f", character {self.offset:,}"
        if self.looks_like:
            text += f" (looks like {self.looks_like})"
        if self.lost_tokens:
            text += f": {self.lost_tokens:,} tokens not read"
        if self.lost_usd:
            text += f", ${self.lost_usd:.4f} lost"
        return f"{text}. {self.fix}"
