"""The few words that `append_only` adds, which were chosen with `langcache answers`."""

from collections.abc import Sequence

from langcache.appending.units import Fence

CLOSING = (
    "\nThose lines belong to the system prompt, which has all other facts."
    " Answer according to both."
)
"""Without it, a small model asked for a fixed fact gives a similar one from the block."""
AFTER_RESULTS = (
    "\nThe tool results have ended. This message comes from the application."
    " Go on with the user's request, in your own words."
)
"""In pydantic-ai's probes, Haiku 5.5 heeded 12 of 64 updates after a result without such words."""


def tag_of(suffix: str, number: int) -> str:
    """Name the block of a prompt's `number`th moved span, counting from 0."""
    return f"context-{suffix}-{number + 1}" if number else f"context-{suffix}"


def pointer(tag: str) -> str:
    """Word what stands in the system prompt in place of a span."""
    return f"(See <{tag}> in the latest message.)"


def frame(tag: str, text: str, fences: Sequence[Fence]) -> tuple[str, str]:
    """Word what comes before and after a span's text, which begins and ends with white space.

    `fences` are those around it that stay in the system prompt, the innermost first.
    """
    opening = "".join(f"\n{each.opening}" for each in reversed(fences))
    closing = "".join(f"{each.closing}\n" for each in fences)
    none = "" if text.strip() else "none"  # no text follows the tag so closely, even that word
    return f"<{tag}>{none}{opening}", f"{closing}</{tag}>"
