"""The few words that `append_only` adds, which were chosen with `langcache answers`."""

from collections.abc import Sequence

from langcache.appending.units import Fence

AFTER_RESULTS = "That is the end of the tool results. What follows comes from the application.\n"
"""In pydantic-ai's probes, Haiku 5.5 heeded 12 of 64 updates after a result without such words."""


def tag_of(suffix: str, number: int) -> str:
    """Name the block of a prompt's `number`th moved span, counting from 0."""
    return f"context-{suffix}-{number + 1}" if number else f"context-{suffix}"


def pointer(tag: str) -> str:
    """Word what stands in the system prompt in place of a span."""
    return f"(This part is in the latest <{tag}> block.)"


def frame(tag: str, text: str, fences: Sequence[Fence]) -> tuple[str, str]:
    """Word what comes before and after a span's text, which begins and ends with white space.

    `fences` are those around it that stay in the system prompt, the innermost first.
    """
    said = "This is current, and replaces any earlier context"
    opening = [f"<{tag}>", f"{said}:" if text.strip() else f"{said}. It is empty."]
    opening += [each.opening for each in reversed(fences)]
    return "\n".join(opening), "\n".join([*(each.closing for each in fences), f"</{tag}>"])
